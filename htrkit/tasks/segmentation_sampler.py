"""Augmented training crops and their targets, rendered on the training device.

The host draws a few dozen parameters per crop. Everything else is gathers and elementwise operations with fixed
shapes and no device random state, so a batch is a pure function of its step and a CUDA graph can replay it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.models.line_detector import LINE_HEIGHT, OUTPUT_STRIDE
from htrkit.tasks.segmentation_targets import PYRAMID_LEVELS, LabelChannel, TrainingPage

_NOISE_SIZE = 1 << 20
_FIELD_SIZE = 5  # control points per side of the smooth warp and illumination fields
_SCALE_SEARCH_PROBABILITY = 0.2  # crops far from LINE_HEIGHT, from which the detector learns to measure the scale


class CropParameters(NamedTuple):
    """One batch. The second axis of `transforms` and `sources` selects the page or the show-through page."""

    transforms: Tensor  # [batch, 2, 2, 3]: crop coordinates in [-1, 1] to page coordinates in [0, 1]
    sources: Tensor  # [batch, 3, 3]: offset, width and height of the page, the show-through page and the labels
    fields: Tensor  # [batch, 5, _FIELD_SIZE, _FIELD_SIZE]: warp x, warp y, illumination, ink strength, blur
    photometry: Tensor  # [batch, 8]: see `_apply_photometry`
    rules: Tensor  # [batch, 2, 5]: normal x, normal y, phase, period in pixels and opacity of ruled lines
    noise_offsets: Tensor  # [batch]
    line_heights: Tensor  # [batch], in pixels of the crop


class Crops(NamedTuple):
    images: Tensor  # [batch, 1, size, size], from 0 to 1
    labels: Tensor  # [batch, len(LabelChannel), size / 2, size / 2]


class CropSampler(nn.Module):
    """Holds every page in two flat non-persistent buffers."""

    pixels: Tensor
    labels: Tensor
    noise: Tensor

    def __init__(self, pages: Sequence[TrainingPage], crop_size: int) -> None:
        super().__init__()
        self.crop_size = crop_size
        levels = [level for page in pages for level in page.pyramid]
        self._image_sources = _compute_sources(levels).reshape(len(pages), PYRAMID_LEVELS, 3)
        self._label_sources = _compute_sources([page.labels for page in pages])
        self._line_heights = [page.line_height for page in pages]
        self._line_centers = [page.line_centers for page in pages]
        self._background_levels = [float(np.median(page.pyramid[-1])) / 255 for page in pages]
        weights = np.sqrt([len(centers) for centers in self._line_centers])
        self._page_probabilities = weights / weights.sum()
        buffers = {
            "pixels": np.concatenate([level.ravel() for level in levels]),
            "labels": np.concatenate([page.labels.reshape(-1, len(LabelChannel)) for page in pages]),
            "noise": np.random.default_rng(0).standard_normal(_NOISE_SIZE + crop_size**2, np.float32),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def draw_parameters(self, rng: np.random.Generator, batch_size: int) -> CropParameters:
        columns = zip(*(self._draw_crop(rng) for _ in range(batch_size)), strict=True)
        tensors = (torch.from_numpy(np.array(column)) for column in columns)
        return CropParameters(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors))

    def _draw_crop(self, rng: np.random.Generator) -> tuple[object, ...]:
        page_index, reverse_index = rng.choice(len(self._line_heights), 2, p=self._page_probabilities)
        is_scale_search = rng.random() < _SCALE_SEARCH_PROBABILITY
        line_height = LINE_HEIGHT * math.exp(rng.uniform(-1.3, 1.0) if is_scale_search else rng.normal(0, 0.2))
        angle = rng.normal(0, 0.025) if rng.random() < 0.8 else rng.uniform(-0.6, 0.6)
        if rng.random() < (0.6 if is_scale_search else 0.2):
            angle += rng.choice([1, 2, 2, 3]) * math.pi / 2
        transform, source = self._draw_view(rng, page_index, line_height, angle, is_mirrored=False)
        reverse_transform, reverse_source = self._draw_view(rng, reverse_index, line_height, angle, is_mirrored=True)

        def draw_optional(probability: float, low: float, high: float) -> float:
            return rng.uniform(low, high) if rng.random() < probability else 0.0

        fields = rng.standard_normal((5, _FIELD_SIZE, _FIELD_SIZE))
        fields[:2] *= draw_optional(0.5, 0, 0.02)
        fields[2] *= draw_optional(0.5, 0, 0.12)
        log_ink_strength = rng.normal(0, 0.25) - draw_optional(0.2, 0, 1.0)
        fields[3] = np.exp(log_ink_strength + fields[3] * draw_optional(0.4, 0, 0.4))
        fields[4] = draw_optional(0.5, -0.7, 1)
        background_level = self._background_levels[page_index]
        photometry = [
            background_level,
            rng.choice([background_level, rng.uniform(0, 0.2), rng.random(), 1.0]),
            draw_optional(0.3, 0.1, 0.5) * min(1.0, math.exp(log_ink_strength)),
            self._background_levels[reverse_index],
            rng.uniform(0.5, 1.1) / max(background_level, 0.3) if rng.random() < 0.6 else 1.0,
            draw_optional(0.5, 0, 0.04) * min(1.0, math.exp(log_ink_strength)),
            float(rng.random() < 0.04),
            float(rng.random() < 0.02),
        ]
        rules = [
            [math.sin(angle), math.cos(angle), rng.random(), line_height * rng.uniform(0.5, 2), 0.0],
            [math.cos(angle), -math.sin(angle), rng.random(), line_height * rng.uniform(0.5, 2), 0.0],
        ]
        rules[0][4] = draw_optional(0.15, 0.05, 0.45)
        rules[1][4] = min(rules[0][4], draw_optional(0.4, 0.05, 0.3))
        sources = [source, reverse_source, self._label_sources[page_index]]
        return (
            [transform, reverse_transform],
            sources,
            fields,
            photometry,
            rules,
            rng.integers(_NOISE_SIZE),
            line_height,
        )

    def _draw_view(
        self, rng: np.random.Generator, page_index: int, line_height: float, angle: float, is_mirrored: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a random transform, and the pyramid level that it can sample without aliasing."""
        step = self._line_heights[page_index] / line_height  # page pixels per crop pixel
        page_size = self._image_sources[page_index, 0, 1:]
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        stretch = math.exp(rng.normal(0, 0.15)) * (-1 if is_mirrored else 1)
        linear = np.array([[stretch, rng.normal(0, 0.08)], [0, 1]]) @ rotation * step * self.crop_size / 2
        radius = step * self.crop_size / 2 / page_size
        if rng.random() < 0.5:
            center = rng.choice(self._line_centers[page_index]) + rng.uniform(-0.8, 0.8, 2) * radius
        else:
            center = rng.random(2)
        margin = np.minimum(0.5, 0.7 * radius)
        transform = np.column_stack([linear / page_size[:, None], center.clip(margin, 1 - margin)])
        level = int(np.clip(math.floor(math.log2(step) + 0.25), 0, PYRAMID_LEVELS - 1))
        return transform, self._image_sources[page_index, level]

    @torch.no_grad()
    def forward(self, parameters: CropParameters) -> Crops:
        with torch.autocast(self.pixels.device.type, enabled=False):
            size = self.crop_size
            coarse_fields = F.interpolate(parameters.fields, size=32, mode="bicubic", align_corners=True)
            fields = F.interpolate(coarse_fields, size=size, mode="bilinear")
            axis = (torch.arange(size, device=self.pixels.device) + 0.5) * (2 / size) - 1
            grid = torch.stack([axis + fields[:, 0], axis[:, None] + fields[:, 1]], dim=1)
            label_grid = F.avg_pool2d(grid, OUTPUT_STRIDE)

            coordinates = _transform_grid(grid, parameters.transforms[:, 0])
            page = self._sample_pixels(coordinates, parameters.sources[:, 0])
            # Sampling at half resolution gives the show-through its blur.
            reverse_coordinates = _transform_grid(label_grid, parameters.transforms[:, 1])
            reverse = self._sample_pixels(reverse_coordinates, parameters.sources[:, 1])
            reverse = F.interpolate(reverse, size=size, mode="bilinear")
            page = page * _render_rules(grid * (size / 2), parameters.rules)
            noise = self.noise[parameters.noise_offsets[:, None] + torch.arange(size**2, device=self.noise.device)]
            images = _apply_photometry(
                page, reverse, _is_inside(coordinates), fields[:, 2:], noise.view_as(page), parameters.photometry
            )
            label_coordinates = _transform_grid(label_grid, parameters.transforms[:, 0])
            return Crops(images, self._sample_labels(label_coordinates, parameters.sources[:, 2]))

    def _sample_pixels(self, coordinates: Tensor, sources: Tensor) -> Tensor:
        """Interpolate bilinearly, replicating the page's border."""
        offset, width, height = sources[:, :, None, None].unbind(1)
        x = (coordinates[:, 0] * width - 0.5).clamp(min=0).minimum(width - 1.01)
        y = (coordinates[:, 1] * height - 0.5).clamp(min=0).minimum(height - 1.01)
        indices = offset + y.long() * width + x.long()
        top, bottom = (
            torch.lerp(self.pixels.take(row).float(), self.pixels.take(row + 1).float(), x.frac())
            for row in (indices, indices + width)
        )
        return torch.lerp(top, bottom, y.frac())[:, None] / 255

    def _sample_labels(self, coordinates: Tensor, sources: Tensor) -> Tensor:
        offset, width, height = sources[:, :, None, None].unbind(1)
        x = (coordinates[:, 0] * width).long().clamp(min=0).minimum(width - 1)
        y = (coordinates[:, 1] * height).long().clamp(min=0).minimum(height - 1)
        # The eight uint8 channels of a pixel are gathered as one int64.
        labels = self.labels.view(torch.int64).take(offset + y * width + x)[..., None].view(torch.uint8)
        return labels.permute(0, 3, 1, 2).contiguous().masked_fill(~_is_inside(coordinates), 255).float()


def _compute_sources(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return [arrays, 3]: each array's pixel offset in their concatenation, its width and its height."""
    heights, widths = np.array([array.shape[:2] for array in arrays], np.int64).T
    return np.stack([np.cumsum(heights * widths) - heights * widths, widths, heights], axis=1)


def _transform_grid(grid: Tensor, transforms: Tensor) -> Tensor:
    x_weight, y_weight, translation = transforms[..., None, None].unbind(2)
    return torch.addcmul(translation, grid[:, :1], x_weight).addcmul_(grid[:, 1:], y_weight)


def _is_inside(coordinates: Tensor) -> Tensor:
    return (coordinates - 0.5).abs().amax(1, keepdim=True) <= 0.5


def _render_rules(grid: Tensor, rules: Tensor) -> Tensor:
    """Return the transmittance of ruled or squared paper. `grid` is in pixels."""
    normal_x, normal_y, phase, period, opacity = rules[..., None, None].unbind(2)
    cycles = torch.addcmul(phase, grid[:, :1], normal_x / period).addcmul_(grid[:, 1:], normal_y / period)
    distances = (cycles - cycles.round()).abs_() * period
    return (1 - opacity * (1 - distances).clamp_(min=0)).prod(1, keepdim=True)


def _apply_photometry(
    page: Tensor, reverse: Tensor, is_inside: Tensor, fields: Tensor, noise: Tensor, photometry: Tensor
) -> Tensor:
    paper, border, show_through, reverse_paper, gain, noise_level, binarization, inversion = photometry[
        ..., None, None, None
    ].unbind(1)
    illumination, ink_strength, blur = fields.split(1, dim=1)
    page = torch.lerp(page, torch.sigmoid((page - 0.75 * paper) * 40) * paper, binarization)
    page = torch.lerp(paper, page, ink_strength)
    page = page * (1 - show_through * (1 - reverse / reverse_paper.clamp(min=0.1)).clamp(min=0))
    page = torch.where(is_inside, page, border)
    blurred = F.avg_pool2d(F.pad(page, (1, 1, 1, 1), mode="replicate"), 3, 1)
    page = (torch.lerp(page, blurred, blur) * gain * (1 + illumination) + noise * noise_level).clamp(0, 1)
    return torch.lerp(page, 1 - page, inversion)

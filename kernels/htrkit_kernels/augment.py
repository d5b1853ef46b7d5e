"""The paper's augmentation, vectorized over packed lines.

The batch is processed as one image whose columns each use the random parameters of their line. No pixel is sampled
from another line, and the content of a line stays within its width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from htrkit_kernels import draws
from htrkit_kernels.augment_op import launch_forward
from htrkit_kernels.constants import LINE_HEIGHT, STRIP_WIDTH
from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.normalize_contrast import estimate_gray_levels
from htrkit_kernels.packed_images import PackedImages, compute_column_positions, get_kernel_inputs, replace_pixels

_CENTER_Y = (LINE_HEIGHT - 1) / 2


def augment(images: PackedImages, excluded: Tensor | None, strength: float, stream: str) -> Tensor:
    """Return the strips with every line augmented, except where `excluded` (bool [lines]) is true.

    `strength` scales all amplitudes and probabilities, and `stream` names the random stream.
    """
    use_kernel = should_use_kernel("augment", images.strips)
    return (compute_fused if use_kernel else compute_reference)(images, excluded, strength, stream)


def compute_fused(images: PackedImages, excluded: Tensor | None, strength: float, stream: str) -> Tensor:
    excluded = None if excluded is None else excluded.contiguous()
    noise_table = draws.get_noise_table(images.strips.device)
    return launch_forward(*get_kernel_inputs(images), excluded, noise_table, strength, stream)


def compute_reference(
    images: PackedImages, excluded: Tensor | None, strength: float, stream: str, dtype: torch.dtype = torch.float32
) -> Tensor:
    line = images.packing.line[:, None].expand(-1, STRIP_WIDTH).flatten()  # [columns]: line index
    x = compute_column_positions(images).flatten().to(dtype)
    ink = _warp_lines(images, line, x, strength, stream)  # [columns, LINE_HEIGHT], 0 is white
    _apply_morphology_and_blur(ink, images, line, x, strength, stream)
    _apply_cutout(ink, images, line, x, strength, stream)

    tone_draws = draws.draw_per_line(images, f"{stream} tone", 3).to(dtype)
    contrast, brightness, noise = tone_draws[:, images.packing.line, None]
    pixels = ink.view_as(images.strips).mul_(-1 - strength * 0.2 * (2 * contrast - 1))
    pixels.add_(255 + strength * 16 * (2 * brightness - 1))
    pixels.addcmul_(draws.draw_pixel_noise(images, f"{stream} noise"), strength * 6 * noise)
    return replace_pixels(images, pixels, None if excluded is None else ~excluded)


def _select_columns(is_affected: Tensor) -> Tensor:
    """Return the indices of the columns that a stage processes. A GPU processes all, which keeps shapes static."""
    if is_affected.is_cpu:
        return is_affected.nonzero()[:, 0]
    return torch.arange(len(is_affected), device=is_affected.device)


def _warp_lines(images: PackedImages, line: Tensor, x: Tensor, strength: float, stream: str) -> Tensor:
    """Apply an affine warp, and perspective and elastic warps with probability 0.2 * `strength` each."""
    affine_draws = draws.draw_per_line(images, f"{stream} affine", 7).to(x.dtype) * 2 - 1
    rotation, shift_y, shift_x, scale_x, scale_y, shear, perspective = affine_draws.gather(1, line.expand(7, -1))
    warp_draws = draws.draw_per_line(images, f"{stream} warps", 2) < 0.2 * strength
    has_perspective, has_elastic = warp_draws.gather(1, line.expand(2, -1))
    columns = _select_columns(has_elastic)
    value_noise = draws.draw_value_noise(images.keys[line[columns]], f"{stream} elastic", x[columns] / 24, 4)
    elastic = x.new_zeros(4, len(x)).index_copy_(1, columns, value_noise * has_elastic[columns] * strength)
    width = images.widths.to(x.dtype).index_select(0, line)
    half_width = width / 2
    margin = strength * 0.04 * (scale_x + 1)  # keeps both ends of the line inside its width
    perspective = strength * 0.08 * perspective * has_perspective
    depth = 1 + perspective * (x - half_width) / half_width
    centered_x = ((x - half_width) * (1 + margin) + shift_x * margin * half_width) * (1 + perspective.abs()) / depth
    angle = strength * rotation * (3 / half_width).clamp(max=0.035)  # at most 2°, and 3 pixels at the line's ends

    slant = strength * 0.25 * shear - angle + 0.08 * elastic[0]
    step_y = (1 + strength * (0.02 + 0.08 * scale_y) + 0.05 * elastic[2]) / depth
    offset_x = half_width + centered_x + 2 * elastic[1]
    offset_y = angle * centered_x + strength * 2.5 * shift_y + 1.5 * elastic[3]
    y = torch.arange(LINE_HEIGHT, device=x.device, dtype=x.dtype) - _CENTER_Y
    grid = torch.stack((step_y / _CENTER_Y, slant))[..., None] * y  # [2, columns, LINE_HEIGHT]
    grid.add_(torch.stack((offset_y / _CENTER_Y, offset_x))[..., None])

    # Each line is padded with one white column per side, to which out-of-range coordinates are clamped.
    column_count = len(x) + images.packing.lines + 1
    column_indices = torch.arange(len(x), device=x.device) + line + 1
    padded = images.strips.new_zeros(column_count, LINE_HEIGHT)
    # Copying int64 words is faster than copying bytes.
    padded.view(torch.int64).index_copy_(0, column_indices, (~images.strips).view(-1, LINE_HEIGHT).view(torch.int64))
    start = (images.packing.offsets.index_select(0, line) * STRIP_WIDTH + line + 1).to(x.dtype)
    source_x = grid[1].clamp_(min=-1).clamp_(max=width[:, None]).add_(start[:, None])
    source_x.mul_(2 / (column_count - 1)).sub_(1)
    return F.grid_sample(padded.to(x.dtype)[None, None], grid.permute(1, 2, 0)[None], align_corners=True)[0, 0]


def _apply_morphology_and_blur(
    ink: Tensor, images: PackedImages, line: Tensor, x: Tensor, strength: float, stream: str
) -> None:
    """In place, dilate or erode by 2 × 2 pixels with probability 0.2 * `strength`, then blur with probability 0.5."""
    morphology_draw, blur_draw, sigma = draws.draw_per_line(images, f"{stream} strokes", 3).to(ink.dtype)
    column_indices = torch.arange(len(ink), device=ink.device)
    left = column_indices - (x > 0).long()
    right = (column_indices + (x < images.widths.index_select(0, line) - 1)).clamp(max=len(ink) - 1)

    has_morphology = (morphology_draw - 0.5).abs() < 0.1 * strength
    columns = _select_columns(has_morphology.index_select(0, line))
    # Erosion is the dilation of the negated image.
    sign = torch.where(morphology_draw < 0.5, 1.0, -1.0)[line[columns], None]
    original = ink.index_select(0, columns)
    dilated = torch.maximum(original * sign, ink.index_select(0, left[columns]).mul_(sign))
    dilated[:, 1:] = torch.maximum(dilated[:, 1:], dilated[:, :-1])
    weight = has_morphology.to(ink.dtype)[line[columns], None]
    ink.index_put_((columns,), original.lerp_(dilated.mul_(sign), weight))

    outer_tap = torch.exp(-0.5 / (0.3 + 0.6 * strength * sigma) ** 2) * (blur_draw < 0.5)
    columns = _select_columns((blur_draw < 0.5).index_select(0, line))
    outer_tap = (outer_tap / (1 + 2 * outer_tap))[line[columns], None]  # of a normalized three-tap Gaussian kernel
    center_tap = 1 - 2 * outer_tap
    neighbors = ink.index_select(0, left[columns]).add_(ink.index_select(0, right[columns]))
    blurred = ink.index_select(0, columns).mul_(center_tap).addcmul_(neighbors, outer_tap)
    neighbors = blurred[:, :-2] + blurred[:, 2:]
    blurred[:, 1:-1].mul_(center_tap).addcmul_(neighbors, outer_tap)
    ink.index_put_((columns,), blurred)


def _apply_cutout(ink: Tensor, images: PackedImages, line: Tensor, x: Tensor, strength: float, stream: str) -> None:
    """Fill two rectangles in place with the line's background level, with probability 0.15 * `strength` each."""
    background = (255 - estimate_gray_levels(images)[1]).to(ink.dtype)
    y = torch.arange(LINE_HEIGHT, device=ink.device)
    for rectangle in range(2):
        cutout_draws = draws.draw_per_line(images, f"{stream} cutout {rectangle}", 5).to(ink.dtype)
        cutout_draw, center_x, center_y, width, height = cutout_draws
        row_mask = (y - center_y[:, None] * LINE_HEIGHT).abs() < 4 + 8 * height[:, None]
        half_width = (3 + 7 * width) * (cutout_draw < 0.15 * strength)
        column_mask = (x - (center_x * images.widths).index_select(0, line)).abs() < half_width.index_select(0, line)
        columns = _select_columns(column_mask)
        is_filled = row_mask[line[columns]] & column_mask[columns, None]
        ink.index_put_((columns,), torch.where(is_filled, background[line[columns], None], ink[columns]))

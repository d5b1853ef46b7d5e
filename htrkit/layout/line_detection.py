"""Detect the text lines of a page image, at any resolution and in any of the four orientations."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from htrkit.core.array_types import Pixels
from htrkit.document.geometry import Points
from htrkit.document.page import REGION_TYPES
from htrkit.layout.baseline_extraction import DetectionMaps, extract_baselines
from htrkit.layout.line_polygons import build_line_polygon, simplify_polyline
from htrkit.models.line_detector import LINE_HEIGHT, OUTPUT_STRIDE, SIZE_MULTIPLE, LineDetector

_PREVIEW_PIXELS = 250_000  # of the first passes, which measure the line height and the orientation
_MAX_INPUT_PIXELS = 24_000_000
_MAX_INPUT_SIDE = 30_000  # OpenCV's remap uses 16-bit coordinates
_MAX_UPSCALE = 3.0
_MAX_RESCALE_COUNT = 3
_SCALE_TOLERANCE = 1.25  # the largest accepted ratio between the measured line height and the target
_MIN_EVIDENCE = 3.0  # the least total weight of baseline pixels from which a measurement is taken
_MIN_ROTATION_RATIO = 1.2  # by which another orientation's score must exceed that of the page as given
_TARGET_LINE_HEIGHT = 1.1 * LINE_HEIGHT  # the network overestimates the height of small writing
_MAX_EDGE_DISTANCE = LINE_HEIGHT / 2
_MIN_FACING_PAGE_LINES = 4
# The network sees where the scan ends, so it can ignore the cut lines of a facing page, as the annotations do.
_BORDER = 24
_TILE_SIZE, _TILE_OVERLAP = 1536, 192


@dataclass(frozen=True)
class DetectedLine:
    baseline: Points  # in the writing direction, with the text on its left in image coordinates
    polygon: Points
    region_type: str


@dataclass(frozen=True)
class Detection:
    lines: list[DetectedLine]  # in the coordinates of the given image, in no particular order
    orientation: int  # the clockwise rotation in degrees that makes the page upright: 0, 90, 180 or 270


def detect_lines(detector: LineDetector, image: Pixels) -> Detection:
    """`detector` is in evaluation mode, and `image` is grayscale."""
    max_scale = min(_MAX_UPSCALE, math.sqrt(_MAX_INPUT_PIXELS / image.size), _MAX_INPUT_SIDE / max(image.shape))
    scale, pyramid = min(max_scale, math.sqrt(_PREVIEW_PIXELS / image.size)), [image]

    def run_network(scale: float, quarter_turns: int) -> tuple[DetectionMaps, tuple[int, ...]]:
        resized = np.rot90(_resize_image(pyramid, scale), quarter_turns)
        return _compute_maps(detector, _pad_image(_stretch_contrast(resized))), resized.shape

    previews = [run_network(scale, quarter_turns) for quarter_turns in range(4)]
    scores = np.array([_score_orientation(maps) for maps, _ in previews])
    scores[0] = max(scores[0] * _MIN_ROTATION_RATIO, _MIN_EVIDENCE)
    quarter_turns = int(scores.argmax())
    maps, input_shape = previews[quarter_turns]
    for rescale_count in range(_MAX_RESCALE_COUNT):
        # Small or sparse writing can be invisible in the preview: then try once more at a higher resolution.
        line_height = _measure_line_height(maps) or (LINE_HEIGHT if rescale_count else LINE_HEIGHT / 2.2)
        next_scale = min(max_scale, scale * _TARGET_LINE_HEIGHT / line_height)
        tolerance = _SCALE_TOLERANCE if rescale_count else 1.05
        if 1 / tolerance < next_scale / scale < tolerance:
            break
        scale = next_scale
        maps, input_shape = run_network(scale, quarter_turns)

    lines = []
    for baseline in _remove_facing_page(extract_baselines(maps), input_shape[1]):
        region_type = REGION_TYPES[maps.sample_attribute(maps.region_logits, baseline).mean(0).argmax()]
        image_baseline, image_polygon = (
            _convert_to_image_coordinates(points, input_shape, quarter_turns, image.shape)
            for points in (simplify_polyline(baseline), build_line_polygon(maps, baseline))
        )
        if (image_baseline[0] != image_baseline[-1]).any():
            lines.append(DetectedLine(image_baseline, image_polygon, region_type))
    return Detection(lines, -90 * quarter_turns % 360 if lines else 0)


def _resize_image(pyramid: list[Pixels], scale: float) -> Pixels:
    """Resize `pyramid[0]`. Halved copies are cached in `pyramid`, since halving is much faster than other ratios."""
    height, width = (max(1, round(side * scale)) for side in pyramid[0].shape)
    while pyramid[-1].shape[0] >= 2 * height and pyramid[-1].shape[1] >= 2 * width:
        pyramid.append(np.asarray(cv2.resize(pyramid[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)))
    source = next((level for level in reversed(pyramid) if level.shape[0] >= height), pyramid[0])
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(source, (width, height), interpolation=interpolation), np.uint8)


def _stretch_contrast(image: Pixels) -> np.ndarray:
    """Return values from 0 to 1. Underexposed and faint scans are amplified, by a limited factor."""
    counts = np.bincount(image[::2, ::2].ravel(), minlength=256).cumsum()
    darkest, lightest = np.searchsorted(counts, counts[-1] * np.array([0.002, 0.99])) / 255
    gain = np.clip(0.5 / max(lightest - darkest, 1e-3), 1, 2.5)
    levels = (np.arange(256) / 255 - lightest) * gain + max(lightest, 0.75)
    return levels.clip(0, 1).astype(np.float32)[image]


def _pad_image(image: np.ndarray) -> np.ndarray:
    """Add a border of the paper's gray level, and pad to a multiple of SIZE_MULTIPLE."""
    padding = [(_BORDER, _BORDER + -(side + 2 * _BORDER) % SIZE_MULTIPLE) for side in image.shape]
    return np.pad(np.ascontiguousarray(image), padding, constant_values=np.median(image[::4, ::4]))


@torch.inference_mode()
def _compute_maps(detector: LineDetector, image: np.ndarray) -> DetectionMaps:
    """Run the network in overlapping tiles, which bounds its memory on large pages."""
    pixels = torch.from_numpy(image).to(next(detector.parameters()).device)[None, None]
    tile_rows = []
    for rows, kept_rows in _split_into_tiles(image.shape[0]):
        tiles = []
        for columns, kept_columns in _split_into_tiles(image.shape[1]):
            output = detector(pixels[..., rows, columns])
            tile = []
            for values in (output.logits.sigmoid(), *output[1:]):
                stride = (rows.stop - rows.start) // values.shape[2]
                kept = (slice(part.start // stride, part.stop // stride) for part in (kept_rows, kept_columns))
                tile.append(values[0].permute(1, 2, 0)[tuple(kept)])
            tiles.append(tile)
        tile_rows.append([torch.cat(parts, dim=1) for parts in zip(*tiles, strict=True)])
    return DetectionMaps(*(torch.cat(parts).contiguous().cpu().numpy() for parts in zip(*tile_rows, strict=True)))


def _split_into_tiles(length: int) -> list[tuple[slice, slice]]:
    """Return each tile's range in the image, and the range within the tile whose output is used."""
    tiles = []
    for start in range(0, length, _TILE_SIZE):
        first, stop = max(0, start - _TILE_OVERLAP), min(length, start + _TILE_SIZE)
        tiles.append((slice(first, min(length, stop + _TILE_OVERLAP)), slice(start - first, stop - first)))
    return tiles


def _compute_baseline_weights(maps: DetectionMaps) -> np.ndarray:
    """Return a weight for each pixel of the stride-4 maps."""
    probabilities = maps.probabilities[::2, ::2, 0]
    return np.where(probabilities > 0.3, probabilities**2, 0)


def _score_orientation(maps: DetectionMaps) -> float:
    """Return the amount of text that runs from left to right.

    Comparing this among the rotations of one page cancels the network's bias toward upright text.
    """
    return float((_compute_baseline_weights(maps) * (1 + maps.direction[..., 0]) / 2).sum())


def _measure_line_height(maps: DetectionMaps) -> float | None:
    """Return the median predicted line height in input pixels, or None if there is no text."""
    weights = _compute_baseline_weights(maps)
    if weights.sum() < _MIN_EVIDENCE:
        return None
    log_heights = maps.log_line_height[weights > 0, 0]
    log_height = np.quantile(log_heights, 0.5, weights=weights[weights > 0], method="inverted_cdf")
    return LINE_HEIGHT * math.exp(np.clip(log_height, -2, 2))


def _remove_facing_page(baselines: list[Points], input_width: int) -> list[Points]:
    """Remove a column of short lines that the image's left or right edge cuts, if it lies apart from the text."""
    if not baselines:
        return baselines
    left, right = np.array([(line[:, 0].min(), line[:, 0].max()) for line in baselines]).T * OUTPUT_STRIDE - _BORDER
    is_long = right - left > 0.5 * (right - left).max()
    is_kept = np.ones(len(baselines), bool)
    for near, far in ((left, right), (input_width - right, input_width - left)):  # distances from each edge
        is_cut = (near < _MAX_EDGE_DISTANCE) & (far < min(near[is_long].min(initial=np.inf), 0.15 * input_width))
        if np.count_nonzero(is_cut) >= _MIN_FACING_PAGE_LINES:
            is_kept &= far > far[is_cut].max()
    return [baseline for baseline, keep in zip(baselines, is_kept, strict=True) if keep]


def _convert_to_image_coordinates(
    points: Points, input_shape: tuple[int, ...], quarter_turns: int, image_shape: tuple[int, ...]
) -> Points:
    """Undo the stride, the border, the rotation and the scaling, and round to pixels inside the image."""
    x, y = (((points + 0.5) * OUTPUT_STRIDE - _BORDER) / input_shape[::-1]).T
    for _ in range(quarter_turns):
        x, y = 1 - y, x
    size = np.array(image_shape[::-1])
    return (np.stack([x, y], axis=1) * size - 0.5).round().clip(0, size - 1).astype(np.float32)

"""Convert an annotated page to the image pyramid and the label map from which training crops are sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np

from htrkit.core.array_types import Pixels
from htrkit.document.geometry import Points
from htrkit.document.polylines import compute_arc_lengths, project_points, resample_polyline

PYRAMID_LEVELS = 3
UNITS_PER_LINE_HEIGHT = 100  # distances and extents are stored as uint8 in this unit
UNKNOWN_REGION_TYPE = 255
_LABEL_LINE_HEIGHT = 14.0  # pixels


class LabelChannel(IntEnum):
    """The channels of a label map. From ASCENT on, a pixel describes the nearest line."""

    BASELINE_DISTANCE = 0
    START_DISTANCE = 1
    END_DISTANCE = 2
    ASCENT = 3
    DESCENT = 4
    ANGLE = 5  # in 1/256 of a turn
    REGION_TYPE = 6
    LENGTH = 7  # in 1/10 of a line height


@dataclass(frozen=True)
class AnnotatedLine:
    baseline: Points
    polygon: Points
    region_type: int  # an index into REGION_TYPES, or UNKNOWN_REGION_TYPE


@dataclass(frozen=True)
class TrainingPage:
    pyramid: list[Pixels]  # each level has half the resolution of the previous one
    labels: Pixels  # [height, width, len(LabelChannel)]
    line_height: float  # in pixels of the first level
    line_centers: Points  # [lines, 2], as fractions of the page's width and height


def build_training_page(image: Pixels, lines: Sequence[AnnotatedLine], line_height: float) -> TrainingPage:
    size = np.array(image.shape[::-1], np.float32)
    pyramid = [_resize_image(image, 1 / 2**level) for level in range(PYRAMID_LEVELS)]
    label_size = np.maximum(1, np.round(size * _LABEL_LINE_HEIGHT / line_height)).astype(int)
    labels = np.full((label_size[1], label_size[0], len(LabelChannel)), 255, np.uint8)
    label_scale = (label_size / size).astype(np.float32)
    for line in lines:
        baseline, polygon = ((points + 0.5) * label_scale - 0.5 for points in (line.baseline, line.polygon))
        _draw_line_labels(labels, AnnotatedLine(baseline, polygon, line.region_type))
    centers = np.array([line.baseline.mean(0) / size for line in lines], np.float32)
    return TrainingPage(pyramid, labels, line_height, centers)


def _resize_image(image: Pixels, scale: float) -> Pixels:
    width, height = (max(2, round(side * scale)) for side in image.shape[::-1])
    return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def _draw_line_labels(labels: Pixels, line: AnnotatedLine) -> None:
    left, top = np.maximum(0, line.baseline.min(0) - _LABEL_LINE_HEIGHT).astype(int)
    right, bottom = np.maximum(0, line.baseline.max(0) + _LABEL_LINE_HEIGHT + 1).astype(int)
    window = labels[top:bottom, left:right]
    if not window.size:
        return
    rows, columns = np.indices(window.shape[:2], np.float32)
    pixels = np.stack([columns + left, rows + top], axis=-1).reshape(-1, 2).astype(np.float32)
    distances, arc_positions = project_points(pixels, line.baseline)
    length = compute_arc_lengths(line.baseline)[-1]
    samples = resample_polyline(line.baseline, max(2, int(length / 2)))
    tangents = np.gradient(samples, axis=0)
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True).clip(1e-6)
    sample_indices = np.round(arc_positions / length * (len(samples) - 1)).astype(int)

    unit = UNITS_PER_LINE_HEIGHT / _LABEL_LINE_HEIGHT
    values = np.empty((len(pixels), len(LabelChannel)), np.float32)
    values[:, LabelChannel.BASELINE_DISTANCE] = distances * unit
    values[:, LabelChannel.START_DISTANCE] = np.hypot(*(pixels - line.baseline[0]).T) * unit
    values[:, LabelChannel.END_DISTANCE] = np.hypot(*(pixels - line.baseline[-1]).T) * unit
    extents = _measure_extents(line.polygon, samples, tangents)
    values[:, [LabelChannel.ASCENT, LabelChannel.DESCENT]] = extents[sample_indices] * unit
    angles = np.round(np.arctan2(tangents[:, 1], tangents[:, 0]) * 128 / np.pi) % 256
    values[:, LabelChannel.ANGLE] = angles[sample_indices]
    values[:, LabelChannel.REGION_TYPE] = line.region_type
    values[:, LabelChannel.LENGTH] = 10 * length / _LABEL_LINE_HEIGHT
    encoded = values.round().clip(0, 255).astype(np.uint8).reshape(window.shape)

    is_nearest = encoded[..., LabelChannel.BASELINE_DISTANCE] < window[..., LabelChannel.BASELINE_DISTANCE]
    encoded[..., : LabelChannel.ASCENT] = np.minimum(encoded, window)[..., : LabelChannel.ASCENT]
    window[..., : LabelChannel.ASCENT] = encoded[..., : LabelChannel.ASCENT]
    np.copyto(window, encoded, where=is_nearest[..., None])


def _measure_extents(polygon: Points, samples: Points, tangents: Points) -> Points:
    """Return [samples, 2]: how far `polygon` extends above and below each sample, or 0 where it is absent."""
    offsets = polygon[None] - samples[:, None]
    along = offsets[..., 0] * tangents[:, :1] + offsets[..., 1] * tangents[:, 1:]
    below = offsets[..., 1] * tangents[:, :1] - offsets[..., 0] * tangents[:, 1:]
    next_along, next_below = np.roll(along, -1, axis=1), np.roll(below, -1, axis=1)
    crosses = (along <= 0) != (next_along <= 0)
    fractions = along / np.where(crosses, along - next_along, 1)
    crossings = np.where(crosses, below + fractions * (next_below - below), 0)
    return np.stack([-crossings.min(1), crossings.max(1)], axis=1).astype(np.float32)

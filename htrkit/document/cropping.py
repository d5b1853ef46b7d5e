"""Crop a line from its page: rotate it to horizontal, dewarp it along its baseline and mask it by its polygon."""

import cv2
import numpy as np
from PIL import Image

from htrkit.core.array_types import Pixels
from htrkit.core.errors import InvalidInputError
from htrkit.document.geometry import LineGeometry, Points
from htrkit.imaging.decoding import resize_to_line_height

_MAX_SIDE_LENGTH = 32_000  # pixels; cv2.remap uses 16-bit coordinates


def crop_line(page_image: Pixels, geometry: LineGeometry) -> Pixels:
    """Return the line as [HEIGHT, width], with the background gray level outside its polygon."""
    size = np.array(page_image.shape[::-1], np.float32)
    scale = size / np.array(geometry.page_size or size, np.float32)
    polygon, baseline = ((points * scale).clip(0, size - 1) for points in (geometry.polygon, geometry.baseline))
    if len(polygon) < 3:
        raise InvalidInputError("has no polygon or bounding box")
    if np.ptp(polygon, axis=0).min() < 1:
        raise InvalidInputError("its polygon has no area inside the page")
    polygon = _repair_self_intersection(polygon)
    direction = compute_writing_direction(polygon, baseline, geometry.orientation)
    axes = np.array([direction, [-direction[1], direction[0]]], np.float32)  # the direction and its downward normal
    polygon, baseline = polygon @ axes.T, baseline @ axes.T
    (left, top), (right, bottom) = polygon.min(0), polygon.max(0)
    if max(right - left, *size) > _MAX_SIDE_LENGTH:
        raise InvalidInputError(f"its page exceeds the limit of {_MAX_SIDE_LENGTH:,} pixels per side")

    columns = np.arange(left, right + 1, dtype=np.float32)
    baseline_offsets = _compute_baseline_offsets(columns, baseline, bottom - top)
    polygon = subdivide_polygon(polygon)
    polygon[:, 1] -= np.interp(polygon[:, 0], columns, baseline_offsets)
    top, bottom = polygon[:, 1].min(), polygon[:, 1].max()
    rows = np.arange(top, bottom + 1, dtype=np.float32)[:, None] + baseline_offsets
    map_x, map_y = (columns * axes[0, axis] + rows * axes[1, axis] for axis in (0, 1))
    line = cv2.remap(page_image, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    mask = cv2.fillPoly(np.zeros_like(line), [(polygon - (left, top)).round().astype(np.int32)], [1]).view(bool)
    line[~mask] = np.median(line[mask][::7])
    return resize_to_line_height(Image.fromarray(line))


def _repair_self_intersection(polygon: Points) -> Points:
    """Replace a self-intersecting polygon, detected by its signed areas canceling, with its convex hull."""
    vertices = (polygon - polygon.min(0)).round().astype(np.int32)
    mask = cv2.fillPoly(np.zeros(vertices.max(0)[::-1] + 1, np.uint8), [vertices], [1])
    is_self_intersecting = cv2.contourArea(polygon) < 0.7 * np.count_nonzero(mask)
    return cv2.convexHull(polygon)[:, 0].astype(np.float32) if is_self_intersecting else polygon


def compute_writing_direction(polygon: Points, baseline: Points, orientation: float = 0) -> Points:
    """Return the unit vector from the first point of `baseline` to its last.

    Without a baseline, use the axis that a clockwise rotation by `orientation` degrees makes horizontal, or the long
    axis of `polygon` if it is elongated and near that axis.
    """
    chord = baseline[-1] - baseline[0] if len(baseline) else np.zeros(2)
    if not chord.any():
        corners = cv2.boxPoints(cv2.minAreaRect(polygon))
        short_side, long_side = sorted(np.diff(corners[:3], axis=0), key=np.linalg.norm)
        is_elongated = np.linalg.norm(long_side) > 3 * np.linalg.norm(short_side)
        axis = np.array([(1.0, 0.0), (0.0, -1.0), (-1.0, 0.0), (0.0, 1.0)][round(orientation / 90) % 4])
        is_aligned = abs(long_side @ axis) > abs(long_side @ axis[::-1])
        chord = long_side * np.sign(long_side @ axis) if is_elongated and is_aligned else axis
    return chord / np.linalg.norm(chord)


def _compute_baseline_offsets(columns: Points, baseline: Points, line_height: float) -> Points:
    """Return the vertical offset per column, smoothed over `line_height` so that vertices do not shear glyphs."""
    if len(baseline) < 3:
        return np.zeros_like(columns)
    order = np.argsort(baseline[:, 0], kind="stable")
    offsets = np.interp(columns, baseline[order, 0], baseline[order, 1] - baseline[0, 1]).astype(np.float32)
    return cv2.blur(offsets[None], (int(line_height) | 1, 1), borderType=cv2.BORDER_REPLICATE)[0].astype(np.float32)


def subdivide_polygon(polygon: Points) -> Points:
    """Insert evenly spaced vertices, so that long edges follow the baseline when dewarped."""
    closed = np.concatenate([polygon, polygon[:1]])
    arc_lengths = np.concatenate([[0], np.linalg.norm(np.diff(closed, axis=0), axis=1).cumsum()])
    positions = np.union1d(arc_lengths, np.linspace(0, arc_lengths[-1], 256))
    return np.stack([np.interp(positions, arc_lengths, closed[:, axis]) for axis in (0, 1)], axis=1).astype(np.float32)

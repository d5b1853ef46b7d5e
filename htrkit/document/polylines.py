"""Geometry of baselines and line polygons. Points are float32 arrays of shape [count, 2], as (x, y)."""

from collections.abc import Sequence

import cv2
import numpy as np

from htrkit.document.geometry import Points


def compute_arc_lengths(polyline: Points) -> Points:
    """Return the distance along `polyline` from its first point to each point."""
    return np.concatenate([[0], np.hypot(*np.diff(polyline, axis=0).T).cumsum()]).astype(np.float32)


def resample_polyline(polyline: Points, point_count: int) -> Points:
    """Return `point_count` equally spaced points, including both ends."""
    arc_lengths = compute_arc_lengths(polyline)
    positions = np.linspace(0, arc_lengths[-1], point_count)
    return np.stack([np.interp(positions, arc_lengths, values) for values in polyline.T], axis=1).astype(np.float32)


def project_points(points: Points, polyline: Points) -> tuple[Points, Points]:
    """Return each point's distance to `polyline`, and the arc length at which the nearest point lies."""
    segment_x, segment_y = np.diff(polyline, axis=0).T[:, :, None]
    lengths = np.hypot(segment_x, segment_y)
    offset_x, offset_y = (points[:, axis] - polyline[:-1, axis, None] for axis in (0, 1))  # [segments, points]
    fractions = ((offset_x * segment_x + offset_y * segment_y) / np.maximum(lengths**2, 1e-6)).clip(0, 1)
    squared_distances = (offset_x - fractions * segment_x) ** 2 + (offset_y - fractions * segment_y) ** 2
    nearest = squared_distances.argmin(0), np.arange(len(points))
    arc_positions = compute_arc_lengths(polyline)[nearest[0]] + fractions[nearest] * lengths[nearest[0], 0]
    return np.sqrt(squared_distances[nearest]), arc_positions


def compute_median_line_height(polygons: Sequence[Points], baselines: Sequence[Points]) -> float:
    """Return the median of polygon area over baseline length."""
    heights = [
        cv2.contourArea(polygon) / max(1.0, compute_arc_lengths(baseline)[-1])
        for polygon, baseline in zip(polygons, baselines, strict=True)
    ]
    return float(np.median(heights))

"""Derive the polygons of lines that have only a baseline."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from htrkit.document.geometry import Points, Size
from htrkit.document.page import TextLine
from htrkit.document.polylines import compute_arc_lengths, compute_median_line_height, project_points, resample_polyline

_ASCENT, _DESCENT = 0.75, 0.3  # in line heights
_BOX_TOLERANCE = 2  # pixels
_MAX_SPACING_SAMPLES = 50
_DEFAULT_HEIGHT, _MAX_HEIGHT = 1 / 18, 1 / 12  # as fractions of the page's longer side


def add_missing_polygons(lines: Sequence[TextLine], page_size: Size | None) -> list[TextLine]:
    """The height is that of the page's other polygons, or else the spacing of its baselines."""
    baseline_lines = [
        line for line in lines if len(line.baseline) >= 2 and (line.baseline[0] != line.baseline[-1]).any()
    ]
    if not (incomplete_lines := set(filter(_lacks_polygon, baseline_lines))):
        return list(lines)
    if complete_lines := [line for line in baseline_lines if line not in incomplete_lines]:
        polygons, baselines = [line.polygon for line in complete_lines], [line.baseline for line in complete_lines]
        height = compute_median_line_height(polygons, baselines)
    else:
        baselines = [line.baseline for line in baseline_lines]
        page_side = max(page_size) if page_size else float(np.concatenate(baselines).max())
        height = min(_measure_spacing(baselines) or _DEFAULT_HEIGHT * page_side, _MAX_HEIGHT * page_side)
    return [
        replace(line, polygon=_offset_baseline(line.baseline, height)) if line in incomplete_lines else line
        for line in lines
    ]


def _lacks_polygon(line: TextLine) -> bool:
    """eScriptorium exports the bounding box of the baseline for a line without a mask."""
    if len(line.polygon) < 3:
        return True
    offsets = [line.polygon.min(0) - line.baseline.min(0), line.polygon.max(0) - line.baseline.max(0)]
    is_box = len(line.polygon) <= 5 and all(len(set(values)) <= 2 for values in line.polygon.T.tolist())
    is_baseline = np.array_equal(line.polygon, line.baseline)
    return is_baseline or (is_box and bool(np.abs(offsets).max() <= _BOX_TOLERANCE))


def _measure_spacing(baselines: Sequence[Points]) -> float:
    """Return the median distance from a baseline to the nearest one above or below it, or 0."""
    centers = np.stack([resample_polyline(baseline, 3)[1] for baseline in baselines])
    spacings = []
    for baseline in baselines[:: len(baselines) // _MAX_SPACING_SAMPLES + 1]:
        distances, positions = project_points(centers, resample_polyline(baseline, 16))
        is_adjacent = (distances > 4) & (positions > 0) & (positions < 0.99 * compute_arc_lengths(baseline)[-1])
        if is_adjacent.any():
            spacings.append(distances[is_adjacent].min())
    return float(np.median(spacings)) if spacings else 0.0


def _offset_baseline(baseline: Points, height: float) -> Points:
    chord = baseline[-1] - baseline[0]
    down = np.array([-chord[1], chord[0]]) * (height / np.hypot(*chord))
    return np.concatenate([baseline - _ASCENT * down, (baseline + _DESCENT * down)[::-1]]).astype(np.float32)

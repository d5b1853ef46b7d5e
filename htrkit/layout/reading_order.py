"""Group lines into regions and sort them in reading order, for scripts that run from left to right.

The main text is split recursively at its tallest gutter; text without a gutter, tables included, is read row by
row. Page numbers and running titles come before or after it, then marginal notes, then rotated lines.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse.csgraph import connected_components

from htrkit.core.array_types import Indices
from htrkit.document.geometry import Points
from htrkit.document.page import REGION_TYPES
from htrkit.document.polylines import compute_median_line_height
from htrkit.layout.line_detection import DetectedLine

_MAIN, _MARGIN = REGION_TYPES[:2]
_MIN_COLUMN_LINES = 3
_CROSSING_PENALTY = 3  # lines; a gutter may cross a few lines, so that one wrongly joined line does not end it
_MAX_CROSSINGS = 4
_MAX_NOTE_FRACTION = 0.4
# In line heights.
_MIN_COLUMN_WIDTH = 4.0
_GUTTER_TOLERANCE = 0.5
_ROW_TOLERANCE = 0.5
_MAX_LINE_SPACING = 3.0


@dataclass(frozen=True)
class LineBlock:
    region_type: str
    line_indices: list[int]  # in reading order


@dataclass(frozen=True)
class _LineLayout:
    """Baselines in a deskewed coordinate system whose unit is the line height."""

    baselines: list[Points]
    left: np.ndarray
    right: np.ndarray
    y: np.ndarray


def compute_reading_order(lines: Sequence[DetectedLine], orientation: int = 0) -> list[LineBlock]:
    """Return blocks that hold every line once. `orientation` is as in `Detection`."""
    if not lines:
        return []
    polygons, baselines = [line.polygon for line in lines], [line.baseline for line in lines]
    line_height = max(1.0, compute_median_line_height(polygons, baselines))
    chords = np.array([line.baseline[-1] - line.baseline[0] for line in lines])
    angles = (np.arctan2(chords[:, 1], chords[:, 0]) + np.radians(orientation) + np.pi / 4) % (2 * np.pi)
    quadrants = (angles // (np.pi / 2)).astype(int) % 4
    region_types = np.array([line.region_type for line in lines])
    blocks = []
    for quadrant in np.unique(quadrants):
        indices = np.flatnonzero(quadrants == quadrant)
        along = chords[indices].sum(0) / np.hypot(*chords[indices].sum(0))
        transform = np.array([along, [-along[1], along[0]]]).T / line_height
        baselines = [line.baseline @ transform for line in lines]
        left, right, y = np.array([(b[:, 0].min(), b[:, 0].max(), b[:, 1].mean()) for b in baselines]).T
        blocks += _order_blocks(_LineLayout(baselines, left, right, y), indices, region_types)
    return blocks


def _order_blocks(layout: _LineLayout, indices: Indices, region_types: np.ndarray) -> list[LineBlock]:
    main = indices[region_types[indices] == _MAIN]
    # The region type is predicted per line: a line inside the main text belongs to it, whatever the prediction.
    is_main = np.array([index in main or _is_inside_text(layout, index, main) for index in indices])
    main, others = indices[is_main], indices[~is_main]
    main_blocks = [
        LineBlock(_MAIN, paragraph)
        for column in _split_columns(layout, main)
        for paragraph in _split_at_vertical_gaps(layout, _sort_rows(layout, column))
    ]
    middle = np.median(layout.y[indices])
    headers, footers, notes = (list[LineBlock]() for _ in range(3))
    for region_type in REGION_TYPES[1:]:
        for cluster in _cluster_lines(layout, others[region_types[others] == region_type]):
            block = LineBlock(region_type, _sort_rows(layout, cluster))
            if region_type == _MARGIN:
                notes.append(block)
            else:
                (headers if layout.y[cluster].min() <= middle else footers).append(block)

    def sort_blocks(blocks: list[LineBlock]) -> list[LineBlock]:
        by_first_line = {block.line_indices[0]: block for block in blocks}
        return [by_first_line[index] for index in _sort_rows(layout, np.array(list(by_first_line), int))]

    return [*sort_blocks(headers), *main_blocks, *sort_blocks(footers), *sort_blocks(notes)]


def _is_inside_text(layout: _LineLayout, index: int, main: Indices) -> bool:
    overlaps = np.minimum(layout.right[main], layout.right[index]) - np.maximum(layout.left[main], layout.left[index])
    offsets = (layout.y[main] - layout.y[index])[overlaps > 0.6 * (layout.right[index] - layout.left[index])]
    offsets = offsets[np.abs(offsets) < _MAX_LINE_SPACING]
    return bool((offsets < 0).any() and (offsets > 0).any())


def _split_columns(layout: _LineLayout, indices: Indices) -> Iterator[Indices]:
    pending = [indices[np.argsort(layout.y[indices], kind="stable")]]
    while pending:
        lines = pending.pop()
        if (gutter := _find_gutter(layout, lines)) is None:
            if len(lines):
                yield lines
            continue
        x, start, stop = gutter
        beside = lines[start:stop]
        is_left = (
            np.minimum(layout.right[beside] - _GUTTER_TOLERANCE, (layout.left[beside] + layout.right[beside]) / 2) <= x
        )
        first, second = beside[is_left], beside[~is_left]
        if len(first) < _MAX_NOTE_FRACTION * len(second):  # a few lines to the left of the text are a note
            first, second = second, first
        pending += [lines[stop:], second, first, lines[:start]]


def _find_gutter(layout: _LineLayout, lines: Indices) -> tuple[float, int, int] | None:
    """Return the x of the gutter with the most lines on both sides, and the range of the y-sorted `lines` by it."""
    if len(lines) < 2 * _MIN_COLUMN_LINES:
        return None
    left, right, y = layout.left[lines], layout.right[lines], layout.y[lines]
    is_long = right - left >= _MIN_COLUMN_WIDTH
    best_score, best_gutter = _MIN_COLUMN_LINES - 1, None
    for x in np.unique(np.ceil(right[is_long] * 4) / 4 - _GUTTER_TOLERANCE):
        is_left = right - _GUTTER_TOLERANCE <= x
        is_right = ~is_left & (left + _GUTTER_TOLERANCE >= x)
        bounds = np.concatenate([[-1], np.flatnonzero(~is_left & ~is_right), [len(lines)]])
        counts = np.pad(np.cumsum([is_left & is_long, is_right & is_long], axis=1), ((0, 0), (1, 0)))
        for crossing_count in range(min(_MAX_CROSSINGS + 1, len(bounds) - 1)):
            starts, stops = bounds[: -crossing_count - 1] + 1, bounds[crossing_count + 1 :]
            scores = (counts[:, stops] - counts[:, starts]).min(0) - _CROSSING_PENALTY * crossing_count
            if scores.max() <= best_score:
                continue
            start, stop = int(starts[scores.argmax()]), int(stops[scores.argmax()])
            left_y, right_y = (y[start:stop][side[start:stop]] for side in (is_left, is_right))
            is_side_by_side = left_y[0] < right_y[-1] and right_y[0] < left_y[-1]
            if is_side_by_side and not _is_table(counts[:, stop] - counts[:, start], stop - start):
                best_score, best_gutter = scores.max(), (float(x), start, stop)
    return best_gutter


def _is_table(long_line_counts: np.ndarray, line_count: int) -> bool:
    """Columns of text have mostly long lines. Fewer suffice if both sides have about equally many."""
    is_balanced = long_line_counts.min() >= 0.75 * long_line_counts.max()
    return bool(long_line_counts.sum() < (0.45 if is_balanced else 0.65) * line_count)


def _sort_rows(layout: _LineLayout, indices: Indices) -> list[int]:
    """Sort from top to bottom, and lines that continue one another from left to right."""
    rows: list[list[int]] = []
    for index in indices[np.argsort(layout.left[indices], kind="stable")].tolist():
        offsets = [
            abs(layout.baselines[row[-1]][-1, 1] - layout.baselines[index][0, 1])
            if layout.right[row[-1]] - 2 * _GUTTER_TOLERANCE < layout.left[index]
            else np.inf
            for row in rows
        ]
        if offsets and min(offsets) < _ROW_TOLERANCE:
            rows[int(np.argmin(offsets))].append(index)
        else:
            rows.append([index])
    polylines = [np.concatenate([layout.baselines[index] for index in row]) for row in rows]
    order: list[int] = []
    # Insertion sort from the order of mean heights: slanted and curved rows are compared where they overlap.
    for row_index in np.argsort([polyline[:, 1].mean() for polyline in polylines], kind="stable").tolist():
        position = len(order)
        while position and _is_above(polylines[row_index], polylines[order[position - 1]]):
            position -= 1
        order.insert(position, row_index)
    return [index for row_index in order for index in rows[row_index]]


def _is_above(first: Points, second: Points) -> bool:
    x = (max(first[0, 0], second[0, 0]) + min(first[-1, 0], second[-1, 0])) / 2
    return bool(np.interp(x, first[:, 0], first[:, 1]) < np.interp(x, second[:, 0], second[:, 1]))


def _split_at_vertical_gaps(layout: _LineLayout, lines: list[int]) -> list[list[int]]:
    gaps = np.diff(layout.y[lines])
    max_gap = max(_MAX_LINE_SPACING, 2 * np.median(gaps)) if len(gaps) else 0
    return [lines[start:stop] for start, stop in pairwise([0, *np.flatnonzero(gaps > max_gap) + 1, len(lines)])]


def _cluster_lines(layout: _LineLayout, indices: Indices) -> list[Indices]:
    """Group lines that overlap horizontally and are vertically adjacent."""
    left, right, y = layout.left[indices], layout.right[indices], layout.y[indices]
    is_adjacent = (left[:, None] < right) & (left < right[:, None]) & (np.abs(y[:, None] - y) < _MAX_LINE_SPACING / 1.5)
    cluster_count, labels = connected_components(is_adjacent, directed=False)
    return [indices[labels == label] for label in range(cluster_count)]

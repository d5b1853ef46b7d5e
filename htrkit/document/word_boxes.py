"""Map horizontal spans of a cropped line back to boxes on its page."""

import numpy as np
from numpy.typing import NDArray

from htrkit.document.cropping import compute_writing_direction, subdivide_polygon
from htrkit.document.geometry import Points, Size, create_box
from htrkit.document.page import TextLine

Spans = NDArray[np.float32]  # [count, (left, right)], as fractions of the line image's width


def compute_word_boxes(line: TextLine, spans: Spans, page_size: Size) -> list[Points]:
    """Return a rectangle per span, aligned with the writing direction and as tall as the line's polygon there."""
    max_coordinates = np.array(page_size, np.float32) - 1
    polygon, baseline = line.polygon.clip(0, max_coordinates), line.baseline.clip(0, max_coordinates)
    direction = compute_writing_direction(polygon, baseline, line.orientation)
    axes = np.array([direction, [-direction[1], direction[0]]], np.float32)
    x, y = subdivide_polygon(polygon @ axes.T).T
    margin = np.hypot(np.diff(x), np.diff(y)).max() / 2  # so that a narrow span includes a vertex of each edge
    boxes = []
    for left, right in x.min() + spans * np.ptp(x):
        rows = y[np.abs(x - (left + right) / 2) <= max(right - left, 2 * margin) / 2 + 1e-3]
        boxes.append(create_box(left, rows.min(), right, rows.max()) @ axes)
    return boxes

"""Geometry in page coordinates: x increases to the right and y increases downward."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float32]  # [point_count, (x, y)]
Size = tuple[float, float]  # (width, height)


@dataclass(frozen=True, slots=True)
class LineGeometry:
    """The location of a text line on its page."""

    polygon: Points
    baseline: Points  # in writing direction; may be empty
    page_size: Size | None  # the extent of the coordinate system; None means the image's size in pixels
    orientation: float = 0  # the clockwise rotation in degrees that makes a line without a baseline upright


def create_empty_points() -> Points:
    return np.empty((0, 2), np.float32)


def create_box(left: float, top: float, right: float, bottom: float) -> Points:
    """Return the corners of an axis-aligned rectangle, clockwise from the top left."""
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float32)

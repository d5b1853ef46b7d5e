"""Draw a page's segmentation over its image."""

import cv2
import numpy as np
from PIL import Image

from htrkit.core.array_types import Pixels
from htrkit.document.geometry import Points
from htrkit.document.page import Page

_MAX_SIDE = 2000
_POLYGON_COLORS = ((0, 114, 178), (230, 159, 0))  # alternating, so that adjacent lines are distinguishable
_BASELINE_COLOR, _REGION_COLOR = (213, 40, 0), (0, 140, 100)


def draw_overlay(page: Page, image: Pixels) -> Image.Image:
    """Show regions with their types, line polygons, baselines, and each line's number in reading order at its start."""
    scale = min(1.0, _MAX_SIDE / max(image.shape))
    width, height = (max(1, round(side * scale)) for side in image.shape[::-1])
    canvas = cv2.cvtColor(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), cv2.COLOR_GRAY2RGB)

    def scale_points(points: Points) -> np.ndarray:
        return (points * scale).round().astype(np.int32)

    def draw_label(text: str, x: int, y: int, color: tuple[int, int, int]) -> None:
        cv2.putText(canvas, text, (max(0, x), max(12, y)), cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA)

    filled = canvas.copy()
    for index, line in enumerate(page.lines):
        cv2.fillPoly(filled, [scale_points(line.polygon)], _POLYGON_COLORS[index % 2])
    cv2.addWeighted(canvas, 0.75, filled, 0.25, 0, canvas)
    for region in page.regions:
        polygon = scale_points(region.polygon)
        cv2.polylines(canvas, [polygon], True, _REGION_COLOR, 2, cv2.LINE_AA)
        draw_label(region.type or "", int(polygon[:, 0].min()), int(polygon[:, 1].min()) - 4, _REGION_COLOR)
    for number, line in enumerate(page.lines, 1):
        baseline = scale_points(line.baseline)
        cv2.polylines(canvas, [baseline], False, _BASELINE_COLOR, 2, cv2.LINE_AA)
        draw_label(str(number), int(baseline[0, 0]) - 10 * len(str(number)) - 3, int(baseline[0, 1]), _BASELINE_COLOR)
    return Image.fromarray(canvas)

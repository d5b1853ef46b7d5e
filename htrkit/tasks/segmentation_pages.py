"""Decode and prepare one training page. Worker processes import this module, so it does not import torch."""

from dataclasses import dataclass

import cv2
import numpy as np

from htrkit.core.errors import InvalidInputError
from htrkit.document.page import REGION_TYPES
from htrkit.readers.annotated_pages import AnnotatedPage, has_baseline, read_annotated_image
from htrkit.tasks.segmentation_marginalia import add_marginalia
from htrkit.tasks.segmentation_targets import UNKNOWN_REGION_TYPE, AnnotatedLine, TrainingPage, build_training_page

_MAX_LINE_HEIGHT = 30.0  # pixels; larger pages are downscaled, which bounds the memory per line
_MAX_PAGE_AREA = 100_000  # in squared line heights


@dataclass(frozen=True)
class PageTask:
    index: int
    page: AnnotatedPage
    marginalia_probability: float
    seed: int


def prepare_training_pages(task: PageTask) -> tuple[int, list[TrainingPage] | InvalidInputError]:
    """Return the task's index, and the page with any augmented copy, or else the reason that it is unusable."""
    try:
        image, image_scale = read_annotated_image(task.page)
    except InvalidInputError as error:
        return task.index, error
    line_height = task.page.line_height * float(image_scale[1])
    if image.size > _MAX_PAGE_AREA * line_height**2:
        reason = f"its area exceeds the limit of {_MAX_PAGE_AREA:,} squared line heights; split the page"
        return task.index, InvalidInputError(reason)
    scale = min(1.0, _MAX_LINE_HEIGHT / line_height)
    width, height = (max(2, round(side * scale)) for side in image.shape[::-1])
    image = np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), np.uint8)
    line_height, point_scale = line_height * scale, image_scale * np.float32(scale)
    lines = [
        AnnotatedLine(
            line.baseline * point_scale,
            (line.polygon if len(line.polygon) >= 3 else line.baseline) * point_scale,
            _get_region_type_index(region.type),
        )
        for region in task.page.page.regions
        for line in region.lines
        if has_baseline(line)
    ]
    pages = [build_training_page(image, lines, line_height)]
    rng = np.random.default_rng([task.seed, task.index])
    if rng.random() < task.marginalia_probability:
        augmented_image, augmented_lines = add_marginalia(image, lines, line_height, rng)
        if len(augmented_lines) > len(lines):
            pages.append(build_training_page(augmented_image, augmented_lines, line_height))
    return task.index, pages


def _get_region_type_index(region_type: str | None) -> int:
    name = (region_type or "").partition(":")[0].partition("#")[0]  # SegmOnto writes Type:subtype#number
    return REGION_TYPES.index(name) if name in REGION_TYPES else UNKNOWN_REGION_TYPE

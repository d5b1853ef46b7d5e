"""Segment a page image into the page model."""

from pathlib import Path

import cv2
import numpy as np
import torch

from htrkit.core.array_types import Pixels
from htrkit.core.filesystem import StrPath
from htrkit.document.page import Page, TextLine, TextRegion
from htrkit.layout.line_detection import detect_lines
from htrkit.layout.reading_order import compute_reading_order
from htrkit.models.detector_weights import read_detector
from htrkit.models.line_detector import LineDetector, fuse_batch_norm


def load_segmenter(model: StrPath | None = None, device: torch.device | str = "cpu") -> LineDetector:
    """Load the detector of the run or weights file `model` for inference. None selects the built-in one."""
    return fuse_batch_norm(read_detector(model).detector).to(device)


def segment_page(detector: LineDetector, image: Pixels, name: str, image_path: Path) -> Page:
    """Return the regions and lines of the grayscale `image` in reading order. A blank page has no regions.

    Coordinates refer to `image` as given, also if it is sideways: each baseline runs in its writing direction.
    """
    detection = detect_lines(detector, image)
    regions, line_count = [], 0
    for block in compute_reading_order(detection.lines, detection.orientation):
        lines = tuple(
            TextLine(f"l{number:03}", polygon=detection.lines[index].polygon, baseline=detection.lines[index].baseline)
            for number, index in enumerate(block.line_indices, line_count + 1)
        )
        line_count += len(lines)
        points = np.concatenate([points for line in lines for points in (line.polygon, line.baseline)])
        regions.append(TextRegion(np.asarray(cv2.convexHull(points)[:, 0], np.float32), lines, type=block.region_type))
    return Page(name, image_path, (image.shape[1], image.shape[0]), tuple(regions), orientation=detection.orientation)

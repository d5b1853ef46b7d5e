"""Add marginal notes to a training page by copying its own lines: real pages have few rotated or short ones."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from htrkit.core.array_types import Pixels
from htrkit.document.geometry import Points
from htrkit.document.page import REGION_TYPES
from htrkit.document.polylines import compute_arc_lengths, resample_polyline
from htrkit.tasks.segmentation_targets import UNKNOWN_REGION_TYPE, AnnotatedLine

_ATTEMPT_COUNT, _MAX_NOTE_COUNT = 40, 7
_MARGIN_TYPE = REGION_TYPES.index("MarginTextZone")


def add_marginalia(
    image: Pixels, lines: Sequence[AnnotatedLine], line_height: float, rng: np.random.Generator
) -> tuple[Pixels, list[AnnotatedLine]]:
    """Return a copy of `image` with notes on its blank paper, and `lines` followed by the lines of the notes."""
    result, all_lines = image.copy(), list(lines)
    occupied = np.zeros_like(image)
    for line in lines:
        cv2.fillPoly(occupied, [line.polygon.astype(np.int32)], [1])
    if not occupied.any():
        return result, all_lines
    background_level = float(np.quantile(image[occupied > 0][::7], 0.7))
    occupied |= cv2.blur(image, (5, 5)) < 0.7 * background_level  # unannotated ink, and the scan's dark border
    occupancy_integral_image, note_count = cv2.integral(occupied), 0
    for _ in range(_ATTEMPT_COUNT):
        transform, source_lines = _sample_note(lines, line_height, rng)
        points = np.concatenate([line.polygon for line in source_lines]) @ transform.T
        width, height = np.ptp(points, axis=0).astype(int) + 2
        if not (width < image.shape[1] and height < image.shape[0]):
            continue
        x, y = rng.integers(image.shape[1] - width, size=100), rng.integers(image.shape[0] - height, size=100)
        overlaps = occupancy_integral_image[y + height, x + width] - occupancy_integral_image[y, x + width]
        overlaps += occupancy_integral_image[y, x] - occupancy_integral_image[y + height, x]
        if overlaps.min():
            continue
        left, top = int(x[overlaps.argmin()]), int(y[overlaps.argmin()])
        box, origin = np.s_[top : top + height, left : left + width], points.min(0)
        patch = cv2.warpAffine(image, np.column_stack([transform, -origin]), (int(width), int(height)))
        mask = np.zeros_like(patch)
        # A horizontal line on blank paper could equally be a signature or a heading.
        region_type = _MARGIN_TYPE if transform[0, 1] else UNKNOWN_REGION_TYPE
        for line in source_lines:
            baseline, polygon = (values @ transform.T - origin for values in (line.baseline, line.polygon))
            cv2.fillPoly(mask, [polygon.astype(np.int32)], [1])
            offset = np.array([left, top], np.float32)
            all_lines.append(AnnotatedLine(baseline + offset, polygon + offset, region_type))
        if mask.any():
            ink = (1 - patch / max(1.0, 0.95 * float(np.median(patch[mask > 0])))).clip(0) * mask
            result[box] = result[box] * (1 - ink * rng.uniform(0.5, 1.1)).clip(0)
        occupied[box] = 1
        occupancy_integral_image, note_count = cv2.integral(occupied), note_count + 1
        if note_count == _MAX_NOTE_COUNT:
            break
    return result, all_lines


def _sample_note(
    lines: Sequence[AnnotatedLine], line_height: float, rng: np.random.Generator
) -> tuple[Points, list[AnnotatedLine]]:
    """Return a rotation and scaling, and the beginnings of a few consecutive lines."""
    angle = rng.choice([0, -math.pi / 2, math.pi / 2, rng.uniform(-1, 1), math.pi], p=[0.35, 0.3, 0.17, 0.15, 0.03])
    cosine, sine = np.array([math.cos(angle), math.sin(angle)]) * rng.uniform(0.6, 1.1)
    length = line_height * math.exp(rng.uniform(0.3, 2.0 if angle == 0 else 3.0))
    first = int(rng.integers(len(lines)))
    selected = [
        line
        for offset, line in enumerate(lines[first : first + int(rng.integers(1, 5))])
        if np.hypot(*(line.baseline[0] - lines[first].baseline[0])) <= 2 * offset * line_height
    ]
    transform = np.array([[cosine, -sine], [sine, cosine]], np.float32)
    return transform, [_truncate_line(line, length * rng.uniform(0.7, 1)) for line in selected]


def _truncate_line(line: AnnotatedLine, length: float) -> AnnotatedLine:
    full_length = compute_arc_lengths(line.baseline)[-1]
    if full_length <= length:
        return line
    baseline = resample_polyline(resample_polyline(line.baseline, 200)[: max(2, int(200 * length / full_length))], 4)
    unit_direction = (baseline[-1] - baseline[0]) / max(1e-6, np.hypot(*(baseline[-1] - baseline[0])))
    polygon = resample_polyline(np.concatenate([line.polygon, line.polygon[:1]]), 200)
    excess = ((polygon - baseline[-1]) @ unit_direction).clip(0)
    is_kept = (excess == 0) | (np.roll(excess, 1) == 0) | (np.roll(excess, -1) == 0)
    if np.count_nonzero(is_kept) < 3:
        return line
    return AnnotatedLine(
        baseline, (polygon - excess[:, None] * unit_direction)[is_kept].astype(np.float32), line.region_type
    )

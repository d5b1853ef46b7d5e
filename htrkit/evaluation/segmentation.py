"""Score detected lines against reference lines by matching their baselines one to one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from htrkit.core.errors import SkippedItem
from htrkit.document.geometry import Points
from htrkit.document.polylines import project_points, resample_polyline

_MIN_COVERAGE = 0.75  # the fraction of each baseline that must lie within the tolerance of the other
_SAMPLE_COUNT = 100


@dataclass(frozen=True)
class SegmentationScore:
    """Precision, recall and F1 are percentages."""

    reference_lines: int
    detected_lines: int
    matched_lines: int
    precision: float
    recall: float
    f1: float

    @property
    def error_count(self) -> int:
        """The number of missed and spurious lines."""
        return self.reference_lines + self.detected_lines - 2 * self.matched_lines


@dataclass(frozen=True)
class SplitScore(SegmentationScore):
    split: str
    pages: int


@dataclass(frozen=True)
class PageScore(SegmentationScore):
    page: str


@dataclass(frozen=True)
class SegmentationEvaluation:
    path: Path
    results: list[SplitScore]
    worst: list[PageScore]  # the pages with the most errors
    missing: list[SkippedItem]  # pages without a usable prediction, scored as empty
    skipped: list[SkippedItem]  # unusable reference pages, not scored


def compute_score(reference_count: int, detected_count: int, matched_count: int) -> SegmentationScore:
    def compute_percentage(total: float) -> float:
        return 100 * matched_count / total if total else 100.0 * (reference_count == detected_count)

    totals = detected_count, reference_count, (reference_count + detected_count) / 2
    return SegmentationScore(reference_count, detected_count, matched_count, *map(compute_percentage, totals))


def sum_scores(scores: Sequence[SegmentationScore]) -> SegmentationScore:
    """Return the micro-average."""
    return compute_score(
        sum(score.reference_lines for score in scores),
        sum(score.detected_lines for score in scores),
        sum(score.matched_lines for score in scores),
    )


def match_baselines(
    references: Sequence[Points], detections: Sequence[Points], tolerance: float
) -> list[tuple[int, int]]:
    """Return a maximum one-to-one matching as (reference index, detection index). `tolerance` is in pixels."""
    if not len(references) or not len(detections):
        return []
    reference_samples, detection_samples = (
        np.array([resample_polyline(baseline, _SAMPLE_COUNT) for baseline in baselines])
        for baselines in (references, detections)
    )
    boxes_overlap = (reference_samples.min(1)[:, None] - tolerance <= detection_samples.max(1)) & (
        detection_samples.min(1) - tolerance <= reference_samples.max(1)[:, None]
    )
    weights = np.zeros((len(references), len(detections)))
    for row, column in np.argwhere(boxes_overlap.all(2)):
        coverage = min(
            np.mean(project_points(reference_samples[row], detections[column])[0] <= tolerance),
            np.mean(project_points(detection_samples[column], references[row])[0] <= tolerance),
        )
        if coverage >= _MIN_COVERAGE:
            weights[row, column] = len(references) + coverage  # the number of matches outweighs their coverage
    rows, columns = linear_sum_assignment(weights, maximize=True)
    return [(int(row), int(column)) for row, column in zip(rows, columns, strict=True) if weights[row, column]]

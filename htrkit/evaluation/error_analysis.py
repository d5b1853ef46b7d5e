"""Error analysis: the most frequent confusions, the lines with the most edits, and confidence calibration."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein

from htrkit.core.errors import SkippedItem
from htrkit.evaluation.error_rates import ErrorCounts
from htrkit.evaluation.predictions import Predictions
from htrkit.storage.results import Rates

_MAX_REPORTED_ITEMS = 10
_CONFIDENCE_BIN_COUNT = 5


@dataclass(frozen=True)
class Confusion:
    reference: str  # empty for an insertion
    text: str  # empty for a deletion
    count: int


@dataclass(frozen=True)
class MisrecognizedLine:
    id: str
    reference: str
    text: str
    edits: int


@dataclass(frozen=True)
class ConfidenceBin:
    """One confidence quintile of the lines."""

    low: float
    high: float
    lines: int
    cer: float
    share_of_errors: float  # percent


@dataclass(frozen=True)
class Calibration:
    rho: float | None  # Spearman correlation between per-line confidence and CER
    bands: list[ConfidenceBin]


@dataclass(frozen=True)
class Evaluation:
    path: Path  # the evaluated run or predictions file
    results: list[Rates]
    confusions: list[Confusion]
    worst: list[MisrecognizedLine]
    confidence: Calibration | None
    missing: list[SkippedItem]


def count_confusions(predictions: Predictions) -> list[Confusion]:
    counts = Counter(
        ("" if edit.tag == "insert" else reference[edit.src_pos], "" if edit.tag == "delete" else text[edit.dest_pos])
        for reference, text in zip(predictions.references, predictions.texts, strict=True)
        for edit in Levenshtein.editops(reference, text)
    )
    return [Confusion(*pair, count) for pair, count in counts.most_common(_MAX_REPORTED_ITEMS)]


def find_worst_lines(predictions: Predictions, errors: ErrorCounts) -> dict[int, MisrecognizedLine]:
    """Return the lines with the most edits in descending order, keyed by their index in `predictions`."""
    return {
        index: MisrecognizedLine(
            predictions.ids[index], predictions.references[index], predictions.texts[index], int(errors.edits[index])
        )
        for index in np.argsort(-errors.edits, kind="stable")[:_MAX_REPORTED_ITEMS].tolist()
        if errors.edits[index]
    }


def compute_calibration(confidences: Sequence[float], errors: ErrorCounts) -> Calibration:
    from scipy import stats  # slow to import

    values, line_rates, bins = np.array(confidences), errors.normalize_per_line().edits, []
    for indices in np.array_split(np.argsort(values, kind="stable"), min(_CONFIDENCE_BIN_COUNT, len(values))):
        bin_errors = ErrorCounts(errors.edits[indices], errors.lengths[indices])
        error_percentage = float(100 * bin_errors.edits.sum() / max(1, errors.edits.sum()))
        low, high = float(values[indices[0]]), float(values[indices[-1]])
        bins.append(ConfidenceBin(low, high, len(indices), bin_errors.rate, error_percentage))
    has_variance = np.ptp(values) and np.ptp(line_rates)
    return Calibration(float(stats.spearmanr(values, line_rates).statistic) if has_variance else None, bins)

"""Error rates in percent, with bootstrap confidence intervals clustered by page."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

_RESAMPLE_COUNT, _RESAMPLES_PER_BATCH = 2000, 200
_MIN_PAGE_COUNT = 8
_MAX_GROUP_COUNT = 5000  # additional lines are merged into random groups, which does not bias the interval

Counts = NDArray[np.float64]


@dataclass(frozen=True)
class ErrorCounts:
    """The edit distance and the reference length of each line."""

    edits: Counts
    lengths: Counts

    @property
    def rate(self) -> float:
        return float(100 * self.edits.sum() / self.lengths.sum())

    def normalize_per_line(self) -> "ErrorCounts":
        """Weight all lines equally, so that `rate` is the macro average that the paper reports."""
        return ErrorCounts(self.edits / self.lengths, np.ones_like(self.lengths))

    def __sub__(self, other: "ErrorCounts") -> "ErrorCounts":
        """Return the difference between two systems on the same lines. Its interval is the paired bootstrap."""
        return ErrorCounts(self.edits - other.edits, self.lengths)

    def compute_interval(self, pages: Sequence[str]) -> list[float]:
        """Return the 95% bootstrap interval of `rate`, resampling the unit from `select_bootstrap_unit`."""
        rng = np.random.default_rng(0)
        if select_bootstrap_unit(pages) == "page":
            groups = np.unique(pages, return_inverse=True)[1]
        else:
            groups = rng.permutation(len(pages)) % _MAX_GROUP_COUNT
        edits, lengths = np.bincount(groups, self.edits), np.bincount(groups, self.lengths)
        index_batches = (
            rng.integers(len(edits), size=(_RESAMPLES_PER_BATCH, len(edits)))
            for _ in range(_RESAMPLE_COUNT // _RESAMPLES_PER_BATCH)
        )
        rates = [100 * edits[indices].sum(1) / lengths[indices].sum(1) for indices in index_batches]
        return np.percentile(rates, [2.5, 97.5]).tolist()


def select_bootstrap_unit(pages: Sequence[str]) -> str:
    return "page" if all(pages) and len(set(pages)) >= _MIN_PAGE_COUNT else "line"


def count_character_errors(
    references: Sequence[Sequence[str]], texts: Sequence[Sequence[str]], line_mean: bool = False
) -> ErrorCounts:
    edits = [Levenshtein.distance(reference, text) for reference, text in zip(references, texts, strict=True)]
    errors = ErrorCounts(np.array(edits, float), np.array([len(reference) for reference in references], float))
    return errors.normalize_per_line() if line_mean else errors


def count_word_errors(references: Sequence[str], texts: Sequence[str]) -> ErrorCounts:
    return count_character_errors([reference.split() for reference in references], [text.split() for text in texts])

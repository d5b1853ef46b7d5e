"""Selection of validation lines from training lines, in whole pages where possible."""

import hashlib
from collections.abc import Collection

import numpy as np

from htrkit.core.array_types import Indices
from htrkit.data.dataset import Dataset

MAX_HOLDOUT_LINES = 2000
MIN_VALIDATION_LINES = 5

_DEFAULT_HOLDOUT_FRACTION = 0.1
_TARGET_FRACTION, _MAX_FRACTION = 1 / 8, 1 / 5  # of the labels
_TARGET_PAGE_COUNT = 3


def select_default_holdout(dataset: Dataset) -> Indices:
    """Return about 10% of the labeled training lines if there is no validation split, otherwise no lines.

    The selection does not depend on the run's seed, so no run on this dataset trains on it.
    """
    train = dataset.get_split_indices("train", labeled_only=True)
    if len(train) < 2 or len(dataset.get_split_indices("val", labeled_only=True)):
        return train[:0]
    line_count = min(MAX_HOLDOUT_LINES, max(1, round(len(train) * _DEFAULT_HOLDOUT_FRACTION)))
    return sample_holdout(dataset, train, line_count)


def sample_holdout(dataset: Dataset, indices: Indices, line_count: int) -> Indices:
    """Sample about `line_count` of `indices`: whole pages, unless that would more than double the count."""
    rng = np.random.default_rng(0)
    if not dataset.synthetic:
        page_names, page_indices = np.unique(dataset.read_strings("page", indices), return_inverse=True)
        page_ranks = rng.permutation(len(page_names))[page_indices]
        page_holdout = indices[page_ranks <= np.sort(page_ranks)[line_count - 1]]
        if len(page_holdout) <= 2 * line_count and len(page_holdout) < len(indices):
            return page_holdout
    return np.sort(rng.choice(indices, line_count, replace=False))


def count_validation_lines(label_count: int) -> int:
    return min(MAX_HOLDOUT_LINES, max(MIN_VALIDATION_LINES, round(label_count * _TARGET_FRACTION)))


def select_validation_pages(
    dataset: Dataset, candidates: Indices, label_count: int, max_page_fraction: float, preferred_pages: Collection[str]
) -> Indices:
    """Select an eighth to a fifth of `label_count` from `candidates`, on at least three whole pages if they fit.

    If no pages fit, select one page of up to `max_page_fraction` of the labels, or else individual lines.
    `preferred_pages` come first, and the others are ordered by a hash of their name.
    """
    target_count = count_validation_lines(label_count)
    pages = np.array(dataset.read_strings("page", candidates))
    line_counts = {str(page): int(count) for page, count in zip(*np.unique(pages, return_counts=True), strict=True)}
    line_counts.pop("", None)
    selected_pages, selected_count = list[str](), 0
    for page in sorted(
        line_counts, key=lambda page: (page not in preferred_pages, hashlib.sha256(page.encode()).digest())
    ):
        if selected_count >= target_count and len(selected_pages) >= _TARGET_PAGE_COUNT:
            break
        if selected_count + line_counts[page] <= max(MIN_VALIDATION_LINES, label_count * _MAX_FRACTION):
            selected_pages.append(page)
            selected_count += line_counts[page]
    if selected_count < max(MIN_VALIDATION_LINES, target_count / 2):
        max_count = label_count * max_page_fraction
        eligible = [page for page, count in line_counts.items() if MIN_VALIDATION_LINES <= count <= max_count]
        eligible.sort(key=lambda page: (page not in preferred_pages, abs(line_counts[page] - target_count)))
        selected_pages = eligible[:1]
    if selected_pages:
        return candidates[np.isin(pages, selected_pages)]
    return np.sort(np.random.default_rng(0).permutation(candidates)[:target_count])

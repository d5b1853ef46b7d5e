"""The splits of `htrkit train`: one label budget that includes validation, and no held-out page that was trained on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from htrkit.core.array_types import Indices
from htrkit.core.console import log_message
from htrkit.core.errors import UserError
from htrkit.core.formatting import format_count
from htrkit.data.dataset import Dataset
from htrkit.data.holdout import MIN_VALIDATION_LINES, count_validation_lines, sample_holdout, select_validation_pages
from htrkit.data.label_selection import (
    DatasetSelection,
    LabeledSplits,
    combine_selections,
    parse_label_budget,
    select_evaluation_indices,
    select_validation_indices,
    shuffle_labeled_indices,
)
from htrkit.data.sampling import DatasetSubset
from htrkit.data.training_history import Exposure, Origin, find_exposure, find_validation_indices, select_unseen_indices

_MIN_LABEL_COUNT = 20
_MIN_LABELS_FOR_HASH_SPLITS = 1000  # with fewer, the validation and test pages that `import` assigns are too costly
# The largest validation page, as a fraction of the labels. It is higher once other pages have been trained on.
_MAX_PAGE_FRACTION, _MAX_PAGE_FRACTION_AFTER_TRAINING = 0.35, 0.5


@dataclass(frozen=True)
class SemiSupervisedSplits:
    labeled: LabeledSplits
    unlabeled: list[DatasetSubset]  # their transcriptions, if any, are never read
    reassigned_validation: list[DatasetSubset]  # the part of `labeled.validation` that replaces a dataset's own splits


def select_training_splits(
    datasets: Sequence[Dataset], budget: int | str | None, split: str, seed: int, origin: Origin | None
) -> SemiSupervisedSplits:
    """Divide `budget` among `datasets` in proportion to their label counts, and hold out validation lines from it.

    `origin` is the starting model's. None reproduces the splits of a stored run that has no round number.
    """
    permutations = [shuffle_labeled_indices(dataset, seed) for dataset in datasets]
    available_count = sum(map(len, permutations))
    allowed_count = available_count if budget is None else parse_label_budget(budget, available_count)
    selections, unlabeled, reassigned_validation = [], [], []
    for dataset, permutation in zip(datasets, permutations, strict=True):
        exposure = find_exposure(origin or {}, dataset)
        can_reassign = origin is not None and budget is None and not dataset.has_given_splits
        if can_reassign and dataset.has_text.sum() < _MIN_LABELS_FOR_HASH_SPLITS:
            labeled = np.random.default_rng(seed).permutation(np.flatnonzero(dataset.has_text))
            # The previous validation pages are the only ones that had no pseudo-labels either.
            previous_pages = set(dataset.read_strings("page", find_validation_indices(origin or {}, dataset)))
            train, validation = _hold_out_validation(dataset, labeled, labeled[:0], exposure, previous_pages)
            selection = DatasetSelection(dataset, train, validation, validation, "val")
            reassigned_validation += [DatasetSubset(dataset, validation)] if len(validation) else []
        else:
            train = permutation[: len(permutation) * allowed_count // max(1, available_count)]
            selection = _select_from_splits(dataset, train, budget is not None, split, exposure, origin is None)
        selections.append(selection)
        candidates = np.arange(len(dataset)) if can_reassign else dataset.get_split_indices("train")
        if len(indices := _select_unlabeled_indices(selection, candidates)):
            unlabeled.append(DatasetSubset(dataset, indices))
    _require_enough_labels(selections, allowed_count < available_count)
    if origin is not None:
        unlabeled = _exclude_copies_of_held_out_pages(unlabeled, selections)
        split = next(item.split for item in selections if len(item.evaluation))  # also for datasets that add no line
        selections = [item if len(item.evaluation) else replace(item, split=split) for item in selections]
    labeled_splits = combine_selections(selections, budget is not None, evaluates_mixed_splits=True)
    return SemiSupervisedSplits(labeled_splits, unlabeled, reassigned_validation)


def _select_from_splits(
    dataset: Dataset, train: Indices, is_limited: bool, split: str, exposure: Exposure, is_legacy: bool
) -> DatasetSelection:
    """`train` is the part of the dataset's training split that is within the budget."""

    def select_unseen_validation() -> Indices:
        return select_unseen_indices(dataset, select_validation_indices(dataset), exposure)

    validation = train[:0] if is_limited else select_unseen_validation()
    if not is_limited and exposure.pages.any():  # a line that can no longer be held out is trained on
        usable = dataset.get_split_indices("train") if dataset.has_given_splits else np.arange(len(dataset))
        released = usable[exposure.pages[usable] & ~np.isin(usable, np.append(train, validation))]
        train = np.append(train, released)
    if not is_legacy:
        train, validation = _hold_out_validation(dataset, train, validation, exposure)
    elif len(validation) < MIN_VALIDATION_LINES < len(train) / 2:
        holdout = sample_holdout(dataset, np.sort(train), count_validation_lines(len(train)))
        train, validation = train[~np.isin(train, holdout)], np.append(validation, holdout)
    if is_limited and exposure.pages.any() and (not len(validation) or exposure.pages[validation].any()):
        labeled = np.append(train, validation)  # the dataset's validation lines replace part of the budget
        substitute = select_unseen_validation()[: count_validation_lines(len(labeled))]
        train, validation = (labeled[: -len(substitute)], substitute) if len(substitute) else (train, validation)
    if not len(train):
        return DatasetSelection(dataset, train, validation, validation, split)
    candidates = select_unseen_validation() if split == "val" and is_limited else validation
    split_name, evaluation = select_evaluation_indices(dataset, split, candidates)
    if split_name == "test":
        unseen = select_unseen_indices(dataset, evaluation, exposure)
        if len(unseen) < len(evaluation):
            excluded = format_count(len(evaluation) - len(unseen), "test line")
            log_message(f"{dataset.name}: excluded {excluded} on pages that the starting model was trained on")
        evaluation = unseen
    if not len(evaluation):
        split_name, evaluation = "val", validation
    return DatasetSelection(dataset, train, validation, evaluation, split_name)


def _hold_out_validation(
    dataset: Dataset, train: Indices, validation: Indices, exposure: Exposure, preferred_pages: Collection[str] = ()
) -> tuple[Indices, Indices]:
    """Move lines from `train` to `validation` if that is too small. Lines on untrained pages are preferred."""
    if not len(validation) < MIN_VALIDATION_LINES < len(train) / 2:
        return train, validation
    candidates = np.sort(train[~exposure.pages[train]])
    if len(candidates) < MIN_VALIDATION_LINES:
        candidates = np.sort(train[~exposure.lines[train]])
    max_page_fraction = _MAX_PAGE_FRACTION_AFTER_TRAINING if exposure.pages.any() else _MAX_PAGE_FRACTION
    holdout = select_validation_pages(dataset, candidates, len(train), max_page_fraction, preferred_pages)
    return train[~np.isin(train, holdout)], np.append(validation, holdout)


def _select_unlabeled_indices(selection: DatasetSelection, candidates: Indices) -> Indices:
    """Return the unused `candidates`, except those on held-out pages, which must stay unseen."""
    dataset, held_out = selection.dataset, np.append(selection.validation, selection.evaluation)
    remaining = np.setdiff1d(candidates, np.append(selection.train, held_out))
    training_pages = {"", *dataset.read_strings("page", selection.train)}
    # The training split's lines are usable even if the dataset divides their page with the test split.
    excluded_pages = set(dataset.read_strings("page", np.intersect1d(held_out, candidates))) - training_pages
    excluded_pages |= set(dataset.read_strings("page", selection.validation)) - training_pages
    return remaining[np.array([page not in excluded_pages for page in dataset.read_strings("page", remaining)], bool)]


def _exclude_copies_of_held_out_pages(
    unlabeled: list[DatasetSubset], selections: Sequence[DatasetSelection]
) -> list[DatasetSubset]:
    """A dataset without labels, such as the scans of a whole collection, can repeat the held-out pages of another."""
    held_out_pages = [
        page
        for item in selections
        for page in set(item.dataset.read_strings("page", np.append(item.validation, item.evaluation))) - {""}
    ]
    subsets = []
    for subset in unlabeled:
        dataset, indices = subset.dataset, subset.indices
        if not dataset.has_text.any():
            indices = indices[~np.isin(dataset.read_strings("page", indices), held_out_pages)]
        subsets += [DatasetSubset(dataset, indices)] if len(indices) else []
    return subsets


def _require_enough_labels(selections: Sequence[DatasetSelection], is_limited: bool) -> None:
    paths = ", ".join(str(item.dataset.path) for item in selections)
    train_count = sum(len(item.train) for item in selections)
    validation_count = sum(len(item.validation) for item in selections)
    if train_count + validation_count < _MIN_LABEL_COUNT or not train_count:
        advice = (
            "increase --labels"
            if is_limited
            else "run `htrkit transcribe` on the pages, which requires no labels, correct some lines and export again"
        )
        raise UserError(
            f"{paths}: found {train_count + validation_count} transcribed lines to train and validate on; "
            f"at least {_MIN_LABEL_COUNT} are required, and about 200 for good accuracy; {advice}"
        )
    if not validation_count:
        raise UserError(
            f"{paths}: has no line to validate on that the starting model was not trained on; transcribe "
            f"{MIN_VALIDATION_LINES} lines of another page, or start anew with --force and without --encoder"
        )

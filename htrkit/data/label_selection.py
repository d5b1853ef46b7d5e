"""Selection of the labeled lines that a run uses for training, validation and evaluation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from htrkit.core.array_types import Indices
from htrkit.core.console import log_message
from htrkit.core.errors import UserError, require_choice
from htrkit.data.dataset import Dataset
from htrkit.data.holdout import MAX_HOLDOUT_LINES, select_default_holdout
from htrkit.data.sampling import DatasetSubset


@dataclass(frozen=True)
class LabeledSplits:
    """The labeled lines of one or more datasets. No subset is empty."""

    train: list[DatasetSubset]
    validation: list[DatasetSubset]
    evaluation: list[DatasetSubset]
    split: str  # name of the split that `evaluation` is taken from
    label_count: int  # training lines in the evaluated datasets
    is_limited: bool  # by a label budget

    @property
    def name(self) -> str:
        return "+".join(subset.dataset.name for subset in self.train)


@dataclass(frozen=True)
class DatasetSelection:
    dataset: Dataset
    train: Indices
    validation: Indices
    evaluation: Indices
    split: str
    is_evaluated: bool = True


def select_labels(datasets: Sequence[Dataset], budget: int | str | None, split: str, seed: int) -> LabeledSplits:
    """Select the training, validation and evaluation lines of `datasets`.

    `budget` limits the training lines of each real dataset. Synthetic datasets are evaluated only if there is no real
    one.
    """
    if not datasets:
        raise UserError("no dataset to train on; specify a dataset with transcriptions")
    return combine_selections(list(_select_per_dataset(datasets, budget, split, seed)), budget is not None)


def combine_selections(
    selections: Sequence[DatasetSelection], is_limited: bool, evaluates_mixed_splits: bool = False
) -> LabeledSplits:
    """If only some datasets have test lines, all are evaluated on validation lines unless `evaluates_mixed_splits`."""
    train = [DatasetSubset(item.dataset, item.train) for item in selections if len(item.train)]
    validation = [DatasetSubset(item.dataset, item.validation) for item in selections if len(item.validation)]
    evaluation = [DatasetSubset(item.dataset, item.evaluation) for item in selections if len(item.evaluation)]
    split_names = {item.split for item in selections if item.is_evaluated}
    if len(split_names) == 1:
        split = split_names.pop()
    elif evaluates_mixed_splits:
        split = "test+val"
    else:
        split, evaluation = "val", validation
    label_count = sum(len(item.train) for item in selections if item.is_evaluated)
    return LabeledSplits(train, validation, evaluation, split, label_count, is_limited)


def _select_per_dataset(
    datasets: Sequence[Dataset], budget: int | str | None, split: str, seed: int
) -> Iterator[DatasetSelection]:
    has_real_dataset = any(not dataset.synthetic for dataset in datasets)
    for dataset in datasets:
        train, validation = select_labeled_indices(dataset, seed)
        if dataset.synthetic and has_real_dataset:
            yield DatasetSelection(dataset, train, train[:0], train[:0], split, is_evaluated=False)
            continue
        if budget is not None:
            train = train[: parse_label_budget(budget, len(train))]
        split_name, evaluation = select_evaluation_indices(dataset, split, validation)
        yield DatasetSelection(dataset, train, validation, evaluation, split_name)


def select_training_indices(dataset: Dataset, labeled: bool) -> Indices:
    """Return the training split, excluding the lines held out in the absence of a validation split."""
    indices = dataset.get_split_indices("train", labeled)
    holdout = select_default_holdout(dataset)
    return indices[~np.isin(indices, holdout)] if len(holdout) else indices


def select_labeled_indices(dataset: Dataset, seed: int) -> tuple[Indices, Indices]:
    """Return the shuffled training indices and the validation indices. A label budget is a prefix of the former."""
    train, validation = shuffle_labeled_indices(dataset, seed), select_validation_indices(dataset)
    if not len(train) or not len(validation):
        raise UserError(
            f"{dataset.path}: has {len(train)} transcribed training lines, too few to train on; "
            "transcribe more lines and import it again"
        )
    return train, validation


def shuffle_labeled_indices(dataset: Dataset, seed: int) -> Indices:
    return np.random.default_rng(seed).permutation(select_training_indices(dataset, labeled=True))


def select_validation_indices(dataset: Dataset) -> Indices:
    if len(holdout := select_default_holdout(dataset)):
        log_message(f"{dataset.name}: no validation split, so {len(holdout):,} labelled training lines are held out")
        return holdout
    return _truncate_if_synthetic(dataset, dataset.get_split_indices("val", labeled_only=True))


def select_evaluation_indices(dataset: Dataset, split: str, validation_indices: Indices) -> tuple[str, Indices]:
    """Return the name and labeled indices of `split`, or of the validation split if `split` has no labels."""
    require_choice("split", split, ("test", "val"))
    if split == "val":
        return split, validation_indices
    if len(test_indices := dataset.get_split_indices("test", labeled_only=True)):
        return split, _truncate_if_synthetic(dataset, test_indices)
    log_message(f"{dataset.name}: has no labelled test lines, so the scores are on validation lines, and optimistic")
    return "val", validation_indices


def _truncate_if_synthetic(dataset: Dataset, indices: Indices) -> Indices:
    """The held-out splits of a synthetic dataset can be far larger than evaluation requires."""
    return indices[:MAX_HOLDOUT_LINES] if dataset.synthetic else indices


def parse_label_budget(budget: int | str, available_count: int) -> int:
    """Convert a budget such as 500 or "10%" to a line count, clamped to `available_count`."""
    text = str(budget).strip()
    try:
        count = math.ceil(float(text[:-1]) * available_count / 100) if text.endswith("%") else int(text)
    except (ValueError, OverflowError):
        count = 0
    if count < 1:
        raise UserError(f"--labels is {text!r}; expected a positive count such as 500, or a percentage such as 10%")
    if count > available_count:
        log_message(f"--labels {text}: only {available_count:,} training lines are labelled, so all of them are used")
    return min(count, available_count)

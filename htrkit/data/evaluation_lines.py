"""The lines that `htrkit evaluate` scores: a split, without the pages that the model was trained on."""

import numpy as np

from htrkit.core.array_types import Indices
from htrkit.core.console import log_message
from htrkit.core.errors import UserError
from htrkit.core.formatting import format_count
from htrkit.data.dataset import Dataset
from htrkit.data.label_selection import select_evaluation_indices, select_validation_indices
from htrkit.data.training_history import Origin, find_exposure, find_validation_indices, select_unseen_indices


def select_scored_lines(dataset: Dataset, split: str | None, origin: Origin, is_export: bool) -> tuple[str, Indices]:
    """Return the name of the split and its transcribed lines. `origin` is the model's, or empty for predictions.

    By default that is the test split, or else the validation split. It is every page that the model was not trained on
    if the dataset's splits mean nothing: it was just imported from an export without any, or `train` reassigned them.
    """
    labeled, exposure = np.flatnonzero(dataset.has_text), find_exposure(origin, dataset)
    validated = find_validation_indices(origin, dataset)
    if not len(labeled):
        raise UserError(
            f"{dataset.path}: has no transcribed line to score against; model-labelled lines are not references "
            "unless --checked names their pages"
        )
    if split is None and (len(validated) or (is_export and not dataset.has_given_splits)):
        indices = np.union1d(labeled[~exposure.pages[labeled]], validated)
        split = "val" if np.array_equal(indices, validated) else "unseen" if len(indices) < len(labeled) else "all"
        return split, _require_lines(dataset, indices, "", len(labeled))
    if split in ("all", "train"):
        indices = labeled if split == "all" else dataset.get_split_indices(split, labeled_only=True)
        if trained_count := int(exposure.lines[indices].sum()):
            log_message(f"The model was trained on {trained_count:,} of these lines, so the scores are optimistic")
        return split, _require_lines(dataset, indices, split, 0)
    if split is None:
        split, test = select_evaluation_indices(dataset, "test", labeled[:0])
        split = split if len(select_unseen_indices(dataset, test, exposure)) else "val"
    if split == "val" and len(validated):
        return split, validated
    candidates = select_validation_indices(dataset) if split == "val" else dataset.get_split_indices(split, True)
    indices = np.setdiff1d(select_unseen_indices(dataset, candidates, exposure), validated)
    if 0 < len(indices) < len(candidates):
        log_message(f"Excluded {format_count(len(candidates) - len(indices), f'{split} line')} used in training")
    return split, _require_lines(dataset, indices, split, len(candidates))


def _require_lines(dataset: Dataset, indices: Indices, split: str, candidate_count: int) -> Indices:
    if len(indices):
        return indices
    if candidate_count:
        raise UserError(
            f"{dataset.path}: the model was trained on the page of every transcribed {f'{split} line'.strip()}; "
            "omit --split to score its held-out lines, transcribe another page, or pass --split all"
        )
    raise UserError(f"{dataset.path}: has no transcribed line in the split {split}; specify another --split")

"""Select the lines for the PCA basis and for the probes, and load their pixels."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from htrkit.core.array_types import Indices
from htrkit.core.console import log_message
from htrkit.core.errors import UserError
from htrkit.data.batch import read_batch
from htrkit.data.dataset import Dataset, split_into_chunks
from htrkit.data.label_selection import select_evaluation_indices, select_labeled_indices, select_training_indices
from htrkit.data.line_transform import LineTransform
from htrkit.data.preprocessing import preprocess_batch
from htrkit.imaging.constants import STRIP_PIXELS
from htrkit.inference.feature_cache import FeatureCache
from htrkit.runtime.context import ExecutionContext

_MIN_LINE_COUNT = 3
_MAX_UNLABELED_VALIDATION_LINES = 2000  # without a sweep, they are used only for the images and the R²-gap


@dataclass(frozen=True)
class PcaSplits:
    """The dataset indices for each step of the analysis."""

    basis: Indices  # to fit the basis
    train: Indices  # to train the probes and the ridge regression
    validation: Indices
    evaluation: Indices
    evaluation_split: str  # empty if there are too few labels to train a probe


def select_pca_splits(dataset: Dataset, split: str, use_disjoint_halves: bool, max_lines: int, seed: int) -> PcaSplits:
    """With `use_disjoint_halves`, the probes' training lines are excluded from the basis, like the held-out lines."""
    indices = np.random.default_rng([seed, 1]).permutation(select_training_indices(dataset, labeled=False))
    if len(indices) < (min_line_count := _MIN_LINE_COUNT * (1 + use_disjoint_halves)):
        raise UserError(
            f"{dataset.path}: {len(indices)} training lines are too few for a PCA; import at least {min_line_count}"
        )
    if len(dataset.get_split_indices("train", labeled_only=True)) > 1:
        train_indices, validation_indices = select_labeled_indices(dataset, seed)
        split, evaluation_indices = select_evaluation_indices(dataset, split, validation_indices)
    else:
        train_indices, validation_indices = indices, dataset.get_split_indices("val")[:_MAX_UNLABELED_VALIDATION_LINES]
        split, evaluation_indices = "", indices[:0]
    train_indices = train_indices[: min(max_lines, len(indices) // 2 if use_disjoint_halves else len(indices))]
    basis_indices = indices[~np.isin(indices, train_indices)] if use_disjoint_halves else indices
    if len(basis_indices) > max_lines:
        log_message(
            f"{dataset.name}: the basis is fitted on a seeded sample, {max_lines:,} of {len(basis_indices):,} lines"
        )
    return PcaSplits(np.sort(basis_indices[:max_lines]), train_indices, validation_indices, evaluation_indices, split)


@dataclass(frozen=True)
class LineStrips:
    """The concatenated strips of several lines."""

    pixels: Tensor  # uint8 [strips, STRIP_PIXELS]
    starts: Indices  # offset of each line's first strip
    lengths: Indices  # number of strips of each line that a probe receives

    def select_lines(self, line_slice: slice) -> "LineStrips":
        return replace(self, starts=self.starts[line_slice], lengths=self.lengths[line_slice])

    def create_feature_cache(self, pixels: Tensor, context: ExecutionContext) -> FeatureCache:
        """Wrap `pixels`, which has the layout of `self.pixels`, as the input features of a probe."""
        return FeatureCache(pixels.view(-1, STRIP_PIXELS), self.starts, self.lengths, context)


def read_strips(
    dataset: Dataset, indices: Indices, transform: LineTransform, padding: bool, contrast: bool
) -> LineStrips:
    """With `transform.canvas`, all lines are padded to one length. With `padding`, `lengths` includes that padding."""
    unpadded_lengths = replace(transform, canvas=False).count_frames(dataset, indices)
    stored_lengths = transform.count_frames(dataset, indices) if transform.canvas else unpadded_lengths
    pixels, offset = torch.empty(int(stored_lengths.sum()), STRIP_PIXELS, dtype=torch.uint8), 0
    for chunk in split_into_chunks(indices, 32):
        strips = preprocess_batch(read_batch(dataset, chunk, transform), contrast).strips
        pixels[offset : offset + len(strips)] = strips
        offset += len(strips)
    lengths = stored_lengths if padding else np.minimum(stored_lengths, unpadded_lengths)
    return LineStrips(pixels, stored_lengths.cumsum() - stored_lengths, lengths)

"""The R²-gap: the R² of predicting an encoder's features from the top pixel components, minus that of the bottom."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from htrkit.analysis.pca import Basis
from htrkit.analysis.sweep import ProjectedLines
from htrkit.core.array_types import Indices
from htrkit.data.batch import read_batch
from htrkit.data.dataset import Dataset
from htrkit.data.line_transform import count_strips
from htrkit.imaging.constants import STRIP_PIXELS
from htrkit.inference.feature_cache import bucket_by_length, encode_batch
from htrkit.runtime.context import ExecutionContext
from htrkit.storage.results import Alignment
from htrkit.tasks.frozen_encoders import FrozenEncoder, FrozenModel, build_random_control

_VARIANCE_FRACTIONS = (0.10, 0.25, 0.50, 0.75, 0.90)
_MAX_LINE_COUNT = 2000  # separately for fitting and for evaluating the regression
_RIDGE_PENALTIES = torch.logspace(-4, 3, 15, dtype=torch.float64)  # relative to the kernel's mean eigenvalue


def measure_alignments(
    models: Sequence[FrozenModel], lines: ProjectedLines, context: ExecutionContext, seed: int
) -> list[Alignment]:
    """Measure the R²-gap of each model's encoder and of a randomly initialized encoder with the same settings.

    In the strip basis, each line contributes one random strip and the feature frame of that strip.
    """
    splits = lines.splits
    train_count, validation_count = (
        min(_MAX_LINE_COUNT, len(splits.train)),
        min(_MAX_LINE_COUNT, len(splits.validation)),
    )
    positions = np.concatenate([np.arange(train_count), len(splits.train) + np.arange(validation_count)])
    indices = np.concatenate([splits.train, splits.validation])[positions]
    sample_indices, relative_offsets = positions, None
    if len(lines.basis.mean) == STRIP_PIXELS:
        relative_offsets = np.random.default_rng(seed).random(len(positions))
        unpadded_lengths = np.minimum(
            lines.strips.lengths[positions], count_strips(lines.dataset.widths[indices].astype(np.int64))
        )
        sample_indices = lines.strips.starts[positions] + (relative_offsets * unpadded_lengths).astype(np.int64)
    architectures = {model.encoder.settings: model.encoder for model in models}
    control_settings = list(architectures)
    encoders = chain(
        (model.encoder for model in models), (build_random_control(encoder, seed) for encoder in architectures.values())
    )
    targets = [
        _compute_line_features(encoder.to(context.device), lines.dataset, indices, context, relative_offsets)
        for encoder in encoders
    ]
    r2 = _compute_subspace_r2(lines.basis, lines.projection[0][sample_indices], targets, train_count)
    gaps = (r2[:, 0] - r2[:, 1]).mean(1).tolist()
    return [
        Alignment(
            model.name,
            model.fingerprint,
            gaps[index],
            gaps[len(models) + control_settings.index(model.encoder.settings)],
            *r2[index].tolist(),
        )
        for index, model in enumerate(models)
    ]


def compute_held_out_r2(inputs: Tensor, targets: Sequence[Tensor], train_count: int) -> list[float]:
    """For each target, fit a ridge regression on the first `train_count` rows and return its R² on the other rows.

    The penalty minimizes the target's leave-one-out error. With more columns than rows, in-sample R² would be 1.
    """
    centered_inputs = inputs - inputs[:train_count].mean(0)
    kernel = (centered_inputs @ centered_inputs[:train_count].T).cpu().double()
    eigenvalues, eigenvectors = torch.linalg.eigh(kernel[:train_count])
    # [penalties, train_count]: the eigenvalues of the inverse of the regularized kernel.
    inverses = 1 / (eigenvalues.clamp(min=0) + _RIDGE_PENALTIES[:, None] * eigenvalues.mean().clamp(min=1e-12))
    # The intercept contributes 1 / train_count to the leverage of each row.
    one_minus_leverages = 1 - 1 / train_count - (eigenvalues * inverses) @ eigenvectors.square().T
    r2_scores = []
    for target in targets:
        centered_target = target.double() - target[:train_count].double().mean(0)
        train_target, test_target = centered_target.split([train_count, len(target) - train_count])
        rotated_target = eigenvectors.T @ train_target
        leave_one_out_errors = []
        for inverse, one_minus_leverage in zip(inverses, one_minus_leverages, strict=True):
            residuals = train_target - eigenvectors @ ((eigenvalues * inverse)[:, None] * rotated_target)
            leave_one_out_errors.append((residuals / one_minus_leverage[:, None]).square().sum())
        best_inverse = inverses[torch.stack(leave_one_out_errors).argmin(), :, None]
        prediction = kernel[train_count:] @ (eigenvectors @ (best_inverse * rotated_target))
        total_sum_of_squares = (test_target - test_target.mean(0)).square().sum().clamp(min=1e-12)
        r2_scores.append(float(1 - (test_target - prediction).square().sum() / total_sum_of_squares))
    return r2_scores


def _compute_line_features(
    encoder: FrozenEncoder,
    dataset: Dataset,
    indices: Indices,
    context: ExecutionContext,
    relative_offsets: np.ndarray | None,
) -> Tensor:
    """Return [lines, width]: each line's mean unpadded frame, or its frame at `relative_offsets`, in [0, 1)."""
    transform = encoder.settings.line_transform
    lengths = transform.count_frames(dataset, indices)
    unpadded_lengths = np.minimum(lengths, replace(transform, canvas=False).count_frames(dataset, indices))
    features = torch.empty(len(indices), encoder.settings.width)
    for positions in bucket_by_length(lengths, context):
        frames = encode_batch(encoder, read_batch(dataset, indices[positions], transform), context).float().cpu()
        for position, line_frames in zip(positions, frames.split(lengths[positions].tolist()), strict=True):
            if relative_offsets is None:
                features[position] = line_frames[: unpadded_lengths[position]].mean(0)
            else:
                features[position] = line_frames[int(relative_offsets[position] * unpadded_lengths[position])]
    return features


def _compute_subspace_r2(basis: Basis, coefficients: Tensor, targets: Sequence[Tensor], train_count: int) -> np.ndarray:
    """Return the held-out R², with shape [targets, 2 (top, bot), variance fractions]."""
    component_ranges = [
        basis.select_components(mode, fraction) for mode in ("top", "bot") for fraction in _VARIANCE_FRACTIONS
    ]
    r2_scores = [
        compute_held_out_r2(coefficients[:, components.start : components.stop], targets, train_count)
        for components in component_ranges
    ]
    return np.array(r2_scores).T.reshape(len(targets), 2, len(_VARIANCE_FRACTIONS))

"""Batch loaders for supervised training."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from htrkit.data.augment import augment
from htrkit.data.batch import Batch
from htrkit.data.preprocessing import preprocess_batch
from htrkit.data.sampling import Sampler
from htrkit.inference.feature_cache import FeatureCache

_MIN_UNREGULARIZED_STEPS = 300
_GPU_RAMP_INTERVALS = 2  # the scale is a constant of a CUDA graph, so each of its values needs its own graphs


@dataclass(frozen=True)
class TrainingBatch:
    batch: Batch
    regularization_scale: float = 1.0  # multiplies the augmentation strength and the dropout probability
    features: Tensor | None = None  # [rows, width], the cached output of a frozen encoder

    def preprocess_and_augment(self, contrast: bool, augmentation: float) -> Batch:
        return augment(preprocess_batch(self.batch, contrast), self.regularization_scale * augmentation)

    def get_rng_seed(self) -> int:
        """Return the seed of the step's dropout masks, so that a resumed run samples the same ones."""
        return int(self.batch.keys[0])


BatchLoader = Callable[[int], list[TrainingBatch]]  # step -> one batch per gradient accumulation step


def create_image_loader(sampler: Sampler, unregularized_epochs: float) -> BatchLoader:
    """Disable regularization for `unregularized_epochs`, then increase it linearly over the same number of steps.

    Augmentation prolongs the initial plateau of the CTC loss, and lines that were never sampled do not require it.
    """
    samples_per_epoch = min(len(subset.indices) for subset in sampler.sources) * len(sampler.sources)
    unregularized_steps = max(_MIN_UNREGULARIZED_STEPS, unregularized_epochs * (samples_per_epoch / sampler.batch_size))

    def load_batches(step: int) -> list[TrainingBatch]:
        scale = min(1, max(0, step / unregularized_steps - 1)) if unregularized_epochs else 1
        if sampler.device.type != "cpu":
            scale = round(scale * _GPU_RAMP_INTERVALS) / _GPU_RAMP_INTERVALS
        return [TrainingBatch(batch, scale) for batch in sampler(step)]

    return load_batches


def create_feature_loader(sampler: Sampler, cache: FeatureCache) -> BatchLoader:
    """Attach cached encoder features to each batch. `cache` holds the concatenated `sampler.sources`."""
    source_offsets = np.cumsum([0, *(len(subset.indices) for subset in sampler.sources)])

    def load_batches(step: int) -> list[TrainingBatch]:
        (batch,) = sampler(step)
        indices = sampler.map_lines(step, lambda source_index, positions: source_offsets[source_index] + positions)
        return [TrainingBatch(batch, features=cache.gather_rows(np.array(indices), batch.packing))]

    return load_batches

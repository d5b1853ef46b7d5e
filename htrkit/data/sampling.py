"""Batch sampling as a pure function of the step number, so that a resumed run needs no data loader state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
import torch

from htrkit.core.array_types import Indices, Pixels
from htrkit.core.errors import UserError
from htrkit.data.batch import Batch, TokenBatch, make_packing, pack_transformed_images
from htrkit.data.dataset import Dataset
from htrkit.data.device_rows import gather_lines
from htrkit.data.line_transform import IDENTITY_TRANSFORM, LineTransform
from htrkit.data.strip_table import StripTable, load_strip_table
from htrkit.runtime.context import ExecutionContext

CTC_LENGTH_MULTIPLE = 64  # frames; a smaller multiple pads less, and needs more CUDA graphs

Value = TypeVar("Value")


@dataclass(frozen=True)
class DatasetSubset:
    """The lines of `dataset` at `indices`."""

    dataset: Dataset
    indices: Indices
    pseudo_labels: Sequence[str] | None = None  # one model prediction per index, replacing the dataset's texts

    def read_texts(self, positions: Indices | None = None) -> list[str]:
        """Return the labels at `positions` in `indices`; by default, all."""
        positions = np.arange(len(self.indices)) if positions is None else positions
        if self.pseudo_labels is None:
            return self.dataset.read_strings("text", self.indices[positions])
        return [self.pseudo_labels[position] for position in positions]

    def select_evenly_spaced(self, count: int) -> Indices:
        """Return at most `count` evenly spaced elements of `indices`."""
        return self.indices[np.unique(np.linspace(0, len(self.indices) - 1, count).astype(int))]


def count_lines(sources: Sequence[DatasetSubset]) -> int:
    return sum(len(source.indices) for source in sources)


class EpochShuffler:
    """An infinite sequence of permutations of range(count), one per epoch, with random access."""

    def __init__(self, count: int, *seed: int) -> None:
        self.count = count
        self._get_permutation = lru_cache(2)(lambda epoch: np.random.default_rng([*seed, epoch]).permutation(count))

    def __getitem__(self, sample_indices: Indices) -> Indices:
        epochs, offsets = np.divmod(sample_indices, self.count)
        pairs = zip(epochs.tolist(), offsets.tolist(), strict=True)
        return np.array([self._get_permutation(epoch)[offset] for epoch, offset in pairs], np.int64)


@dataclass
class Sampler:
    """Samples `sources` round-robin, so that each contributes the same number of lines regardless of its size."""

    sources: Sequence[DatasetSubset]
    batch_size: int  # lines per step, over all ranks and accumulation steps
    seed: int
    line_transform: LineTransform = IDENTITY_TRANSFORM
    buckets_per_octave: int = 0
    tokenize: Callable[[list[str]], TokenBatch] | None = None
    rank: int = 0
    world_size: int = 1
    accumulation_steps: int = 1
    length_multiple: int = 0  # see `make_packing`
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable); a GPU stores the lines if they fit

    def __post_init__(self) -> None:
        self._shufflers = [
            EpochShuffler(len(source.indices), self.seed, index) for index, source in enumerate(self.sources)
        ]
        self._key_offset = int(np.random.default_rng(self.seed).integers(1 << 62))

    def __call__(self, step: int) -> list[Batch]:
        """Return this rank's micro-batch for each accumulation step of `step`."""
        batches = []
        for global_indices in np.array_split(self._get_sample_indices(step), self.accumulation_steps):
            local_indices = np.array_split(global_indices, self.world_size)[self.rank]
            lines_before = int(local_indices[0] - global_indices[0])
            lines_after = int(global_indices[-1] - local_indices[-1])
            batches.append(replace(self._read_batch(local_indices), lines_before=lines_before, lines_after=lines_after))
        return batches

    def map_lines(self, step: int, function: Callable[[int, Indices], Sequence[Value]]) -> list[Value]:
        """Call `function(source_index, positions)` for this rank's lines of `step`; return values in batch order."""
        return self._map_samples(np.array_split(self._get_sample_indices(step), self.world_size)[self.rank], function)

    @cached_property
    def _strip_table(self) -> StripTable | None:
        selections = [(source.dataset, source.indices) for source in self.sources]
        return load_strip_table(selections, self.line_transform, self.device)

    def _get_sample_indices(self, step: int) -> Indices:
        """Return the indices of the samples of `step`, counted from the start of the run."""
        return np.arange(self.batch_size) + step * self.batch_size

    def _map_samples(self, sample_indices: Indices, function: Callable[[int, Indices], Sequence[Value]]) -> list[Value]:
        rounds, source_indices = np.divmod(sample_indices, len(self.sources))
        values: dict[int, Value] = {}
        for source_index in np.unique(source_indices).tolist():
            batch_indices = np.flatnonzero(source_indices == source_index)
            positions = self._shufflers[source_index][rounds[batch_indices]]
            values.update(zip(batch_indices.tolist(), function(source_index, positions), strict=True))
        return [values[index] for index in range(len(values))]

    def _read_batch(self, sample_indices: Indices) -> Batch:
        is_synthetic = [source.dataset.synthetic for source in self.sources]
        synthetic = [is_synthetic[index % len(is_synthetic)] for index in sample_indices] if any(is_synthetic) else None
        keys, rounding = self._key_offset + sample_indices, (self.buckets_per_octave, self.length_multiple)
        if table := self._strip_table:
            lines = self._map_samples(sample_indices, lambda index, positions: table.line_indices[index][positions])
            packing = make_packing(table.lengths[lines].tolist(), *rounding)
            strips = gather_lines(table.strips, table.starts[lines], packing, len(table.strips) - 1)
            synthetic_mask = None if synthetic is None else torch.tensor(synthetic)
            batch = Batch(strips, packing, torch.from_numpy(table.widths[lines]), torch.tensor(keys), synthetic_mask)
        else:
            images = self._map_samples(sample_indices, self._read_images)
            batch = pack_transformed_images(images, keys, synthetic, self.line_transform.canvas, *rounding)
        if not self.tokenize:
            return batch
        texts = self._map_samples(sample_indices, lambda index, positions: self.sources[index].read_texts(positions))
        return replace(batch, texts=self.tokenize(texts))

    def _read_images(self, source_index: int, positions: Indices) -> list[Pixels]:
        source = self.sources[source_index]
        return self.line_transform.read_images(source.dataset, source.indices[positions], retain=True)


def create_sampler(
    sources: Sequence[DatasetSubset],
    batch_size: int,
    seed: int,
    line_transform: LineTransform,
    context: ExecutionContext,
    tokenize: Callable[[list[str]], TokenBatch] | None = None,
    *,
    accumulation_steps: int = 1,
    length_multiple: int = 0,
) -> Sampler:
    """Create a sampler for the device and the rank of `context`."""
    rank, world_size = context.distributed.rank, context.distributed.world_size
    if batch_size < world_size:
        raise UserError(f"a batch of {batch_size} lines cannot be split among {world_size} ranks; use --set batch=N")
    return Sampler(
        sources,
        batch_size,
        seed,
        line_transform,
        context.buckets_per_octave,
        tokenize,
        rank,
        world_size,
        accumulation_steps,
        length_multiple,
        context.device,
    )

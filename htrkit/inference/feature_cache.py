"""Compute the features of a frozen encoder once, and cache them on the GPU, in memory or on disk."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from htrkit.core.array_types import Indices
from htrkit.core.console import log_message, track_progress
from htrkit.core.formatting import format_count
from htrkit.data.batch import Batch, make_packing, read_batch, to_device
from htrkit.data.dataset import Dataset
from htrkit.data.device_rows import gather_lines, has_capacity
from htrkit.data.sampling import DatasetSubset
from htrkit.models.encoder import AnyEncoder
from htrkit.models.external_encoder import ExternalEncoder
from htrkit.models.serialization import ImageEncoder
from htrkit.runtime.context import ExecutionContext
from htrkit_kernels import Packing

MAX_MEMORY_BYTES = 2 << 30  # per cache
MAX_DISK_BYTES = 64 << 30

_STRIPS_PER_BATCH = {"cpu": 4096, "cuda": 32_768}


def bucket_by_length(lengths: Indices, context: ExecutionContext) -> Iterator[Indices]:
    """Yield batches of indices into `lengths`, longest first, each with a bounded number of padded strips."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        batch_size = max(1, _STRIPS_PER_BATCH[context.device.type] // int(lengths[order[0]]))
        yield order[:batch_size]
        order = order[batch_size:]


@torch.no_grad()
def encode_batch(encoder: ImageEncoder | ExternalEncoder, batch: Batch, context: ExecutionContext) -> Tensor:
    with context.autocast():
        return encoder.preprocess_and_encode(to_device(batch, context.device))


@dataclass(frozen=True)
class FeatureCache:
    """The frame features of a list of lines. Every `indices` argument indexes that list."""

    cached: Tensor | None  # [total_frames, width]; uint8 values are pixels; None if the cache does not fit
    starts: Indices  # the first row of each line in `cached`
    lengths: Indices
    context: ExecutionContext
    compute: Callable[[Indices], Tensor] | None = None  # returns the concatenated frames of the given lines
    missing: NDArray[np.bool_] | None = None  # True for lines that are not cached yet

    def compute_missing(self, indices: Indices) -> None:
        if self.missing is not None and len(indices := np.unique(indices[self.missing[indices]])):
            assert self.compute and self.cached is not None
            lines = self.compute(indices).to(self.cached).split(self.lengths[indices].tolist())
            for start, line in zip(self.starts[indices].tolist(), lines, strict=True):
                self.cached[start : start + len(line)] = line
            self.missing[indices] = False

    def compute_all(self) -> None:
        with track_progress("features") as update_progress:
            completed_count = 0
            for indices in bucket_by_length(self.lengths, self.context):
                self.compute_missing(indices)
                completed_count += len(indices)
                update_progress(completed_count / len(self.lengths), format_count(completed_count, "line"))

    def gather_rows(self, indices: Indices, packing: Packing) -> Tensor:
        """Return the lines' frames in `packing`, in the stored dtype. Pass the result through `to_device`."""
        if self.cached is None:
            assert self.compute
            rows = self.compute(indices)
            return F.pad(rows, (0, 0, 0, packing.rows - len(rows)))
        self.compute_missing(indices)
        return gather_lines(self.cached, self.starts[indices], packing, int(self.starts[indices[0]]))

    def load_lines(self, indices: Indices) -> tuple[Tensor, Packing]:
        """Return fp32 features [rows, width] and their packing, on the device."""
        packing = make_packing(self.lengths[indices].tolist())
        rows = to_device(self.gather_rows(indices, packing), self.context.device)
        return convert_features(rows), to_device(packing, self.context.device)

    def sample_frames(self, line_count: int = 64) -> Tensor:
        """Return the frames [frames, width] of the first `line_count` lines."""
        return self.load_lines(np.arange(min(line_count, len(self.lengths))))[0]


def convert_features(rows: Tensor) -> Tensor:
    """Convert stored features to fp32, and pixels to the range 0 to 1."""
    return rows / 255 if rows.dtype == torch.uint8 else rows.float()


def precompute_features(
    encoder: AnyEncoder | ExternalEncoder,
    dataset: Dataset,
    indices: Indices,
    context: ExecutionContext,
    temporary_directory: Path,
    use_fp32: bool = False,
) -> FeatureCache:
    """Create a cache as `create_lazy_features` does, and compute all of its lines."""
    cache = create_lazy_features(encoder, [DatasetSubset(dataset, indices)], context, temporary_directory, use_fp32)
    cache.compute_all()
    return cache


def create_lazy_features(
    encoder: AnyEncoder | ExternalEncoder,
    subsets: Sequence[DatasetSubset],
    context: ExecutionContext,
    temporary_directory: Path,
    use_fp32: bool = False,
) -> FeatureCache:
    """Create an empty fp16 cache of the concatenated `subsets`. With `use_fp32`, it computes and stores fp32."""
    context = context.with_fp32() if use_fp32 else context
    line_transform = encoder.settings.line_transform
    indices = np.concatenate([subset.indices for subset in subsets])
    subset_indices = np.repeat(np.arange(len(subsets)), [len(subset.indices) for subset in subsets])
    lengths = np.concatenate([line_transform.count_frames(subset.dataset, subset.indices) for subset in subsets])
    starts = lengths.cumsum() - lengths

    def compute_features(batch_indices: Indices) -> Tensor:
        groups = groupby(batch_indices.tolist(), lambda index: int(subset_indices[index]))
        batches = (read_batch(subsets[key].dataset, indices[list(group)], line_transform) for key, group in groups)
        return torch.cat([encode_batch(encoder, batch, context) for batch in batches])

    shape = int(lengths.sum()), encoder.settings.width
    cached = allocate_cache(shape, torch.float32 if use_fp32 else torch.float16, context.device, temporary_directory)
    if cached is None:
        log_message(f"The features of {len(indices):,} lines exceed the cache limit; the encoder runs in every epoch")
        return FeatureCache(None, starts, lengths, context, compute_features)
    return FeatureCache(cached, starts, lengths, context, compute_features, np.ones(len(indices), bool))


def get_cache_capacity(temporary_directory: Path) -> int:
    """Return the largest size in bytes that `allocate_cache` can provide in memory or on disk."""
    return max(MAX_MEMORY_BYTES, min(MAX_DISK_BYTES, shutil.disk_usage(temporary_directory).free // 2))


def allocate_cache(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, temporary_directory: Path
) -> Tensor | None:
    """Allocate on the GPU, in memory or in a memory-mapped file, whichever fits first. Return None if none does."""
    byte_count = math.prod(shape) * dtype.itemsize
    if has_capacity(device, byte_count):
        return torch.empty(shape, dtype=dtype, device=device)
    if byte_count <= MAX_MEMORY_BYTES:
        return torch.empty(shape, dtype=dtype)
    if byte_count > get_cache_capacity(temporary_directory):
        return None
    with tempfile.TemporaryFile(dir=temporary_directory) as file:  # already unlinked, so SIGKILL cannot leak it
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=byte_count)).view(dtype).view(shape)

"""A step's batches in one byte buffer, so that sending them to a graph costs one copy, whatever their structure."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from htrkit.data.batch import map_leaves, map_tensors, round_up

_ALIGNMENT = 128  # bytes; kernels are specialized for aligned pointers


@dataclass(frozen=True)
class _TensorSpan:
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def create_view(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.stop].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class FlatBatches:
    shape_key: str  # everything that a CUDA graph holds constant: tensor shapes, dtypes and non-tensor fields
    layout: bytes  # the pickled batches, with a span in place of each tensor; only exchanged between our own processes
    buffer: Tensor  # uint8

    def unflatten(self) -> list[Any]:
        """Return the batches, whose tensors are views of `buffer`."""
        return map_leaves(pickle.loads(self.layout), _TensorSpan, lambda span: span.create_view(self.buffer))

    def pin_memory(self) -> "FlatBatches":
        """Called by the DataLoader's pinning thread."""
        return replace(self, buffer=self.buffer.pin_memory())

    def __reduce__(self) -> tuple[Any, ...]:
        """Send the buffer through the loader's pipe. As a tensor it would need a shared memory file."""
        return _restore_flat_batches, (self.shape_key, self.layout, self.buffer.numpy())


def flatten_batches(batches: Sequence[Any]) -> FlatBatches:
    """`batches` must hold host tensors."""
    chunks: list[tuple[_TensorSpan, Tensor]] = []

    def allocate_span(tensor: Tensor) -> _TensorSpan:
        start = round_up(chunks[-1][0].stop, _ALIGNMENT) if chunks else 0
        chunks.append((_TensorSpan(start, start + tensor.nbytes, tensor.dtype, tuple(tensor.shape)), tensor))
        return chunks[-1][0]

    layout = map_tensors(list(batches), allocate_span)
    buffer = torch.empty(chunks[-1][0].stop, dtype=torch.uint8)
    for span, tensor in chunks:
        span.create_view(buffer).copy_(tensor)
    return FlatBatches(repr(layout), pickle.dumps(layout), buffer)


def _restore_flat_batches(shape_key: str, layout: bytes, array: np.ndarray) -> FlatBatches:
    return FlatBatches(shape_key, layout, torch.from_numpy(array))

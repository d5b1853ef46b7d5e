"""Batches that refer to rows of a table on the GPU, so that only row indices travel from the host."""

from dataclasses import dataclass
from typing import cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from htrkit.core.array_types import Indices
from htrkit_kernels import Packing

_TABLES: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


@dataclass(frozen=True)
class DeviceRows:
    """A placeholder for `table[indices]`, which `to_device` resolves.

    It holds the table's id rather than the table, so that a forked loader process can create and pickle it without
    using CUDA.
    """

    table_id: int
    indices: Tensor  # int64 [rows]

    def gather(self) -> Tensor:
        table = _TABLES[self.table_id]
        return table.index_select(0, self.indices.to(table.device, non_blocking=True))


def gather_lines(table: Tensor, starts: Indices, packing: Packing, padding_index: int) -> Tensor:
    """Pack the lines that begin at rows `starts` of `table`. Padding rows are copies of row `padding_index`.

    If `table` is not on the host, the result is a `DeviceRows` until `to_device` is applied to it.
    """
    offsets = packing.offsets.numpy()
    indices = np.full(packing.rows, padding_index, np.int64)
    indices[: offsets[-1]] = np.repeat(starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1])
    if table.is_cpu:
        return table.index_select(0, torch.from_numpy(indices))
    _TABLES[id(table)] = table
    return cast(Tensor, DeviceRows(id(table), torch.from_numpy(indices)))


def has_capacity(device: torch.device, byte_count: int) -> bool:
    """Whether a table of `byte_count` bytes on `device` leaves two thirds of its free memory for training."""
    if device.type == "cuda":
        return byte_count <= torch.cuda.mem_get_info(device)[0] // 3
    return device.type == "meta"

"""The row layout of a packed batch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """Line b occupies rows `offsets[b]:offsets[b + 1]`. Rows from `offsets[-1]` on are padding."""

    offsets: Tensor  # int32 [lines + 1]
    positions: Tensor  # int32 [rows], the strip position of each row, strictly increasing within a line
    longest: int  # upper bound on the row count of a line
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # tables shared between layers

    @property
    def lines(self) -> int:
        """The line count."""
        return len(self.offsets) - 1

    @property
    def rows(self) -> int:
        """The row count, including padding rows."""
        return len(self.positions)

    @cached_property
    def lengths(self) -> Tensor:
        """int64 [lines]: the row count of each line."""
        return self.offsets.diff().long()

    @cached_property
    def valid(self) -> Tensor:
        """bool [rows]: false for padding rows."""
        return torch.arange(self.rows, device=self.offsets.device) < self.offsets[-1]

    @cached_property
    def line(self) -> Tensor:
        """int64 [rows]: the line index of each row. Padding rows get the last index, so that it stays in bounds."""
        row_indices = torch.arange(self.rows, device=self.offsets.device, dtype=torch.int32)
        return torch.searchsorted(self.offsets[1:], row_indices, right=True).clamp_(max=self.lines - 1)

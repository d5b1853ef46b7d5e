"""The dataclasses that define an op's benchmark."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from htrkit_kernels.sample_inputs import OpInputs


@dataclass(frozen=True)
class ProblemSize:
    dtype: torch.dtype
    line_count: int  # each line has 256 strips
    width: int

    @property
    def row_count(self) -> int:
        return self.line_count * 256


@dataclass(frozen=True)
class MinimumCost:
    """A lower bound on the cost of one pass, for any implementation."""

    bytes_moved: float  # each input is read once and each output is written once
    flops: float = 0  # matmuls only


@dataclass(frozen=True)
class Implementation:
    name: str
    function: Callable[..., object]
    is_compiled: bool = False
    convert_inputs: Callable[..., OpInputs] = lambda *inputs: inputs  # to the layout that `function` takes; not timed


@dataclass(frozen=True)
class BenchmarkCase:
    name: str
    inputs: OpInputs  # the op's arguments, on the CPU
    baselines: tuple[Implementation, ...]
    forward_cost: MinimumCost
    backward_cost: MinimumCost | None


def make_baselines(function: Callable[..., object]) -> tuple[Implementation, ...]:
    """Return `function` in eager mode and under `torch.compile`."""
    return Implementation("eager", function), Implementation("compile", function, is_compiled=True)

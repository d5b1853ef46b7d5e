"""Register custom ops and launch their Triton kernels: compiled for CUDA tensors, interpreted for CPU tensors.

A kernel is identified by name and its module is imported at the first launch, so the reference implementations
never import Triton. One process can use both the compiler and the interpreter, without `TRITON_INTERPRET`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_is_inferring_shapes = ContextVar("is_inferring_shapes", default=False)


@dataclass(frozen=True)
class TileConfig:
    """The block sizes of one program, and the compiler options for them."""

    block_m: int  # rows, or elements in an elementwise kernel
    block_n: int = 1  # columns
    block_k: int = 1  # step of the reduction loop
    num_warps: int = 4
    num_stages: int = 1
    max_registers: int | None = None  # per thread; if None, ptxas may spill registers to increase occupancy
    enable_fp_fusion: bool = True

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "maxnreg": self.max_registers,
            "enable_fp_fusion": self.enable_fp_fusion,
        }


def register_op(name: str, mutates_args: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Register the decorated function as `torch.ops.htrkit.<name>`. Its parameter names become the op's schema.

    For fake and meta tensors the same function runs with `launch_kernel` disabled, so it only allocates outputs.
    """

    def register_function(function: Callable[..., Any]) -> Any:
        def infer_output_shapes(*arguments: Any, **keyword_arguments: Any) -> Any:
            token = _is_inferring_shapes.set(True)
            try:
                return function(*arguments, **keyword_arguments)
            finally:
                _is_inferring_shapes.reset(token)

        op = torch.library.custom_op(f"htrkit::{name}", function, mutates_args=mutates_args)
        op.register_fake(infer_output_shapes)
        return op

    return register_function


def is_interpreted(tensor: Tensor) -> bool:
    return tensor.is_cpu


def select_tile(tensor: Tensor, gpu_tile: TileConfig, interpreter_tile: TileConfig) -> TileConfig:
    """Select by the device of `tensor`. Interpreter time grows with the program count, so it uses larger tiles."""
    return interpreter_tile if is_interpreted(tensor) else gpu_tile


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def next_power_of_2(value: int) -> int:
    return 1 << (int(value) - 1).bit_length()


def launch_kernel(kernel_name: str, grid: tuple[int, ...], tile: TileConfig, *arguments: Any) -> None:
    """Launch `kernel_name` ("<module>.<function>" in this package) on the device of `arguments[0]`."""
    if not _is_inferring_shapes.get() and all(grid):
        run_kernel(_import_kernel(kernel_name), grid, tile, arguments)


def run_kernel(kernel: Any, grid: tuple[int, ...], tile: TileConfig, arguments: tuple[Any, ...]) -> None:
    import triton

    device = arguments[0].device
    # Under TRITON_INTERPRET=1, `triton.jit` returns an InterpretedFunction, which cannot be compiled.
    if device.type == "cuda" and isinstance(kernel, triton.JITFunction):
        with torch.cuda.device(device):
            kernel[grid](*arguments, **tile.compiler_options)
    else:
        _interpret_kernel(kernel, grid, arguments)


@cache
def _import_kernel(kernel_name: str) -> Any:
    module_name, function_name = kernel_name.split(".")
    return getattr(import_module(f"htrkit_kernels.{module_name}"), function_name)


def _interpret_kernel(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    """Run `kernel` in Triton's interpreter. Every override is reverted on return, so compilation still works."""
    import numpy as np
    import triton
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    from htrkit_kernels import tile_ops

    kernel_module = sys.modules[kernel.fn.__module__]
    # Integer overflow checks would triple the cost of index arithmetic, and the interpreter does not report them.
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    with (
        _override_attribute(interpreter_builder, "options", options),
        _override_attribute(triton.JITFunction, "__call__", _interpret_device_function),
        _override_attribute(InterpretedFunction, "__call__", _interpret_device_function),  # under TRITON_INTERPRET=1
        _override_attribute(tile_ops, "IS_INTERPRETED", True),
        # The interpreter patches only the language modules in the kernel's globals; `tl.sum` and others use `core`.
        _override_attribute(kernel_module, "core", triton.language.core),
        _override_attribute(kernel_module, "range", _make_range),
        np.errstate(all="ignore"),  # masked lanes may overflow
    ):
        _get_interpreted_function(kernel.fn)[grid](*arguments)


@cache
def _get_interpreted_function(python_function: Callable[..., Any]) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(python_function)


def _interpret_device_function(jit_function: Any, *arguments: Any, **keyword_arguments: Any) -> Any:
    """Replacement for `JITFunction.__call__`, which raises when a `@triton.jit` function is called from Python."""
    return _get_interpreted_function(jit_function.fn).rewrite()(*arguments, **keyword_arguments)


def _make_range(*bounds: Any) -> range:
    """Replacement for `range`: with NumPy 2.4, the Triton 3.6 interpreter cannot convert scalar tensors to int."""
    return range(*(bound.handle.data.item() if hasattr(bound, "handle") else bound for bound in bounds))


@contextmanager
def _override_attribute(target: Any, name: str, value: Any) -> Iterator[None]:
    original_attributes = dict(vars(target))
    setattr(target, name, value)
    try:
        yield
    finally:
        if name in original_attributes:
            setattr(target, name, original_attributes[name])
        else:
            delattr(target, name)

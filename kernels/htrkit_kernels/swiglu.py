"""SwiGLU in one pass."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, register_op, select_tile
from htrkit_kernels.tiles import get_tile


def swiglu(hidden: Tensor) -> Tensor:
    """Split `hidden` [T, 2 * width] into gate and value, and return silu(gate) * value [T, width]."""
    return (compute_fused if should_use_kernel("swiglu", hidden) else compute_reference)(hidden)


def compute_reference(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, dim=-1)
    return F.silu(gate) * value


def _launch_swiglu(hidden: Tensor, activation_grad: Tensor | None, output: Tensor) -> Tensor:
    width, element_count = hidden.shape[-1] // 2, hidden.numel() // 2
    tile = select_tile(hidden, get_tile("swiglu", "elementwise"), TileConfig(1 << 16))
    arguments = (hidden.contiguous(), activation_grad, output, element_count // width, width, tile.block_m)
    launch_kernel("swiglu_kernels.swiglu_kernel", (ceil_div(element_count, tile.block_m),), tile, *arguments)
    return output


@register_op("swiglu")
def compute_fused(hidden: Tensor) -> Tensor:
    return _launch_swiglu(hidden, None, hidden.new_empty(*hidden.shape[:-1], hidden.shape[-1] // 2))


@register_op("swiglu_backward")
def _launch_backward(hidden: Tensor, grad: Tensor) -> Tensor:
    return _launch_swiglu(hidden, grad.contiguous(), hidden.new_empty(hidden.shape))


def _setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, activation_grad: Tensor) -> Tensor:
    return _launch_backward(*ctx.saved_tensors, activation_grad)


compute_fused.register_autograd(_backward, setup_context=_setup_context)

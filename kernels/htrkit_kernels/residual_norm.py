"""Residual addition, LayerScale and LayerNorm in one pass."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from htrkit_kernels.constants import NORM_EPSILON
from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, next_power_of_2, register_op, select_tile
from htrkit_kernels.tiles import get_tile

_MAX_BACKWARD_PROGRAMS = 256  # enough to saturate a GPU; each program writes three rows of partial sums


def residual_norm(stream: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return `stream + scale * branch` [T, width] in fp32, and its LayerNorm in the dtype of `branch`."""
    unsupported_reason = None
    if stream.shape != branch.shape:
        unsupported_reason = f"branch shape {tuple(branch.shape)} with stream shape {tuple(stream.shape)}"
    use_kernel = should_use_kernel("residual_norm", branch, unsupported_reason)
    return (compute_fused if use_kernel else compute_reference)(stream, branch, scale, weight, bias)


def compute_reference(
    stream: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    summed = torch.addcmul(stream, branch.to(stream.dtype), scale)
    return summed, F.layer_norm(summed, weight.shape, weight, bias, NORM_EPSILON).to(branch.dtype)


def _get_launch_config(stream: Tensor, tile_name: str) -> tuple[TileConfig, int, tuple[int, ...]]:
    """Return the tile, the tile count, and the trailing scalar arguments of both kernels."""
    width = stream.shape[-1]
    row_count, block_n = stream.numel() // width, next_power_of_2(width)
    tile = select_tile(stream, get_tile("residual_norm", tile_name), TileConfig(1 << 16))
    tile = replace(tile, block_m=ceil_div(tile.block_m, block_n))
    return tile, ceil_div(row_count, tile.block_m), (row_count, width, tile.block_m, block_n)


@register_op("residual_norm")
def compute_fused(stream: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    tile, tile_count, scalars = _get_launch_config(stream, "forward")
    summed, normed = stream.new_empty(stream.shape), branch.new_empty(stream.shape)
    inputs = [tensor.contiguous() for tensor in (stream, branch, scale, weight, bias)]
    arguments = (*inputs, summed, normed, *scalars)
    launch_kernel("residual_norm_kernels.residual_norm_forward_kernel", (tile_count,), tile, *arguments)
    return summed, normed


@register_op("residual_norm_backward")
def _launch_backward(
    summed: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, summed_grad: Tensor, normed_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `stream` and `branch`, and those of `scale`, `weight` and `bias` as [3, width]."""
    tile, tile_count, scalars = _get_launch_config(summed, "backward")
    program_count = torch.sym_min(tile_count, _MAX_BACKWARD_PROGRAMS)
    stream_grad, branch_grad = summed.new_empty(summed.shape), branch.new_empty(summed.shape)
    partial_sums = summed.new_empty(program_count, 3, summed.shape[-1], dtype=torch.float32)
    inputs = [tensor.contiguous() for tensor in (summed, branch, scale, weight, summed_grad, normed_grad)]
    arguments = (*inputs, stream_grad, branch_grad, partial_sums, *scalars)
    launch_kernel("residual_norm_kernels.residual_norm_backward_kernel", (program_count,), tile, *arguments)
    return stream_grad, branch_grad, partial_sums.sum(0)


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    _, branch, scale, weight, _ = inputs
    ctx.save_for_backward(output[0], branch, scale, weight)


def _backward(ctx: Any, summed_grad: Tensor, normed_grad: Tensor) -> tuple[Tensor, ...]:
    stream_grad, branch_grad, parameter_grads = _launch_backward(*ctx.saved_tensors, summed_grad, normed_grad)
    return stream_grad, branch_grad, *parameter_grads.unbind()


compute_fused.register_autograd(_backward, setup_context=_setup_context)

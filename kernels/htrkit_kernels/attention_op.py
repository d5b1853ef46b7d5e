"""The attention custom ops: tile selection, kernel launches and autograd registration.

The op schemas are public and fix three parameter names: `turns` is the RoPE table, `log_sums` is the base-2
logsumexp of each query's scores, and `longest` is the maximum line length.
"""

from typing import Any

import torch
from torch import Tensor

from htrkit_kernels.constants import UNBOUNDED_WINDOW
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, next_power_of_2, register_op, select_tile
from htrkit_kernels.tiles import get_tile

SUPPORTED_HEAD_DIMS = (16, 32, 64)
MAX_LINE_COUNT = 65_535  # CUDA's limit on the last grid dimension

# fp32 matmuls do not use tensor cores and need far more registers.
_FP32_FORWARD_TILE = TileConfig(64, 32, num_warps=8, max_registers=168)
_FP32_BACKWARD_TILE = TileConfig(32, 32, num_warps=8, num_stages=2, max_registers=128)


def _select_attention_tile(qkv: Tensor, max_length: int, is_backward: bool) -> TileConfig:
    if qkv.dtype == torch.float32:
        gpu_tile = _FP32_BACKWARD_TILE if is_backward else _FP32_FORWARD_TILE
    else:
        gpu_tile = get_tile("attention", "backward" if is_backward else "forward")
    interpreter_block_size = min(256, next_power_of_2(max_length))
    return select_tile(qkv, gpu_tile, TileConfig(interpreter_block_size, interpreter_block_size))


def _get_window_bounds(window: int, causal: bool) -> tuple[int, int]:
    """Return the number of positions that a query attends to on its left and on its right."""
    window_left = min(window, UNBOUNDED_WINDOW) or UNBOUNDED_WINDOW
    return window_left, 0 if causal else window_left


def _get_launch_config(
    qkv: Tensor, offsets: Tensor, max_length: int, is_banded: bool, is_backward: bool
) -> tuple[tuple[int, int, int], TileConfig, tuple[int, ...]]:
    """Return the grid, the tile, and the trailing scalar arguments of the three attention kernels."""
    row_count, _, head_count, head_dim = qkv.shape
    tile = _select_attention_tile(qkv, max_length, is_backward)
    grid = ceil_div(max_length, tile.block_m), head_count, offsets.shape[0] - 1
    return grid, tile, (row_count, head_count, is_banded, head_dim, tile.block_m, tile.block_n)


def _encode_keys(
    qkv: Tensor, gains: Tensor, rope_table: Tensor, offsets: Tensor, output: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the encoded keys and an fp32 buffer [heads, rows]. Zero the padding rows of the buffer and of `output`."""
    row_count, _, head_count, head_dim = qkv.shape
    keys = qkv.new_empty(row_count, head_count, head_dim)
    row_statistics = qkv.new_empty(head_count, row_count, dtype=torch.float32)
    tile = select_tile(qkv, TileConfig(2048 // head_dim), TileConfig(2048))
    component_count = output.shape[1] if output.dim() == 4 else 1
    tensors = (qkv, gains, rope_table, offsets, keys, output, row_statistics)
    scalars = (offsets.shape[0] - 1, row_count, head_count, component_count, head_dim, tile.block_m)
    grid = (ceil_div(row_count * head_count, tile.block_m),)
    launch_kernel("attention_rope_kernels.encode_keys_kernel", grid, tile, *tensors, *scalars)
    return keys, row_statistics


@register_op("attention")
def launch_forward(
    qkv: Tensor,
    gains: Tensor,
    turns: Tensor,
    offsets: Tensor,
    positions: Tensor,
    longest: int,
    window: int,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output [rows, heads * head_dim] and the logsumexp [heads, rows]."""
    row_count, _, head_count, head_dim = qkv.shape
    output = qkv.new_empty(row_count, head_count * head_dim)
    keys, logsumexp = _encode_keys(qkv, gains, turns, offsets, output)
    grid, tile, scalars = _get_launch_config(qkv, offsets, longest, bool(window or causal), is_backward=False)
    tensors = (qkv, gains, turns, offsets, positions, keys, output, logsumexp)
    window_bounds = _get_window_bounds(window, causal)
    launch_kernel("attention_kernels.attention_forward_kernel", grid, tile, *tensors, *window_bounds, *scalars)
    return output, logsumexp


@register_op("attention_backward")
def _launch_backward(
    grad: Tensor,
    out: Tensor,
    log_sums: Tensor,
    qkv: Tensor,
    gains: Tensor,
    turns: Tensor,
    offsets: Tensor,
    positions: Tensor,
    longest: int,
    window: int,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `qkv` and `gains`."""
    qkv_grad = torch.empty_like(qkv)
    # Recomputing the encoded keys is cheap; saving them would use memory in every layer.
    keys, delta = _encode_keys(qkv, gains, turns, offsets, qkv_grad)
    grid, tile, scalars = _get_launch_config(qkv, offsets, longest, bool(window or causal), is_backward=True)
    partial_sums = qkv.new_empty(grid[0] * grid[1] * grid[2], *gains.shape, dtype=torch.float32)
    inputs = (qkv, gains, turns, offsets, positions)
    buffers = (keys, torch.empty_like(keys), log_sums, delta, grad.contiguous(), qkv_grad, partial_sums)
    window_left, window_right = _get_window_bounds(window, causal)
    query_arguments = (*inputs, out, *buffers, window_left, window_right, *scalars)
    launch_kernel("attention_kernels.attention_query_grad_kernel", grid, tile, *query_arguments)
    key_arguments = (
        *inputs,
        *buffers,
        window_right,
        window_left,
        *scalars,
    )  # relative to a key, the window is mirrored
    launch_kernel("attention_kernels.attention_key_value_grad_kernel", grid, tile, *key_arguments)
    return qkv_grad, partial_sums.sum(0)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.scalar_inputs = inputs[5:]


def _backward(ctx: Any, output_grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *_launch_backward(output_grad, *ctx.saved_tensors, *ctx.scalar_inputs), *[None] * 6


launch_forward.register_autograd(_backward, setup_context=_setup_context)

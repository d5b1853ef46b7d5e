"""Strip embedding: gather uint8 strips, convert them to ink values, project them, and substitute the mask token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from htrkit_kernels.constants import INK_SCALE, PIXELS_PER_STRIP
from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, register_op, select_tile
from htrkit_kernels.tiles import get_tile

_MAX_SPLIT_K = 16  # the weight gradient's reduction over rows is split this many ways, to saturate a GPU
_FP32_TILE = TileConfig(64, 64, 16, num_warps=8, num_stages=2, max_registers=128)


def strip_embed(
    strips: Tensor,
    weight: Tensor,
    bias: Tensor,
    index: Tensor | None = None,
    masked: Tensor | None = None,
    mask_token: Tensor | None = None,
) -> Tensor:
    """Embed uint8 `strips` [T, 256] as tokens [N, width] in the dtype of `bias`. The matmul uses that of `weight`.

    `index` (int64 [N]) selects the strips to embed; the default is all. Where `masked` (bool [N]) is true, the
    token is `mask_token` [width] and the pixels are ignored.
    """
    unsupported_reason = None if strips.shape[1] == PIXELS_PER_STRIP else f"strips of {strips.shape[1]} pixels"
    use_kernel = should_use_kernel("strip_embed", weight, unsupported_reason)
    return (compute_fused if use_kernel else compute_reference)(strips, weight, bias, index, masked, mask_token)


def compute_reference(
    strips: Tensor, weight: Tensor, bias: Tensor, index: Tensor | None, masked: Tensor | None, mask_token: Tensor | None
) -> Tensor:
    selected_strips = strips if index is None else strips.index_select(0, index)
    tokens = F.linear((~selected_strips).to(weight.dtype).mul_(INK_SCALE), weight) + bias
    return tokens if masked is None or mask_token is None else torch.where(masked[:, None], mask_token, tokens)


def compute_fused(
    strips: Tensor, weight: Tensor, bias: Tensor, index: Tensor | None, masked: Tensor | None, mask_token: Tensor | None
) -> Tensor:
    if masked is None or mask_token is None:
        masked = mask_token = None
    tensors = (strips, weight, bias, index, masked, mask_token)
    return _launch_forward(*(None if tensor is None else tensor.contiguous() for tensor in tensors))


@register_op("strip_embed")
def _launch_forward(
    strips: Tensor, weight: Tensor, bias: Tensor, index: Tensor | None, masked: Tensor | None, mask_token: Tensor | None
) -> Tensor:
    row_count, width = (strips if index is None else index).shape[0], weight.shape[0]
    gpu_tile = _FP32_TILE if weight.dtype == torch.float32 else get_tile("strip_embed", "forward")
    tile = select_tile(strips, gpu_tile, TileConfig(512, 128, PIXELS_PER_STRIP))
    tokens = bias.new_empty(row_count, width)
    grid = ceil_div(row_count, tile.block_m), ceil_div(width, tile.block_n)
    tensors = (strips, weight, bias, index, masked, mask_token, tokens)
    scalars = (row_count, width, tile.block_m, tile.block_n, tile.block_k)
    launch_kernel("strip_embed_kernels.strip_embed_forward_kernel", grid, tile, *tensors, *scalars)
    return tokens


@register_op("strip_embed_backward")
def _launch_backward(
    strips: Tensor, weight: Tensor, index: Tensor | None, masked: Tensor | None, grad: Tensor
) -> Tensor:
    """Return the fp32 gradients of `weight`, `bias` and `mask_token`, flattened and concatenated."""
    row_count, width = grad.shape
    gpu_tile = _FP32_TILE if weight.dtype == torch.float32 else get_tile("strip_embed", "backward")
    tile = select_tile(strips, gpu_tile, TileConfig(128, PIXELS_PER_STRIP, 512))
    split_count = torch.sym_min(ceil_div(row_count, tile.block_k), _MAX_SPLIT_K)
    partial_sums = grad.new_empty(split_count, (PIXELS_PER_STRIP + 2) * width, dtype=torch.float32)
    grid = PIXELS_PER_STRIP // tile.block_n, ceil_div(width, tile.block_m), split_count
    tensors = (strips, weight, index, masked, grad.contiguous(), partial_sums)
    scalars = (row_count, width, tile.block_m, tile.block_n, tile.block_k)
    launch_kernel("strip_embed_kernels.strip_embed_backward_kernel", grid, tile, *tensors, *scalars)
    return partial_sums.sum(0)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    strips, weight, _, index, masked, _ = inputs
    ctx.save_for_backward(strips, weight, index, masked)


def _backward(ctx: Any, tokens_grad: Tensor) -> tuple[Tensor | None, ...]:
    strips, weight, index, masked = ctx.saved_tensors
    width = weight.shape[0]
    flat_grads = _launch_backward(strips, weight, index, masked, tokens_grad)
    weight_grad, bias_grad, mask_token_grad = flat_grads.split([PIXELS_PER_STRIP * width, width, width])
    weight_grad = weight_grad.view(width, PIXELS_PER_STRIP)
    return None, weight_grad, bias_grad, None, None, None if masked is None else mask_token_grad


_launch_forward.register_autograd(_backward, setup_context=_setup_context)

"""Masked reconstruction loss against the uint8 line image."""

from typing import Any

import torch
from torch import Tensor

from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, next_power_of_2, register_op, select_tile


def masked_loss(prediction: Tensor, strips: Tensor, masked: Tensor, squared: bool) -> Tensor:
    """Return the per-row mean pixel error, summed over the rows where `masked` (bool [T]) is true.

    The error of `prediction` [T, 256] against uint8 `strips` [T, 256] / 255 is squared if `squared`, else absolute.
    """
    implementation = compute_fused if should_use_kernel("masked_loss", prediction) else compute_reference
    return implementation(prediction, strips, masked, squared)


def compute_reference(prediction: Tensor, strips: Tensor, masked: Tensor, squared: bool) -> Tensor:
    accumulation_dtype = torch.promote_types(prediction.dtype, torch.float32)
    error = torch.sub(prediction.to(accumulation_dtype), strips.to(accumulation_dtype), alpha=1 / 255)
    row_losses = (error * error if squared else error.abs()).sum(1)
    return torch.where(masked, row_losses, 0).sum() / strips.shape[1]


def compute_fused(prediction: Tensor, strips: Tensor, masked: Tensor, squared: bool) -> Tensor:
    return _launch_forward(prediction, strips, masked, squared)[0]


@register_op("masked_loss")
def _launch_forward(prediction: Tensor, strips: Tensor, masked: Tensor, squared: bool) -> tuple[Tensor, Tensor]:
    """Return the loss and the derivative of each pixel's error."""
    row_count, pixel_count = prediction.shape
    tile = select_tile(prediction, TileConfig(8), TileConfig(512))
    program_count = ceil_div(row_count, tile.block_m)
    partial_sums = prediction.new_empty(program_count, dtype=torch.float32)
    error_grad = prediction.new_empty(row_count, pixel_count)
    tensors = (prediction.contiguous(), strips.contiguous(), masked.contiguous(), partial_sums, error_grad)
    scalars = (row_count, squared, pixel_count, tile.block_m, next_power_of_2(pixel_count))
    launch_kernel("masked_loss_kernels.masked_loss_forward_kernel", (program_count,), tile, *tensors, *scalars)
    return partial_sums.sum(), error_grad


@register_op("masked_loss_backward")
def _launch_backward(slopes: Tensor, grad: Tensor) -> Tensor:
    """Return the gradient of `prediction`. `slopes` is the op schema's name for the forward pass's `error_grad`."""
    tile = select_tile(slopes, TileConfig(2048), TileConfig(1 << 16))
    prediction_grad = torch.empty_like(slopes)
    grid = (ceil_div(prediction_grad.numel(), tile.block_m),)
    arguments = (slopes, grad, prediction_grad, *prediction_grad.shape, tile.block_m)
    launch_kernel("masked_loss_kernels.masked_loss_backward_kernel", grid, tile, *arguments)
    return prediction_grad


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, error_grad = output
    ctx.mark_non_differentiable(error_grad)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(error_grad)


def _backward(ctx: Any, loss_grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return _launch_backward(*ctx.saved_tensors, loss_grad), None, None, None


_launch_forward.register_autograd(_backward, setup_context=_setup_context)

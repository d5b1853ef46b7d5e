"""Gradient clipping, AdamW, EMA and the low-precision weight copies, in one pass over flat buffers."""

import math
from dataclasses import dataclass, fields

from torch import Tensor

from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, register_op, select_tile
from htrkit_kernels.tiles import get_tile
from htrkit_kernels.torch_compat import apply_fused_adamw


@dataclass(frozen=True)
class AdamWBuffers:
    """Flat tensors of equal length, all updated in place. The copies are bf16 and the others fp32."""

    weights: Tensor
    grads: Tensor
    mean: Tensor  # first moment
    variance: Tensor  # second moment
    weights_copy: Tensor | None = None
    ema: Tensor | None = None
    ema_copy: Tensor | None = None


_BUFFER_NAMES = tuple(field.name for field in fields(AdamWBuffers))


def adamw_step(
    buffers: AdamWBuffers,
    rate: Tensor,
    step: Tensor,
    divisor: Tensor,
    momentum: Tensor,
    betas: tuple[float, float],
    weight_decay: float,
) -> None:
    """Apply one AdamW step with the gradient `grads / divisor`, update the EMA and the copies, and zero `grads`.

    The learning rate `rate`, `step` (1-based), `divisor` and the EMA `momentum` are fp32 scalars on the device,
    so that a CUDA graph can replay the step.
    """
    # torch's fused AdamW has no meta implementation; the custom op has one.
    use_kernel = should_use_kernel("adamw_step", buffers.weights) or buffers.weights.is_meta
    implementation = compute_fused if use_kernel else compute_reference
    implementation(buffers, rate, step, divisor, momentum, betas, weight_decay)


def compute_reference(
    buffers: AdamWBuffers,
    rate: Tensor,
    step: Tensor,
    divisor: Tensor,
    momentum: Tensor,
    betas: tuple[float, float],
    weight_decay: float,
) -> None:
    apply_fused_adamw(
        buffers.weights, buffers.grads, buffers.mean, buffers.variance, rate, step, divisor, betas, weight_decay
    )
    buffers.grads.zero_()
    if buffers.ema is not None:
        buffers.ema.lerp_(buffers.weights, 1 - momentum)
    for destination, source in ((buffers.weights_copy, buffers.weights), (buffers.ema_copy, buffers.ema)):
        if destination is not None and source is not None:
            destination.copy_(source)


def compute_fused(
    buffers: AdamWBuffers,
    rate: Tensor,
    step: Tensor,
    divisor: Tensor,
    momentum: Tensor,
    betas: tuple[float, float],
    weight_decay: float,
) -> None:
    tensors = [getattr(buffers, name) for name in _BUFFER_NAMES]
    for name, tensor in zip(_BUFFER_NAMES, tensors, strict=True):
        if tensor is not None and not (tensor.is_contiguous() and tensor.shape == buffers.weights.shape):
            raise ValueError(
                f"adamw_step: buffers.{name} must be contiguous with shape {tuple(buffers.weights.shape)}; "
                f"got shape {tuple(tensor.shape)} and strides {tensor.stride()}"
            )
    _launch_step(*tensors, rate, step, divisor, momentum, *betas, weight_decay)


@register_op("adamw_step", mutates_args=_BUFFER_NAMES)
def _launch_step(
    weights: Tensor,
    grads: Tensor,
    mean: Tensor,
    variance: Tensor,
    weights_copy: Tensor | None,
    ema: Tensor | None,
    ema_copy: Tensor | None,
    rate: Tensor,
    step: Tensor,
    divisor: Tensor,
    momentum: Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
) -> None:
    element_count = weights.numel()
    tile = select_tile(weights, get_tile("adamw_step", "elementwise"), TileConfig(1 << 16))
    tensors = (weights, grads, mean, variance, weights_copy, ema, ema_copy, rate, step, divisor, momentum)
    log_betas = [math.log(max(beta, 1e-30)) for beta in (beta1, beta2)]
    scalars = (1 - beta1, 1 - beta2, *log_betas, weight_decay, element_count, tile.block_m)
    launch_kernel("adamw_kernels.adamw_kernel", (ceil_div(element_count, tile.block_m),), tile, *tensors, *scalars)

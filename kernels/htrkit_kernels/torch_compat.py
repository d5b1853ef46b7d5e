"""Calls to private torch APIs, each with a fallback."""

from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from htrkit_kernels.constants import ADAM_EPSILON

_private_fused_adamw = getattr(torch, "_fused_adamw_", None)
_private_cuda_sleep = getattr(torch.cuda, "_sleep", None)

_MAX_GPU_CLOCK_HZ = 3e9


def delay_current_stream(seconds: float) -> None:
    """Keep the current CUDA stream busy for at least `seconds`. Without the private API, there is no delay."""
    if _private_cuda_sleep is not None:
        _private_cuda_sleep(int(seconds * _MAX_GPU_CLOCK_HZ))


def apply_fused_adamw(
    weights: Tensor,
    grads: Tensor,
    mean: Tensor,
    variance: Tensor,
    learning_rate: Tensor,
    step: Tensor,
    grad_scale: Tensor,
    betas: tuple[float, float],
    weight_decay: float,
) -> None:
    """Apply AdamW step number `step` (1-based) in place, using the gradient `grads / grad_scale`.

    The public function runs the same kernel with about 80 µs of overhead, 8 times the cost of a 1,024-element step.
    """
    apply_update = _private_fused_adamw
    if apply_update is None:
        apply_update = partial(adamw, fused=True)
        step = step - 1  # the public function increments its step tensor before the update
    apply_update(
        [weights],
        [grads],
        [mean],
        [variance],
        [],
        [step],
        lr=learning_rate,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=ADAM_EPSILON,
        amsgrad=False,
        maximize=False,
        grad_scale=grad_scale,
    )

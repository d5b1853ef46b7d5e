"""The Triton kernel of `adamw_step`."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels import constants
from htrkit_kernels.tile_ops import load_fp32, make_vectorized_range, store_rounded

ADAM_EPSILON = tl.constexpr(constants.ADAM_EPSILON)


@triton.jit
def _compute_bias_correction(x):
    """Return 1 - exp(x) for x < 0. Near zero, a Taylor series avoids catastrophic cancellation."""
    series = -x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(x > -0.125, series, 1 - tl.exp(x))


@triton.jit
def adamw_kernel(
    weights_ptr,
    grads_ptr,
    mean_ptr,
    variance_ptr,
    weights_copy_ptr,
    ema_ptr,
    ema_copy_ptr,
    learning_rate_ptr,
    step_ptr,
    divisor_ptr,
    momentum_ptr,
    one_minus_beta1,
    one_minus_beta2,
    log_beta1,
    log_beta2,
    weight_decay,
    element_count,  # specialized: vectorized loads require the compiler to know that it is a multiple of 16
    BLOCK_SIZE: tl.constexpr,
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + make_vectorized_range(BLOCK_SIZE, 4)
    mask = offsets < element_count
    weights = load_fp32(weights_ptr + offsets, mask)
    grads = load_fp32(grads_ptr + offsets, mask) / tl.load(divisor_ptr)
    mean, variance = load_fp32(mean_ptr + offsets, mask), load_fp32(variance_ptr + offsets, mask)
    if ema_ptr is not None:
        ema = load_fp32(ema_ptr + offsets, mask)
    mean += (grads - mean) * one_minus_beta1
    variance += (grads * grads - variance) * one_minus_beta2
    step, learning_rate = tl.load(step_ptr), tl.load(learning_rate_ptr)
    denominator = tl.sqrt(variance) * tl.rsqrt(_compute_bias_correction(step * log_beta2)) + ADAM_EPSILON
    weights -= (
        weights * (learning_rate * weight_decay)
        + learning_rate / _compute_bias_correction(step * log_beta1) * mean / denominator
    )
    if ema_ptr is not None:
        ema += (weights - ema) * (1 - tl.load(momentum_ptr))
    # If the layout replicates an element across threads, all loads must complete before the first in-place store.
    tl.debug_barrier()
    store_rounded(weights_ptr + offsets, weights, mask)
    store_rounded(grads_ptr + offsets, tl.zeros_like(grads), mask)
    store_rounded(mean_ptr + offsets, mean, mask)
    store_rounded(variance_ptr + offsets, variance, mask)
    if weights_copy_ptr is not None:
        store_rounded(weights_copy_ptr + offsets, weights, mask)
    if ema_ptr is not None:
        store_rounded(ema_ptr + offsets, ema, mask)
        if ema_copy_ptr is not None:
            store_rounded(ema_copy_ptr + offsets, ema, mask)

"""The Triton kernels of `masked_loss`."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels.tile_ops import get_block_indices, load_fp32, make_vectorized_range, store_rounded


@triton.jit(do_not_specialize=["row_count"])
def masked_loss_forward_kernel(
    prediction_ptr,
    strips_ptr,
    masked_ptr,
    partial_sums_ptr,
    error_grad_ptr,
    row_count,
    IS_SQUARED: tl.constexpr,
    PIXEL_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    rows = get_block_indices(tl.program_id(0), BLOCK_M)[:, None]
    pixels = make_vectorized_range(BLOCK_N, 4)[None, :]
    offsets = rows * PIXEL_COUNT + pixels
    # Rows that are excluded from the loss are not loaded, so their error is zero.
    loss_mask = (tl.load(masked_ptr + rows, mask=rows < row_count, other=0) != 0) & (pixels < PIXEL_COUNT)
    error = load_fp32(prediction_ptr + offsets, loss_mask) - load_fp32(strips_ptr + offsets, loss_mask) * (1 / 255)
    if IS_SQUARED:
        loss, error_grad = error * error, 2 * error
    else:
        loss, error_grad = tl.abs(error), tl.where(error > 0, 1.0, tl.where(error < 0, -1.0, error))
    tl.store(partial_sums_ptr + tl.program_id(0), tl.sum(tl.sum(loss, 1), 0) * (1.0 / PIXEL_COUNT))
    store_rounded(error_grad_ptr + offsets, error_grad, (rows < row_count) & (pixels < PIXEL_COUNT))


@triton.jit(do_not_specialize=["row_count"])
def masked_loss_backward_kernel(
    error_grad_ptr, loss_grad_ptr, prediction_grad_ptr, row_count, PIXEL_COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    offsets = get_block_indices(tl.program_id(0), BLOCK_SIZE)
    mask = offsets < tl.cast(row_count, tl.int64) * PIXEL_COUNT
    store_rounded(
        prediction_grad_ptr + offsets,
        load_fp32(error_grad_ptr + offsets, mask) * (tl.load(loss_grad_ptr) * (1.0 / PIXEL_COUNT)),
        mask,
    )

"""The Triton kernels of `residual_norm`."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels.tile_ops import (
    get_block_indices,
    load_fp32,
    make_vectorized_range,
    normalize_rows,
    normalize_rows_backward,
    store_rounded,
)


@triton.jit(do_not_specialize=["row_count"])
def residual_norm_forward_kernel(
    stream_ptr,
    branch_ptr,
    scale_ptr,
    weight_ptr,
    bias_ptr,
    summed_ptr,
    normed_ptr,
    row_count,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    rows = get_block_indices(tl.program_id(0), BLOCK_M)[:, None]
    columns = make_vectorized_range(BLOCK_N, 4)[None, :]
    column_mask = columns < WIDTH
    offsets, mask = rows * WIDTH + columns, (rows < row_count) & column_mask
    stream = load_fp32(stream_ptr + offsets, mask)
    summed = stream + load_fp32(scale_ptr + columns, column_mask) * load_fp32(branch_ptr + offsets, mask)
    store_rounded(summed_ptr + offsets, summed, mask)
    normalized, _ = normalize_rows(summed, column_mask, WIDTH)
    store_rounded(
        normed_ptr + offsets,
        normalized * load_fp32(weight_ptr + columns, column_mask) + load_fp32(bias_ptr + columns, column_mask),
        mask,
    )


@triton.jit(do_not_specialize=["row_count"])
def residual_norm_backward_kernel(
    summed_ptr,
    branch_ptr,
    scale_ptr,
    weight_ptr,
    summed_grad_ptr,
    normed_grad_ptr,
    stream_grad_ptr,
    branch_grad_ptr,
    partial_sums_ptr,
    row_count,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Each program writes its partial gradients of scale, weight and bias to `partial_sums` [programs, 3, WIDTH]."""
    channels = make_vectorized_range(BLOCK_N, 4)
    columns = channels[None, :]
    column_mask = columns < WIDTH
    scale, weight = load_fp32(scale_ptr + columns, column_mask), load_fp32(weight_ptr + columns, column_mask)
    scale_grad = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    weight_grad = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    bias_grad = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for row_start in range(tl.program_id(0) * BLOCK_M, row_count, tl.num_programs(0) * BLOCK_M):
        rows = (row_start + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        offsets, mask = rows * WIDTH + columns, (rows < row_count) & column_mask
        # Issue all four loads before the first reduction: the compiler cannot move them across its barrier.
        summed, branch = load_fp32(summed_ptr + offsets, mask), load_fp32(branch_ptr + offsets, mask)
        normed_grad = load_fp32(normed_grad_ptr + offsets, mask)
        stream_grad = load_fp32(summed_grad_ptr + offsets, mask)
        normalized, inverse_std = normalize_rows(summed, column_mask, WIDTH)
        stream_grad += normalize_rows_backward(normed_grad * weight, normalized, inverse_std, WIDTH)
        store_rounded(stream_grad_ptr + offsets, stream_grad, mask)
        store_rounded(branch_grad_ptr + offsets, stream_grad * scale, mask)
        scale_grad += stream_grad * branch
        weight_grad += normed_grad * normalized
        bias_grad += normed_grad
    partial_sum_ptrs = partial_sums_ptr + tl.program_id(0) * 3 * WIDTH + channels
    store_rounded(partial_sum_ptrs, tl.sum(scale_grad, 0), channels < WIDTH)
    store_rounded(partial_sum_ptrs + WIDTH, tl.sum(weight_grad, 0), channels < WIDTH)
    store_rounded(partial_sum_ptrs + 2 * WIDTH, tl.sum(bias_grad, 0), channels < WIDTH)

"""The Triton kernels of `attention`: tiled online softmax within each packed line, with no stored score matrix.

A program computes BLOCK_M rows (`rows_m`) of one head of one line, and iterates over the rows that they interact
with (`rows_n`) in blocks of BLOCK_N. Each output element has one writer, so no atomics are needed. The grid is
(blocks per line, heads, lines).

Scores are in base 2: queries are scaled by log2(e) / sqrt(HEAD_DIM), and `logsumexp` [heads, rows] is a base-2
logarithm. If IS_BANDED, position p in `rows_m` interacts only with positions p - window_left to p + window_right.
"""
# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl

from htrkit_kernels import constants
from htrkit_kernels.attention_rope_kernels import encode_tile, encode_tile_backward
from htrkit_kernels.tile_ops import cast_to_pointer_dtype, compute_dot, load_fp32, load_line_bounds, store_rounded

LN2 = tl.constexpr(math.log(2))
UNBOUNDED_WINDOW = tl.constexpr(constants.UNBOUNDED_WINDOW)
# Finite, so that a fully masked tile is rescaled to zero by the next tile instead of producing NaN.
MASKED_SCORE = tl.constexpr(-1e30)

_UNSPECIALIZED_PARAMETERS = ["window_left", "window_right", "row_count", "head_count"]


@triton.jit
def _load_line_bounds(offsets_ptr, BLOCK_M: tl.constexpr):
    """Return the line's first row in the batch (int64), its length, and this program's first row in the line."""
    line_start, line_length = load_line_bounds(offsets_ptr, tl.program_id(2))
    return line_start, line_length, tl.program_id(0) * BLOCK_M


@triton.jit
def _get_head_ptrs(base_ptr, line_start, rows, head_count, COMPONENT_COUNT: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Return pointers [n, HEAD_DIM] to this program's head in component 0 of [rows, components, heads, HEAD_DIM]."""
    line_ptr = base_ptr + (line_start * COMPONENT_COUNT * head_count + tl.program_id(1)) * HEAD_DIM
    return line_ptr + (rows[:, None] * (COMPONENT_COUNT * head_count * HEAD_DIM) + tl.arange(0, HEAD_DIM)[None, :])


@triton.jit
def _get_rope_ptrs(rope_table_ptr, line_start, rows, HEAD_DIM: tl.constexpr):
    return rope_table_ptr + line_start * HEAD_DIM + (rows[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])


@triton.jit
def _get_loop_bounds(start_m, line_length, window_left, window_right, IS_BANDED: tl.constexpr, BLOCK_M: tl.constexpr):
    """Return the range of `rows_n`. Positions increase strictly, so the window in rows contains that in positions."""
    if IS_BANDED:
        return tl.maximum(start_m - window_left, 0), tl.minimum(start_m + BLOCK_M + window_right, line_length)
    return line_length * 0, line_length


@triton.jit
def _compute_scores(
    tile_m, tile_n, positions_ptr, rows_m, rows_n, line_length, window_left, window_right, IS_BANDED: tl.constexpr
):
    """Return scores [BLOCK_M, BLOCK_N], with MASKED_SCORE for pairs outside the window or the line."""
    if IS_BANDED:
        window_start = tl.load(positions_ptr + rows_m, mask=rows_m < line_length, other=0) - window_left
        positions_n = tl.load(positions_ptr + rows_n, mask=rows_n < line_length, other=-2 * UNBOUNDED_WINDOW)
        # One unsigned comparison tests both window bounds and the end of the line.
        window_offsets = (positions_n[None, :] - window_start[:, None]).to(tl.uint32)
        score_mask = window_offsets <= tl.cast(window_left + window_right, tl.uint32)
    else:
        score_mask = (rows_n < line_length)[None, :]
    return tl.where(score_mask, compute_dot(tile_m, tl.trans(tile_n), None), MASKED_SCORE)


@triton.jit
def _encode_queries(qkv_ptr, gains_ptr, rope_table_ptr, line_start, rows, row_mask, head_count, HEAD_DIM: tl.constexpr):
    input_ptrs = _get_head_ptrs(qkv_ptr, line_start, rows, head_count, 3, HEAD_DIM)
    rope_ptrs = _get_rope_ptrs(rope_table_ptr, line_start, rows, HEAD_DIM)
    q = encode_tile(input_ptrs, rope_ptrs, gains_ptr, row_mask, HEAD_DIM)
    return cast_to_pointer_dtype(q * (HEAD_DIM**-0.5 / LN2), qkv_ptr)


@triton.jit
def _get_gain_grad_ptr(partial_sums_ptr, head_count, HEAD_DIM: tl.constexpr):
    """Return a pointer to this program's row of `partial_sums` [programs, 2, HEAD_DIM]."""
    line_head_index = tl.program_id(2).to(tl.int64) * head_count + tl.program_id(1)
    program_index = line_head_index * tl.num_programs(0) + tl.program_id(0)
    return partial_sums_ptr + program_index * 2 * HEAD_DIM


@triton.jit(do_not_specialize=_UNSPECIALIZED_PARAMETERS)
def attention_forward_kernel(
    qkv_ptr,
    gains_ptr,
    rope_table_ptr,
    offsets_ptr,
    positions_ptr,
    keys_ptr,
    output_ptr,
    logsumexp_ptr,
    window_left,
    window_right,
    row_count,
    head_count,
    IS_BANDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    line_start, line_length, start_m = _load_line_bounds(offsets_ptr, BLOCK_M)
    if start_m >= line_length:
        return
    rows_m = start_m + tl.arange(0, BLOCK_M)
    query_mask = (rows_m < line_length)[:, None]
    q = _encode_queries(qkv_ptr, gains_ptr, rope_table_ptr, line_start, rows_m, query_mask, head_count, HEAD_DIM)
    row_max = tl.full((BLOCK_M,), MASKED_SCORE, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    accumulator = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    loop_start, loop_end = _get_loop_bounds(start_m, line_length, window_left, window_right, IS_BANDED, BLOCK_M)
    for start_n in range(loop_start, loop_end, BLOCK_N):
        rows_n = start_n + tl.arange(0, BLOCK_N)
        key_mask = (rows_n < line_length)[:, None]
        k = tl.load(_get_head_ptrs(keys_ptr, line_start, rows_n, head_count, 1, HEAD_DIM), mask=key_mask, other=0)
        v_ptrs = _get_head_ptrs(qkv_ptr + 2 * head_count * HEAD_DIM, line_start, rows_n, head_count, 3, HEAD_DIM)
        v = tl.load(v_ptrs, mask=key_mask, other=0)
        scores = _compute_scores(
            q, k, positions_ptr + line_start, rows_m, rows_n, line_length, window_left, window_right, IS_BANDED
        )
        new_row_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale_factor, weights = tl.exp2(row_max - new_row_max), tl.exp2(scores - new_row_max[:, None])
        row_sum = row_sum * rescale_factor + tl.sum(weights, 1)
        accumulator = compute_dot(cast_to_pointer_dtype(weights, qkv_ptr), v, accumulator * rescale_factor[:, None])
        row_max = new_row_max
    output_ptrs = _get_head_ptrs(output_ptr, line_start, rows_m, head_count, 1, HEAD_DIM)
    store_rounded(output_ptrs, accumulator * (1 / row_sum)[:, None], query_mask)
    statistics_offset = tl.program_id(1).to(tl.int64) * row_count + line_start
    tl.store(logsumexp_ptr + statistics_offset + rows_m, row_max + tl.log2(row_sum), mask=rows_m < line_length)


@triton.jit(do_not_specialize=_UNSPECIALIZED_PARAMETERS)
def attention_query_grad_kernel(
    qkv_ptr,
    gains_ptr,
    rope_table_ptr,
    offsets_ptr,
    positions_ptr,
    output_ptr,
    keys_ptr,
    queries_ptr,
    logsumexp_ptr,
    delta_ptr,
    output_grad_ptr,
    qkv_grad_ptr,
    partial_sums_ptr,
    window_left,
    window_right,
    row_count,
    head_count,
    IS_BANDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Compute the query gradients. Store the encoded queries and delta = output · output_grad for the next kernel."""
    line_start, line_length, start_m = _load_line_bounds(offsets_ptr, BLOCK_M)
    gain_grad_ptr = _get_gain_grad_ptr(partial_sums_ptr, head_count, HEAD_DIM)
    if start_m >= line_length:
        tl.store(gain_grad_ptr + tl.arange(0, 2 * HEAD_DIM), 0.0)  # both the query gain and the key gain
        return
    rows_m = start_m + tl.arange(0, BLOCK_M)
    query_mask = (rows_m < line_length)[:, None]
    statistics_offset = tl.program_id(1).to(tl.int64) * row_count + line_start
    q = _encode_queries(qkv_ptr, gains_ptr, rope_table_ptr, line_start, rows_m, query_mask, head_count, HEAD_DIM)
    output_grad_ptrs = _get_head_ptrs(output_grad_ptr, line_start, rows_m, head_count, 1, HEAD_DIM)
    output_grad = tl.load(output_grad_ptrs, mask=query_mask, other=0)
    delta = tl.sum(
        output_grad.to(tl.float32)
        * load_fp32(_get_head_ptrs(output_ptr, line_start, rows_m, head_count, 1, HEAD_DIM), query_mask),
        1,
    )
    logsumexp = load_fp32(logsumexp_ptr + statistics_offset + rows_m, rows_m < line_length)
    tl.store(_get_head_ptrs(queries_ptr, line_start, rows_m, head_count, 1, HEAD_DIM), q, mask=query_mask)
    tl.store(delta_ptr + statistics_offset + rows_m, delta, mask=rows_m < line_length)
    q_grad = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    loop_start, loop_end = _get_loop_bounds(start_m, line_length, window_left, window_right, IS_BANDED, BLOCK_M)
    for start_n in range(loop_start, loop_end, BLOCK_N):
        rows_n = start_n + tl.arange(0, BLOCK_N)
        key_mask = (rows_n < line_length)[:, None]
        k = tl.load(_get_head_ptrs(keys_ptr, line_start, rows_n, head_count, 1, HEAD_DIM), mask=key_mask, other=0)
        v_ptrs = _get_head_ptrs(qkv_ptr + 2 * head_count * HEAD_DIM, line_start, rows_n, head_count, 3, HEAD_DIM)
        v = tl.load(v_ptrs, mask=key_mask, other=0)
        scores = _compute_scores(
            q, k, positions_ptr + line_start, rows_m, rows_n, line_length, window_left, window_right, IS_BANDED
        )
        weights = tl.exp2(scores - logsumexp[:, None])
        score_grad = weights * (compute_dot(output_grad, tl.trans(v), None) - delta[:, None])
        q_grad = compute_dot(cast_to_pointer_dtype(score_grad, qkv_ptr), k, q_grad)
    # This changes only masked rows. It makes the compiler recompute the addresses below, instead of keeping them
    # in registers during the loop.
    rows_m = tl.minimum(rows_m, line_length)
    input_ptrs = _get_head_ptrs(qkv_ptr, line_start, rows_m, head_count, 3, HEAD_DIM)
    input_grad_ptrs = _get_head_ptrs(qkv_grad_ptr, line_start, rows_m, head_count, 3, HEAD_DIM)
    q_grad = q_grad * HEAD_DIM**-0.5
    rope_ptrs = _get_rope_ptrs(rope_table_ptr, line_start, rows_m, HEAD_DIM)
    encode_tile_backward(q_grad, input_ptrs, rope_ptrs, gains_ptr, query_mask, input_grad_ptrs, gain_grad_ptr, HEAD_DIM)


@triton.jit(do_not_specialize=_UNSPECIALIZED_PARAMETERS)
def attention_key_value_grad_kernel(
    qkv_ptr,
    gains_ptr,
    rope_table_ptr,
    offsets_ptr,
    positions_ptr,
    keys_ptr,
    queries_ptr,
    logsumexp_ptr,
    delta_ptr,
    output_grad_ptr,
    qkv_grad_ptr,
    partial_sums_ptr,
    window_left,
    window_right,
    row_count,
    head_count,
    IS_BANDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Compute the key and value gradients. Here `rows_m` are keys and `rows_n` are queries."""
    line_start, line_length, start_m = _load_line_bounds(offsets_ptr, BLOCK_M)
    if start_m >= line_length:
        return
    rows_m = start_m + tl.arange(0, BLOCK_M)
    key_mask = (rows_m < line_length)[:, None]
    statistics_offset = tl.program_id(1).to(tl.int64) * row_count + line_start
    k = tl.load(_get_head_ptrs(keys_ptr, line_start, rows_m, head_count, 1, HEAD_DIM), mask=key_mask, other=0)
    v_ptrs = _get_head_ptrs(qkv_ptr + 2 * head_count * HEAD_DIM, line_start, rows_m, head_count, 3, HEAD_DIM)
    v = tl.load(v_ptrs, mask=key_mask, other=0)
    k_grad = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    v_grad = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    loop_start, loop_end = _get_loop_bounds(start_m, line_length, window_left, window_right, IS_BANDED, BLOCK_M)
    for start_n in range(loop_start, loop_end, BLOCK_N):
        rows_n = start_n + tl.arange(0, BLOCK_N)
        query_mask = rows_n < line_length
        q_ptrs = _get_head_ptrs(queries_ptr, line_start, rows_n, head_count, 1, HEAD_DIM)
        q = tl.load(q_ptrs, mask=query_mask[:, None], other=0)
        output_grad_ptrs = _get_head_ptrs(output_grad_ptr, line_start, rows_n, head_count, 1, HEAD_DIM)
        output_grad = tl.load(output_grad_ptrs, mask=query_mask[:, None], other=0)
        scores = _compute_scores(
            k, q, positions_ptr + line_start, rows_m, rows_n, line_length, window_left, window_right, IS_BANDED
        )
        weights = tl.exp2(scores - load_fp32(logsumexp_ptr + statistics_offset + rows_n, query_mask)[None, :])
        v_grad = compute_dot(cast_to_pointer_dtype(weights, qkv_ptr), output_grad, v_grad)
        delta = load_fp32(delta_ptr + statistics_offset + rows_n, query_mask)[None, :]
        score_grad = weights * (compute_dot(v, tl.trans(output_grad), None) - delta)
        k_grad = compute_dot(cast_to_pointer_dtype(score_grad, qkv_ptr), q, k_grad)
    v_grad_ptrs = _get_head_ptrs(qkv_grad_ptr + 2 * head_count * HEAD_DIM, line_start, rows_m, head_count, 3, HEAD_DIM)
    store_rounded(v_grad_ptrs, v_grad, key_mask)
    input_ptrs = _get_head_ptrs(qkv_ptr + head_count * HEAD_DIM, line_start, rows_m, head_count, 3, HEAD_DIM)
    input_grad_ptrs = _get_head_ptrs(qkv_grad_ptr + head_count * HEAD_DIM, line_start, rows_m, head_count, 3, HEAD_DIM)
    gain_grad_ptr = _get_gain_grad_ptr(partial_sums_ptr, head_count, HEAD_DIM) + HEAD_DIM
    k_grad = k_grad * LN2
    rope_ptrs = _get_rope_ptrs(rope_table_ptr, line_start, rows_m, HEAD_DIM)
    gain_ptr = gains_ptr + HEAD_DIM
    encode_tile_backward(k_grad, input_ptrs, rope_ptrs, gain_ptr, key_mask, input_grad_ptrs, gain_grad_ptr, HEAD_DIM)

"""Triton code for QK-norm and RoPE on a tile [n, HEAD_DIM], and the kernel that encodes the keys."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels.tile_ops import load_fp32, normalize_rows, normalize_rows_backward, store_rounded


@triton.jit
def _apply_rope(x, rope_table, SIGN: tl.constexpr):
    """Rotate the channel pairs of `x`. SIGN = -1 applies the inverse rotation."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    cosine, sine = tl.split(tl.reshape(rope_table, (x.shape[0], x.shape[1] // 2, 2)))
    sine *= SIGN
    even, odd = even * cosine - odd * sine, even * sine + odd * cosine
    # With `tl.join`, the compiler selects an operand layout that prevents prefetching the keys.
    return tl.reshape(tl.where(tl.arange(0, 2)[None, None, :] == 0, even[:, :, None], odd[:, :, None]), x.shape)


@triton.jit
def encode_tile(input_ptrs, rope_ptrs, gain_ptr, row_mask, HEAD_DIM: tl.constexpr):
    """Load the head vectors at `input_ptrs` [n, HEAD_DIM] and apply QK-norm and RoPE."""
    normalized, _ = normalize_rows(load_fp32(input_ptrs, row_mask), row_mask, HEAD_DIM)
    scaled = normalized * tl.load(gain_ptr + tl.arange(0, HEAD_DIM)[None, :])
    return _apply_rope(scaled, load_fp32(rope_ptrs, row_mask), 1)


@triton.jit
def encode_tile_backward(
    grad, input_ptrs, rope_ptrs, gain_ptr, row_mask, input_grad_ptrs, gain_grad_ptr, HEAD_DIM: tl.constexpr
):
    """Backpropagate `grad` through `encode_tile`. `gain_grad_ptr` [HEAD_DIM] receives this tile's partial sum."""
    channels = tl.arange(0, HEAD_DIM)
    grad = _apply_rope(tl.where(row_mask, grad, 0.0), load_fp32(rope_ptrs, row_mask), -1)
    normalized, inverse_std = normalize_rows(load_fp32(input_ptrs, row_mask), row_mask, HEAD_DIM)
    tl.store(gain_grad_ptr + channels, tl.sum(grad * normalized, 0))
    normalized_grad = grad * tl.load(gain_ptr + channels[None, :])
    input_grad = normalize_rows_backward(normalized_grad, normalized, inverse_std, HEAD_DIM)
    store_rounded(input_grad_ptrs, input_grad, row_mask)


@triton.jit(do_not_specialize=["line_count", "row_count", "head_count"])
def encode_keys_kernel(
    qkv_ptr,
    gains_ptr,
    rope_table_ptr,
    offsets_ptr,
    keys_ptr,
    output_ptr,
    row_statistics_ptr,
    line_count,
    row_count,
    head_count,
    COMPONENT_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Encode each key once, because every query block reads it. A program processes BLOCK_SIZE (row, head) pairs.

    The attention kernels skip padding rows, so this kernel zeroes them in `output`
    [rows, COMPONENT_COUNT, heads, HEAD_DIM] and in `row_statistics` [heads, rows].
    """
    flat_indices = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
    rows, heads = (flat_indices // head_count).to(tl.int64), (flat_indices % head_count).to(tl.int64)
    channels = tl.arange(0, HEAD_DIM)[None, :]
    row_mask = rows < tl.load(offsets_ptr + line_count)
    input_ptrs = qkv_ptr + ((rows * 3 + 1) * head_count + heads) * HEAD_DIM + channels
    rope_ptrs = rope_table_ptr + rows * HEAD_DIM + channels
    keys = encode_tile(input_ptrs, rope_ptrs, gains_ptr + HEAD_DIM, row_mask, HEAD_DIM)
    store_rounded(keys_ptr + (rows * head_count + heads) * HEAD_DIM + channels, keys, row_mask)
    padding_mask = (rows < row_count) & ~row_mask
    for component in tl.static_range(COMPONENT_COUNT):
        output_ptrs = output_ptr + ((rows * COMPONENT_COUNT + component) * head_count + heads) * HEAD_DIM + channels
        store_rounded(output_ptrs, tl.zeros_like(keys), padding_mask)
    tl.store(row_statistics_ptr + heads * row_count + rows, 0.0, mask=padding_mask)

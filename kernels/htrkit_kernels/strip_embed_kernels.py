"""The Triton kernels of `strip_embed`."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels import constants
from htrkit_kernels.tile_ops import cast_to_pointer_dtype, compute_dot, get_block_indices, load_fp32, store_rounded

INK_SCALE = tl.constexpr(constants.INK_SCALE)
PIXELS_PER_STRIP = tl.constexpr(constants.PIXELS_PER_STRIP)


@triton.jit
def _load_strip_offsets(index_ptr, masked_ptr, rows, row_count):
    """Return each row's offset in `strips`, and a mask of the rows that are in bounds and not masked."""
    is_visible = rows < row_count
    strip_indices = rows if index_ptr is None else tl.load(index_ptr + rows, mask=is_visible, other=0).to(tl.int64)
    if masked_ptr is not None:
        is_visible = tl.load(masked_ptr + rows, mask=is_visible, other=1) == 0
    return strip_indices * PIXELS_PER_STRIP, is_visible


@triton.jit
def _load_ink(pixel_ptrs, mask, weight_ptr):
    """Return 255 - pixel in the weight dtype (exact in bf16). The result is 255, not 0, where `mask` is false."""
    return cast_to_pointer_dtype(255.0 - load_fp32(pixel_ptrs, mask), weight_ptr)


@triton.jit(do_not_specialize=["row_count"])
def strip_embed_forward_kernel(
    strips_ptr,
    weight_ptr,
    bias_ptr,
    index_ptr,
    masked_ptr,
    mask_token_ptr,
    tokens_ptr,
    row_count,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Compute one tile [BLOCK_M rows, BLOCK_N channels] of `tokens`, reducing over BLOCK_K pixels per iteration."""
    rows = get_block_indices(tl.program_id(0), BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    column_mask = columns < WIDTH
    strip_offsets, is_visible = _load_strip_offsets(index_ptr, masked_ptr, rows, row_count)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for pixel_start in range(0, PIXELS_PER_STRIP, BLOCK_K):
        pixels = pixel_start + tl.arange(0, BLOCK_K)
        ink = _load_ink(strips_ptr + strip_offsets[:, None] + pixels[None, :], is_visible[:, None], weight_ptr)
        weight = tl.load(weight_ptr + columns * PIXELS_PER_STRIP + pixels[:, None], mask=column_mask, other=0)
        accumulator = compute_dot(ink, weight, accumulator)
    tokens = accumulator * INK_SCALE + load_fp32(bias_ptr + columns, column_mask)
    if masked_ptr is not None:
        tokens = tl.where(is_visible[:, None], tokens, load_fp32(mask_token_ptr + columns, column_mask))
    store_rounded(tokens_ptr + rows[:, None] * WIDTH + columns, tokens, (rows < row_count)[:, None] & column_mask)


@triton.jit(do_not_specialize=["row_count"])
def strip_embed_backward_kernel(
    strips_ptr,
    weight_ptr,
    index_ptr,
    masked_ptr,
    tokens_grad_ptr,
    partial_sums_ptr,
    row_count,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Compute one tile [BLOCK_M channels, BLOCK_N pixels] of the weight gradient over one split of the rows.

    `weight_ptr` is used only for its dtype.
    """
    pixels = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    channels = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    channel_mask = channels < WIDTH
    weight_grad = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    bias_grad = tl.zeros((BLOCK_K, BLOCK_M), tl.float32)
    mask_token_grad = tl.zeros((BLOCK_K, BLOCK_M), tl.float32)
    for row_start in range(tl.program_id(2) * BLOCK_K, row_count, tl.num_programs(2) * BLOCK_K):
        rows = (row_start + tl.arange(0, BLOCK_K)).to(tl.int64)
        strip_offsets, is_visible = _load_strip_offsets(index_ptr, masked_ptr, rows, row_count)
        tokens_grad = load_fp32(
            tokens_grad_ptr + rows[:, None] * WIDTH + channels[None, :],
            (rows < row_count)[:, None] & channel_mask[None, :],
        )
        if masked_ptr is not None:
            mask_token_grad += tl.where(is_visible[:, None], 0.0, tokens_grad)
            tokens_grad = tl.where(is_visible[:, None], tokens_grad, 0.0)
        bias_grad += tokens_grad
        ink = _load_ink(strips_ptr + strip_offsets[:, None] + pixels, is_visible[:, None], weight_ptr)
        weight_grad = compute_dot(tl.trans(cast_to_pointer_dtype(tokens_grad, weight_ptr)), ink, weight_grad)
    split_ptr = partial_sums_ptr + tl.program_id(2) * (PIXELS_PER_STRIP + 2) * WIDTH
    store_rounded(
        split_ptr + channels[:, None] * PIXELS_PER_STRIP + pixels, weight_grad * INK_SCALE, channel_mask[:, None]
    )
    # All pixel blocks compute the same two vector gradients; only the first stores them.
    vector_mask = channels < tl.where(tl.program_id(0) == 0, WIDTH, 0)
    store_rounded(split_ptr + PIXELS_PER_STRIP * WIDTH + channels, tl.sum(bias_grad, 0), vector_mask)
    store_rounded(split_ptr + (PIXELS_PER_STRIP + 1) * WIDTH + channels, tl.sum(mask_token_grad, 0), vector_mask)

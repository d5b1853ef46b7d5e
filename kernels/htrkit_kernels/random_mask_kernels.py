"""The Triton kernel of `random_mask`."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels.image_tile_ops import draw_bits
from htrkit_kernels.tile_ops import load_line_bounds


@triton.jit(do_not_specialize=["mask_seed", "ratio", "epsilon"])
def random_mask_kernel(
    offsets_ptr,
    keys_ptr,
    masked_ptr,
    mask_seed,
    ratio,
    epsilon,
    FRACTION_BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Rank BLOCK_M strips of one line by counting the strips that a stable sort of their draws puts before them."""
    first_row, line_length = load_line_bounds(offsets_ptr, tl.program_id(0))
    key = tl.load(keys_ptr + tl.program_id(0))
    positions = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    bits = draw_bits(key, mask_seed, positions)[:, None]
    ranks = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, tl.where(tl.program_id(1) * BLOCK_M < line_length, line_length, 0), BLOCK_N):
        other_positions = start + tl.arange(0, BLOCK_N)[None, :]
        other_bits = draw_bits(key, mask_seed, other_positions)
        is_before = (other_bits < bits) | ((other_bits == bits) & (other_positions < positions[:, None]))
        ranks += (is_before & (other_positions < line_length)).to(tl.int32)
    masked_count = (line_length.to(tl.int64) * ratio + epsilon) >> FRACTION_BITS
    tl.store(masked_ptr + first_row + positions, tl.sum(ranks, 1) < masked_count, mask=positions < line_length)

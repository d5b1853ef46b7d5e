"""The Triton kernel of `add_background`."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels.image_tile_ops import (
    HEIGHT,
    PIXELS_PER_STRIP,
    STRIP_WIDTH,
    draw_noise_offsets,
    draw_uniform,
    draw_value_noise,
    locate_rows,
    quantize_pixels,
)
from htrkit_kernels.tile_ops import get_block_indices


@triton.jit(do_not_specialize=["paper_seed", "stains_seed", "grain_seed", "row_count", "line_count"])
def add_background_kernel(
    strips_ptr,
    offsets_ptr,
    widths_ptr,
    keys_ptr,
    line_mask_ptr,
    noise_table_ptr,
    output_ptr,
    paper_seed,
    stains_seed,
    grain_seed,
    row_count,
    line_count,
    BLOCK_M: tl.constexpr,
):
    rows = get_block_indices(tl.program_id(0), BLOCK_M)[:, None]
    lines, positions, widths = locate_rows(offsets_ptr, widths_ptr, rows, line_count)
    keys = tl.load(keys_ptr + lines)
    shade, ink_level = draw_uniform(keys, paper_seed, 0), draw_uniform(keys, paper_seed, 1)
    stain, fade = draw_uniform(keys, paper_seed, 2), draw_uniform(keys, paper_seed, 3)
    noise = draw_uniform(keys, paper_seed, 4)
    noise_x = positions.to(tl.float32) / 24
    background = 255 - 85 * shade * tl.sqrt(shade) + 10 * stain * draw_value_noise(keys, stains_seed, noise_x, 0, 3)
    fading = 1 - 0.15 * fade * (1 + draw_value_noise(keys, stains_seed, noise_x, 1, 3))
    ink_contrast = (background - 100 * ink_level * tl.sqrt(ink_level)) * fading
    vertical_slope = 8 * stain * draw_value_noise(keys, stains_seed, noise_x, 2, 3)

    indices = tl.arange(0, PIXELS_PER_STRIP)[None, :]
    original = tl.load(strips_ptr + rows * PIXELS_PER_STRIP + indices, mask=rows < row_count, other=255)
    pixels = background + vertical_slope * ((indices % HEIGHT).to(tl.float32) * (2.0 / (HEIGHT - 1)) - 1)
    pixels -= (255 - original.to(tl.float32)) * (ink_contrast * (1 / 255))
    pixels += tl.load(noise_table_ptr + draw_noise_offsets(keys, grain_seed, positions) + indices) * (
        1 + 6 * noise * noise
    )
    is_replaced = (tl.load(line_mask_ptr + lines) != 0) & (positions * STRIP_WIDTH + indices // HEIGHT < widths)
    output = tl.where(is_replaced, quantize_pixels(pixels), original)
    tl.store(output_ptr + rows * PIXELS_PER_STRIP + indices, output, mask=rows < row_count)

"""The Triton kernels of `normalize_contrast`."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels import constants
from htrkit_kernels.image_tile_ops import HEIGHT, PIXELS_PER_STRIP, STRIP_WIDTH, locate_rows, quantize_pixels
from htrkit_kernels.tile_ops import get_block_indices, load_line_bounds

INK_PERCENTILE = tl.constexpr(constants.INK_PERCENTILE)
BACKGROUND_PERCENTILE = tl.constexpr(constants.BACKGROUND_PERCENTILE)


@triton.jit
def gray_levels_kernel(strips_ptr, offsets_ptr, widths_ptr, levels_ptr, BLOCK_M: tl.constexpr):
    """Find both percentiles of one line by bisection, which unlike a histogram needs no atomics."""
    line = tl.program_id(0)
    first_row, row_count = load_line_bounds(offsets_ptr, line)
    row_count = tl.minimum(row_count, ((tl.load(widths_ptr + line) + STRIP_WIDTH - 1) // STRIP_WIDTH).to(tl.int32))
    sample_count = row_count.to(tl.int64) * HEIGHT
    ink, background, step = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32), tl.full((), 128, tl.int32)
    while step > 0:
        below_ink, below_background = tl.zeros((BLOCK_M,), tl.int32), tl.zeros((BLOCK_M,), tl.int32)
        for start in range(0, row_count, BLOCK_M):
            rows = start + tl.arange(0, BLOCK_M)[:, None]
            sample_ptrs = strips_ptr + (first_row + rows) * PIXELS_PER_STRIP + tl.arange(0, HEIGHT)[None, :]
            samples = tl.load(sample_ptrs, mask=rows < row_count, other=255).to(tl.int32)
            below_ink += tl.sum((samples < ink + step).to(tl.int32), 1)
            below_background += tl.sum((samples < background + step).to(tl.int32), 1)
        ink += tl.where(tl.sum(below_ink, 0).to(tl.int64) * 100 < sample_count * INK_PERCENTILE, step, 0)
        is_below = tl.sum(below_background, 0).to(tl.int64) * 100 < sample_count * BACKGROUND_PERCENTILE
        background += tl.where(is_below, step, 0)
        step = step // 2
    tl.store(levels_ptr + 2 * line, ink.to(tl.float32))
    tl.store(levels_ptr + 2 * line + 1, background.to(tl.float32))


@triton.jit(do_not_specialize=["row_count", "line_count"])
def normalize_contrast_kernel(
    strips_ptr,
    offsets_ptr,
    widths_ptr,
    levels_ptr,
    output_ptr,
    min_contrast,
    row_count,
    line_count,
    BLOCK_M: tl.constexpr,
):
    rows = get_block_indices(tl.program_id(0), BLOCK_M)[:, None]
    lines, positions, widths = locate_rows(offsets_ptr, widths_ptr, rows, line_count)
    background = tl.load(levels_ptr + 2 * lines + 1)
    contrast = tl.maximum(background - tl.load(levels_ptr + 2 * lines), min_contrast)
    gain = tl.div_rn(tl.full(contrast.shape, 1.0, tl.float32), contrast) * 255  # rounds as torch's `255 / contrast`
    indices = tl.arange(0, PIXELS_PER_STRIP)[None, :]
    original = tl.load(strips_ptr + rows * PIXELS_PER_STRIP + indices, mask=rows < row_count, other=255)
    pixels = quantize_pixels(original.to(tl.float32) * gain + (255 - background * gain))
    output = tl.where(positions * STRIP_WIDTH + indices // HEIGHT < widths, pixels, original)
    tl.store(output_ptr + rows * PIXELS_PER_STRIP + indices, output, mask=rows < row_count)

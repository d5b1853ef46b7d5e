"""Triton device functions for packed images: the counterparts of `draws` and `packed_images`."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels import constants

HEIGHT = tl.constexpr(constants.LINE_HEIGHT)
STRIP_WIDTH = tl.constexpr(constants.STRIP_WIDTH)
PIXELS_PER_STRIP = tl.constexpr(constants.PIXELS_PER_STRIP)
HASH_MULTIPLIER = tl.constexpr(constants.HASH_MULTIPLIER)
NOISE_TABLE_ROWS = tl.constexpr(constants.NOISE_TABLE_ROWS)


@triton.jit
def locate_rows(offsets_ptr, widths_ptr, rows, line_count):
    """Return each row's line index, its position in the line, and the line's width, which is 0 for padding rows."""
    lines = tl.zeros_like(rows)
    remaining = line_count
    while remaining > 1:  # binary search for the last line that starts at or before the row
        half = remaining // 2
        lines = tl.where(tl.load(offsets_ptr + lines + half) <= rows, lines + half, lines)
        remaining -= half
    widths = tl.load(widths_ptr + lines, mask=rows < tl.load(offsets_ptr + line_count), other=0)
    return lines, (rows - tl.load(offsets_ptr + lines)).to(tl.int32), widths.to(tl.int32)


@triton.jit
def quantize_pixels(pixels):
    return tl.minimum(tl.maximum(pixels + 0.5, 0.0), 255.0).to(tl.int32).to(tl.uint8)


@triton.jit
def _mix_bits(hashed):
    hashed = hashed * HASH_MULTIPLIER
    return hashed ^ (hashed >> 32)


@triton.jit
def draw_bits(keys, stream_seed, counters):
    hashed = _mix_bits((keys ^ stream_seed).to(tl.uint64))
    return (_mix_bits(_mix_bits(hashed + tl.cast(counters, tl.uint64))) & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def draw_uniform(keys, stream_seed, counters):
    return (draw_bits(keys, stream_seed, counters) >> 7).to(tl.float32) * (1.0 / (1 << 24))


@triton.jit
def draw_signed(keys, stream_seed, counters):
    """Return uniform values in [-1, 1)."""
    return draw_uniform(keys, stream_seed, counters) * 2 - 1


@triton.jit
def draw_value_noise(keys, stream_seed, x, INDEX: tl.constexpr, COUNT: tl.constexpr):
    """Return row INDEX of `draws.draw_value_noise`."""
    knots = x.to(tl.int32)
    fraction = x - knots.to(tl.float32)
    left = draw_signed(keys, stream_seed, knots * COUNT + INDEX)
    right = draw_signed(keys, stream_seed, knots * COUNT + INDEX + COUNT)
    return left + (right - left) * (fraction * fraction * (3 - 2 * fraction))


@triton.jit
def draw_noise_offsets(keys, stream_seed, positions):
    """Return the offset in the noise table of each strip's pixel noise."""
    return draw_bits(keys, stream_seed, positions) % NOISE_TABLE_ROWS * PIXELS_PER_STRIP

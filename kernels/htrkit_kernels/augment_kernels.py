"""The Triton kernels of `augment`, whose reference implementation explains the transforms.

The first kernel draws `parameters` [columns, PARAMETER_COUNT], the second warps the strips into `ink`
[columns, HEIGHT], and the third applies morphology, blur, cutout, tone and noise. A kernel reads only what an earlier
launch wrote.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels import constants
from htrkit_kernels.image_tile_ops import (
    HEIGHT,
    STRIP_WIDTH,
    draw_noise_offsets,
    draw_signed,
    draw_uniform,
    draw_value_noise,
    locate_rows,
    quantize_pixels,
)
from htrkit_kernels.tile_ops import get_block_indices, load_fp32

CENTER_Y = tl.constexpr((constants.LINE_HEIGHT - 1) / 2)
PARAMETER_COUNT = tl.constexpr(constants.AUGMENT_PARAMETER_COUNT)
(
    X,  # the column's coordinate in its line
    WIDTH,  # of the line; 0 if the line is excluded or the column is in a padding row
    OFFSET_X,
    SLANT,
    OFFSET_Y,
    STEP_Y,
    MORPHOLOGY_SIGN,  # 1 dilates, -1 erodes, 0 does neither
    OUTER_TAP,
    FIRST_CUTOUT,  # the center y, followed by the half height, which is 0 outside the rectangle
    _,
    SECOND_CUTOUT,
    _,
    BACKGROUND,
    GAIN,
    BIAS,
    NOISE_SCALE,
    NOISE_OFFSET,
) = map(tl.constexpr, range(constants.AUGMENT_PARAMETER_COUNT))

_SEEDS = [
    f"{name}_seed"
    for name in ("affine", "warps", "elastic", "strokes", "first_cutout", "second_cutout", "tone", "noise")
]


@triton.jit
def _store_warp_parameters(parameter_ptrs, mask, keys, affine_seed, warps_seed, elastic_seed, x, width, strength):
    rotation, shift_y = draw_signed(keys, affine_seed, 0), draw_signed(keys, affine_seed, 1)
    shift_x, scale_x = draw_signed(keys, affine_seed, 2), draw_signed(keys, affine_seed, 3)
    scale_y, shear = draw_signed(keys, affine_seed, 4), draw_signed(keys, affine_seed, 5)
    has_perspective = draw_uniform(keys, warps_seed, 0) < 0.2 * strength
    perspective = tl.where(has_perspective, strength * 0.08 * draw_signed(keys, affine_seed, 6), 0.0)
    elasticity = tl.where(draw_uniform(keys, warps_seed, 1) < 0.2 * strength, strength, 0.0)
    half_width = tl.maximum(width, 1.0) * 0.5
    margin = strength * 0.04 * (scale_x + 1)
    depth = 1 + perspective * (x - half_width) / half_width
    centered_x = ((x - half_width) * (1 + margin) + shift_x * margin * half_width) * (1 + tl.abs(perspective)) / depth
    angle = strength * rotation * tl.minimum(3 / half_width, 0.035)

    noise_x = x / 24
    slant = strength * 0.25 * shear - angle + 0.08 * elasticity * draw_value_noise(keys, elastic_seed, noise_x, 0, 4)
    offset_x = half_width + centered_x + 2 * elasticity * draw_value_noise(keys, elastic_seed, noise_x, 1, 4)
    step_y = (
        1 + strength * (0.02 + 0.08 * scale_y) + 0.05 * elasticity * draw_value_noise(keys, elastic_seed, noise_x, 2, 4)
    )
    offset_y = angle * centered_x + strength * 2.5 * shift_y
    offset_y += 1.5 * elasticity * draw_value_noise(keys, elastic_seed, noise_x, 3, 4)
    tl.store(parameter_ptrs + OFFSET_X, offset_x, mask=mask)
    tl.store(parameter_ptrs + SLANT, slant, mask=mask)
    tl.store(parameter_ptrs + OFFSET_Y, offset_y, mask=mask)
    tl.store(parameter_ptrs + STEP_Y, step_y / depth, mask=mask)


@triton.jit
def _store_cutout_parameters(cutout_ptrs, mask, keys, seed, x, width, strength):
    is_covered = tl.abs(x - draw_uniform(keys, seed, 1) * width) < 3 + 7 * draw_uniform(keys, seed, 3)
    is_covered &= draw_uniform(keys, seed, 0) < 0.15 * strength
    tl.store(cutout_ptrs, draw_uniform(keys, seed, 2) * HEIGHT, mask=mask)
    tl.store(cutout_ptrs + 1, tl.where(is_covered, 4 + 8 * draw_uniform(keys, seed, 4), 0.0), mask=mask)


@triton.jit(do_not_specialize=[*_SEEDS, "line_count", "column_count"])
def draw_parameters_kernel(
    offsets_ptr,
    widths_ptr,
    keys_ptr,
    excluded_ptr,
    levels_ptr,
    parameters_ptr,
    affine_seed,
    warps_seed,
    elastic_seed,
    strokes_seed,
    first_cutout_seed,
    second_cutout_seed,
    tone_seed,
    noise_seed,
    strength,
    line_count,
    column_count,
    BLOCK_M: tl.constexpr,
):
    columns = get_block_indices(tl.program_id(0), BLOCK_M)
    parameter_ptrs, mask = parameters_ptr + columns * PARAMETER_COUNT, columns < column_count
    lines, positions, widths = locate_rows(offsets_ptr, widths_ptr, columns // STRIP_WIDTH, line_count)
    if excluded_ptr is not None:
        widths = tl.where(tl.load(excluded_ptr + lines) != 0, 0, widths)
    keys = tl.load(keys_ptr + lines)
    strip_x = (columns % STRIP_WIDTH).to(tl.int32)
    x, width = (positions * STRIP_WIDTH + strip_x).to(tl.float32), widths.to(tl.float32)
    tl.store(parameter_ptrs + X, x, mask=mask)
    tl.store(parameter_ptrs + WIDTH, width, mask=mask)
    _store_warp_parameters(parameter_ptrs, mask, keys, affine_seed, warps_seed, elastic_seed, x, width, strength)

    morphology_draw = draw_uniform(keys, strokes_seed, 0)
    sign = tl.where(tl.abs(morphology_draw - 0.5) < 0.1 * strength, tl.where(morphology_draw < 0.5, 1.0, -1.0), 0.0)
    sigma = 0.3 + 0.6 * strength * draw_uniform(keys, strokes_seed, 2)
    outer_tap = tl.where(draw_uniform(keys, strokes_seed, 1) < 0.5, tl.exp(-0.5 / (sigma * sigma)), 0.0)
    tl.store(parameter_ptrs + MORPHOLOGY_SIGN, sign, mask=mask)
    tl.store(parameter_ptrs + OUTER_TAP, outer_tap / (1 + 2 * outer_tap), mask=mask)

    _store_cutout_parameters(parameter_ptrs + FIRST_CUTOUT, mask, keys, first_cutout_seed, x, width, strength)
    _store_cutout_parameters(parameter_ptrs + SECOND_CUTOUT, mask, keys, second_cutout_seed, x, width, strength)
    tl.store(parameter_ptrs + BACKGROUND, 255 - tl.load(levels_ptr + 2 * lines + 1), mask=mask)

    tl.store(parameter_ptrs + GAIN, -1 - strength * 0.2 * draw_signed(keys, tone_seed, 0), mask=mask)
    tl.store(parameter_ptrs + BIAS, 255 + strength * 16 * draw_signed(keys, tone_seed, 1), mask=mask)
    tl.store(parameter_ptrs + NOISE_SCALE, strength * 6 * draw_uniform(keys, tone_seed, 2), mask=mask)
    noise_offsets = draw_noise_offsets(keys, noise_seed, positions) + strip_x * HEIGHT
    tl.store(parameter_ptrs + NOISE_OFFSET, noise_offsets.to(tl.float32), mask=mask)


@triton.jit
def _locate_columns(parameters_ptr, column_count, BLOCK_M: tl.constexpr):
    """Return this program's column indices, their parameter pointers, x and line width, each [BLOCK_M, 1]."""
    columns = get_block_indices(tl.program_id(0), BLOCK_M)[:, None]
    parameter_ptrs, mask = parameters_ptr + columns * PARAMETER_COUNT, columns < column_count
    x, width = load_fp32(parameter_ptrs + X, mask), load_fp32(parameter_ptrs + WIDTH, mask)
    return columns, parameter_ptrs, x.to(tl.int32), width.to(tl.int32)


@triton.jit
def _interpolate_column(line_ptrs, x, y, fraction_y, width, mask):
    """Return the ink at (x, y + fraction_y), which is 0 outside the line."""
    mask &= (x >= 0) & (x < width)
    pixel_ptrs = line_ptrs + (x * HEIGHT + y)
    upper = tl.load(pixel_ptrs, mask=mask & (y >= 0) & (y < HEIGHT), other=255).to(tl.float32)
    lower = tl.load(pixel_ptrs + 1, mask=mask & (y >= -1) & (y < HEIGHT - 1), other=255).to(tl.float32)
    return 255 - (upper + (lower - upper) * fraction_y)


@triton.jit(do_not_specialize=["column_count"])
def warp_kernel(strips_ptr, parameters_ptr, ink_ptr, column_count, BLOCK_M: tl.constexpr):
    columns, parameter_ptrs, x, width = _locate_columns(parameters_ptr, column_count, BLOCK_M)
    y, mask = tl.arange(0, HEIGHT)[None, :], x < width
    centered_y = y.to(tl.float32) - CENTER_Y
    source_x = load_fp32(parameter_ptrs + OFFSET_X, mask) + load_fp32(parameter_ptrs + SLANT, mask) * centered_y
    source_y = load_fp32(parameter_ptrs + OFFSET_Y, mask) + load_fp32(parameter_ptrs + STEP_Y, mask) * centered_y
    source_y += CENTER_Y
    floor_x, floor_y = tl.floor(source_x), tl.floor(source_y)
    left_x, upper_y, fraction_y = floor_x.to(tl.int32), floor_y.to(tl.int32), source_y - floor_y
    line_ptrs, pixel_mask = strips_ptr + (columns - x) * HEIGHT, tl.broadcast_to(mask, (BLOCK_M, HEIGHT))
    left = _interpolate_column(line_ptrs, left_x, upper_y, fraction_y, width, pixel_mask)
    right = _interpolate_column(line_ptrs, left_x + 1, upper_y, fraction_y, width, pixel_mask)
    tl.store(ink_ptr + columns * HEIGHT + y, left + (right - left) * (source_x - floor_x), mask=mask)


@triton.jit
def _load_after_morphology(line_ptrs, x, y, sign, mask):
    pixel_ptrs = line_ptrs + (x * HEIGHT + y)
    ink = load_fp32(pixel_ptrs, mask)
    left, up, neighbor_mask = tl.where(x > 0, HEIGHT, 0), tl.where(y > 0, 1, 0), mask & (sign != 0)
    dilated = tl.maximum(ink * sign, load_fp32(pixel_ptrs - left, neighbor_mask) * sign)
    dilated = tl.maximum(dilated, load_fp32(pixel_ptrs - up, neighbor_mask) * sign)
    dilated = tl.maximum(dilated, load_fp32(pixel_ptrs - left - up, neighbor_mask) * sign)
    return tl.where(sign != 0, dilated * sign, ink)


@triton.jit
def _blur_horizontally(line_ptrs, x, y, width, sign, outer_tap, mask):
    neighbor_mask = mask & (outer_tap > 0)
    left = _load_after_morphology(line_ptrs, tl.maximum(x - 1, 0), y, sign, neighbor_mask)
    right = _load_after_morphology(line_ptrs, tl.minimum(x + 1, width - 1), y, sign, neighbor_mask)
    return _load_after_morphology(line_ptrs, x, y, sign, mask) * (1 - 2 * outer_tap) + (left + right) * outer_tap


@triton.jit
def _is_in_cutout(cutout_ptrs, y, mask):
    return tl.abs(y.to(tl.float32) - load_fp32(cutout_ptrs, mask)) < load_fp32(cutout_ptrs + 1, mask)


@triton.jit(do_not_specialize=["column_count"])
def filter_kernel(
    strips_ptr, ink_ptr, parameters_ptr, noise_table_ptr, output_ptr, column_count, BLOCK_M: tl.constexpr
):
    columns, parameter_ptrs, x, width = _locate_columns(parameters_ptr, column_count, BLOCK_M)
    y, mask = tl.arange(0, HEIGHT)[None, :], x < width
    line_ptrs = ink_ptr + (columns - x) * HEIGHT
    sign, outer_tap = load_fp32(parameter_ptrs + MORPHOLOGY_SIGN, mask), load_fp32(parameter_ptrs + OUTER_TAP, mask)
    ink = _blur_horizontally(line_ptrs, x, y, width, sign, outer_tap, mask)
    is_blurred = mask & (outer_tap > 0) & (y > 0) & (y < HEIGHT - 1)
    upper = _blur_horizontally(line_ptrs, x, y - 1, width, sign, outer_tap, is_blurred)
    lower = _blur_horizontally(line_ptrs, x, y + 1, width, sign, outer_tap, is_blurred)
    ink = tl.where(is_blurred, ink * (1 - 2 * outer_tap) + (upper + lower) * outer_tap, ink)

    is_filled = _is_in_cutout(parameter_ptrs + FIRST_CUTOUT, y, mask)
    is_filled |= _is_in_cutout(parameter_ptrs + SECOND_CUTOUT, y, mask)
    ink = tl.where(is_filled, load_fp32(parameter_ptrs + BACKGROUND, mask), ink)
    pixels = ink * load_fp32(parameter_ptrs + GAIN, mask) + load_fp32(parameter_ptrs + BIAS, mask)
    noise = load_fp32(noise_table_ptr + load_fp32(parameter_ptrs + NOISE_OFFSET, mask).to(tl.int32) + y, mask)
    pixels += noise * load_fp32(parameter_ptrs + NOISE_SCALE, mask)
    original = tl.load(strips_ptr + columns * HEIGHT + y, mask=columns < column_count, other=255)
    output = tl.where(mask, quantize_pixels(pixels), original)
    tl.store(output_ptr + columns * HEIGHT + y, output, mask=columns < column_count)

"""Contrast normalization of each line, from the percentiles of its gray levels."""

import torch
from torch import Tensor

from htrkit_kernels.constants import BACKGROUND_PERCENTILE, INK_PERCENTILE, LINE_HEIGHT
from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, register_op, select_tile
from htrkit_kernels.packed_images import PackedImages, compute_column_mask, get_kernel_inputs, replace_pixels


def normalize_contrast(images: PackedImages, min_contrast: int) -> Tensor:
    """Return the strips with each line's background white and its ink black, at a gain up to 255 / `min_contrast`."""
    use_kernel = should_use_kernel("normalize_contrast", images.strips)
    return (compute_fused if use_kernel else compute_reference)(images, min_contrast)


def compute_reference(images: PackedImages, min_contrast: int, dtype: torch.dtype = torch.float32) -> Tensor:
    ink, background = estimate_gray_levels(images).to(dtype)[:, images.packing.line, None]
    gain = 255 / (background - ink).clamp(min=min_contrast)
    return replace_pixels(images, images.strips.to(dtype).mul_(gain).add_(255 - background * gain))


def estimate_gray_levels(images: PackedImages) -> Tensor:
    """Return int64 [2, lines]: each line's ink level and background level."""
    packing = images.packing
    samples = images.strips[:, :LINE_HEIGHT]  # the first column of each strip
    is_valid = compute_column_mask(images)[:, :1].expand_as(samples)
    histograms = torch.zeros(packing.lines * 256, dtype=torch.int32, device=samples.device)
    histograms.scatter_add_(0, (packing.line[:, None] * 256 + samples).flatten(), is_valid.int().flatten())
    cumulative = histograms.view(-1, 256).cumsum(1)
    percentiles = (INK_PERCENTILE, BACKGROUND_PERCENTILE)
    return torch.stack([(cumulative * 100 < cumulative[:, -1:] * percentile).sum(1) for percentile in percentiles])


def compute_fused(images: PackedImages, min_contrast: int) -> Tensor:
    return _launch_forward(*get_kernel_inputs(images)[:3], min_contrast)


def launch_gray_levels(strips: Tensor, offsets: Tensor, widths: Tensor) -> Tensor:
    """Return fp32 [lines, 2]: each line's ink level and background level."""
    levels = strips.new_empty(widths.shape[0], 2, dtype=torch.float32)
    tile = select_tile(strips, TileConfig(128, num_warps=8), TileConfig(256))
    arguments = (strips, offsets, widths, levels, tile.block_m)
    launch_kernel("normalize_contrast_kernels.gray_levels_kernel", (widths.shape[0],), tile, *arguments)
    return levels


@register_op("normalize_contrast")
def _launch_forward(strips: Tensor, offsets: Tensor, widths: Tensor, min_contrast: int) -> Tensor:
    output, row_count = strips.new_empty(strips.shape), strips.shape[0]
    # Without fused multiply-adds, ties round as in the reference, so a model reads the same pixels on every device.
    tile = select_tile(strips, TileConfig(8, enable_fp_fusion=False), TileConfig(2048))
    tensors = (strips, offsets, widths, launch_gray_levels(strips, offsets, widths), output)
    scalars = (float(min_contrast), row_count, widths.shape[0], tile.block_m)
    grid = (ceil_div(row_count, tile.block_m),)
    launch_kernel("normalize_contrast_kernels.normalize_contrast_kernel", grid, tile, *tensors, *scalars)
    return output

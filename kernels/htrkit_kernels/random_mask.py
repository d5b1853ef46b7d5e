"""A uniformly random mask with an exact count in each line."""

import torch
from torch import Tensor

from htrkit_kernels import draws
from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, register_op, select_tile
from htrkit_kernels.packed_images import PackedImages

_COUNT_EPSILON = 1e-6  # keeps a product such as 0.29 * 100 from being rounded down to 28
_FRACTION_BITS = 40  # Triton passes floats as fp32, which is too coarse for `ratio`, so it is passed in fixed point


def random_mask(images: PackedImages, ratio: float) -> Tensor:
    """Return bool [rows] that masks `ratio` of each line's strips, rounded down so that at least one is visible."""
    return (compute_fused if should_use_kernel("random_mask", images.strips) else compute_reference)(images, ratio)


def compute_reference(images: PackedImages, ratio: float) -> Tensor:
    packing = images.packing
    sort_keys = torch.where(packing.valid, packing.line << 31 | draws.draw_strip_bits(images, "mask"), 1 << 62)
    order = sort_keys.argsort(stable=True)
    masked_counts = (packing.lengths.double() * ratio + _COUNT_EPSILON).long()
    # Sorting permutes each line within its own rows, so a row's position is the rank of the strip sorted into it.
    sorted_mask = packing.valid & (packing.positions < masked_counts[packing.line])
    return torch.zeros_like(sorted_mask).scatter(0, order, sorted_mask)


def compute_fused(images: PackedImages, ratio: float) -> Tensor:
    packing = images.packing
    return _launch_forward(packing.offsets.contiguous(), images.keys.contiguous(), packing.rows, packing.longest, ratio)


@register_op("random_mask")
def _launch_forward(offsets: Tensor, keys: Tensor, row_count: int, max_length: int, ratio: float) -> Tensor:
    masked = offsets.new_zeros(row_count, dtype=torch.bool)  # the kernel skips padding rows
    tile = select_tile(offsets, TileConfig(32, 32), TileConfig(256, 256))
    fixed_point = [round(value * 2**_FRACTION_BITS) for value in (ratio, _COUNT_EPSILON)]
    scalars = (draws.get_stream_seed("mask"), *fixed_point, _FRACTION_BITS, tile.block_m, tile.block_n)
    grid = keys.shape[0], ceil_div(max_length, tile.block_m)
    launch_kernel("random_mask_kernels.random_mask_kernel", grid, tile, offsets, keys, masked, *scalars)
    return masked

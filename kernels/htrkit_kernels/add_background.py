"""Random backgrounds for rendered lines."""

import torch
from torch import Tensor

from htrkit_kernels import draws
from htrkit_kernels.constants import LINE_HEIGHT, STRIP_WIDTH
from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, register_op, select_tile
from htrkit_kernels.packed_images import PackedImages, get_kernel_inputs, replace_pixels


def add_background(images: PackedImages, line_mask: Tensor) -> Tensor:
    """Return the strips with the lines of `line_mask` on a random background, with stains, ink fading and noise."""
    use_kernel = should_use_kernel("add_background", images.strips)
    return (compute_fused if use_kernel else compute_reference)(images, line_mask)


def compute_reference(images: PackedImages, line_mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    line = images.packing.line
    shade, ink_level, stain, fade, noise = draws.draw_per_line(images, "paper", 5).to(dtype)[:, line]
    variation = draws.draw_value_noise(images.keys[line], "stains", images.packing.positions.to(dtype) / 24, 3)
    background = 255 - 85 * shade**1.5 + 10 * stain * variation[0]
    ink_contrast = (background - 100 * ink_level**1.5) * (1 - 0.15 * fade * (1 + variation[1]))
    y = torch.linspace(-1, 1, LINE_HEIGHT, device=line.device, dtype=dtype).repeat(STRIP_WIDTH)
    pixels = ((8 * stain * variation[2])[:, None] * y).add_(background[:, None])
    pixels.addcmul_((~images.strips).to(dtype), ink_contrast[:, None], value=-1 / 255)
    pixels.addcmul_(draws.draw_pixel_noise(images, "grain"), (1 + 6 * noise**2)[:, None])
    return replace_pixels(images, pixels, line_mask)


def compute_fused(images: PackedImages, line_mask: Tensor) -> Tensor:
    noise_table = draws.get_noise_table(images.strips.device)
    return _launch_forward(*get_kernel_inputs(images), line_mask.contiguous(), noise_table)


@register_op("add_background")
def _launch_forward(
    strips: Tensor, offsets: Tensor, widths: Tensor, keys: Tensor, line_mask: Tensor, noise_table: Tensor
) -> Tensor:
    output, row_count = strips.new_empty(strips.shape), strips.shape[0]
    tile = select_tile(strips, TileConfig(8), TileConfig(2048))
    tensors = (strips, offsets, widths, keys, line_mask, noise_table, output)
    scalars = (*map(draws.get_stream_seed, ("paper", "stains", "grain")), row_count, keys.shape[0], tile.block_m)
    grid = (ceil_div(row_count, tile.block_m),)
    launch_kernel("add_background_kernels.add_background_kernel", grid, tile, *tensors, *scalars)
    return output

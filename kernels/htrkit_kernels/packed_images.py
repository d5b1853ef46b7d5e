"""Line images as packed strips: the input of the preprocessing, augmentation and masking ops."""

from dataclasses import dataclass

import torch
from torch import Tensor

from htrkit_kernels.constants import LINE_HEIGHT, STRIP_WIDTH
from htrkit_kernels.packing import Packing


@dataclass(frozen=True)
class PackedImages:
    strips: Tensor  # uint8 [rows, PIXELS_PER_STRIP], each four columns of 64 pixels; padding is white
    packing: Packing  # the positions of each line are 0, 1, 2, …
    widths: Tensor  # int64 [lines], in pixels, without padding
    keys: Tensor  # int64 [lines]: the seed of every random draw for a line


def get_kernel_inputs(images: PackedImages) -> tuple[Tensor, ...]:
    """Return the contiguous strips, offsets, widths and keys."""
    return tuple(tensor.contiguous() for tensor in (images.strips, images.packing.offsets, images.widths, images.keys))


def replace_pixels(images: PackedImages, pixels: Tensor, line_mask: Tensor | None = None) -> Tensor:
    """Return the strips with `pixels` in the lines of `line_mask` (default: all), except padding. Modifies `pixels`."""
    column_mask = compute_column_mask(images)
    if line_mask is not None:
        column_mask = column_mask & line_mask[images.packing.line, None]
    # Converting through int32 and selecting with a bitmask are vectorized on a CPU; the direct forms are not.
    quantized = pixels.add_(0.5).clamp_(0, 255).int().to(torch.uint8).view(-1, LINE_HEIGHT)
    bitmask = column_mask.view(-1, 1).to(torch.uint8) * 255
    original = images.strips.view(-1, LINE_HEIGHT)
    return quantized.bitwise_xor_(original).bitwise_and_(bitmask).bitwise_xor_(original).view_as(images.strips)


def compute_column_positions(images: PackedImages) -> Tensor:
    """Return [rows, STRIP_WIDTH]: each column's x coordinate in its line."""
    return images.packing.positions[:, None] * STRIP_WIDTH + torch.arange(STRIP_WIDTH, device=images.strips.device)


def compute_column_mask(images: PackedImages) -> Tensor:
    """Return bool [rows, STRIP_WIDTH]: true for the columns of a line, false for padding."""
    packing = images.packing
    return (compute_column_positions(images) < images.widths[packing.line, None]) & packing.valid[:, None]

"""The `augment` custom op: buffers and kernel launches."""

import torch
from torch import Tensor

from htrkit_kernels.constants import AUGMENT_PARAMETER_COUNT, LINE_HEIGHT, STRIP_WIDTH
from htrkit_kernels.draws import get_stream_seed
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, register_op, select_tile
from htrkit_kernels.normalize_contrast import launch_gray_levels

_SUBSTREAMS = ("affine", "warps", "elastic", "strokes", "cutout 0", "cutout 1", "tone", "noise")


@register_op("augment")
def launch_forward(
    strips: Tensor,
    offsets: Tensor,
    widths: Tensor,
    keys: Tensor,
    excluded: Tensor | None,
    noise_table: Tensor,
    strength: float,
    stream: str,
) -> Tensor:
    column_count = strips.shape[0] * STRIP_WIDTH
    parameters = strips.new_empty(column_count, AUGMENT_PARAMETER_COUNT, dtype=torch.float32)
    ink = strips.new_empty(column_count, LINE_HEIGHT, dtype=torch.float32)
    output = strips.new_empty(strips.shape)

    def launch_on_columns(kernel_name: str, gpu_tile: TileConfig, *arguments: object) -> None:
        tile = select_tile(strips, gpu_tile, TileConfig(2048))
        grid = (ceil_div(column_count, tile.block_m),)
        launch_kernel(f"augment_kernels.{kernel_name}", grid, tile, *arguments, column_count, tile.block_m)

    tensors = (offsets, widths, keys, excluded, launch_gray_levels(strips, offsets, widths), parameters)
    seeds = [get_stream_seed(f"{stream} {substream}") for substream in _SUBSTREAMS]
    launch_on_columns("draw_parameters_kernel", TileConfig(128), *tensors, *seeds, float(strength), keys.shape[0])
    launch_on_columns("warp_kernel", TileConfig(8), strips, parameters, ink)
    launch_on_columns("filter_kernel", TileConfig(4, max_registers=128), strips, ink, parameters, noise_table, output)
    return output

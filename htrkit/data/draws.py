"""Counter-based random numbers for objectives. The kernels draw the same values, so `htrkit_kernels` defines them."""

from htrkit_kernels.draws import (
    draw_bits,
    draw_per_line,
    draw_pixel_noise,
    draw_strip_bits,
    draw_uniform,
    draw_value_noise,
)

__all__ = ["draw_bits", "draw_per_line", "draw_pixel_noise", "draw_strip_bits", "draw_uniform", "draw_value_noise"]

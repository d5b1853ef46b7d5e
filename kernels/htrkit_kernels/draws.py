"""Counter-based random numbers: a pure function of a line's key, a stream name and a counter.

There is no generator state to checkpoint, to partition among ranks or to advance inside a CUDA graph, so a line's
masks and augmentation do not depend on its batch or rank.
"""

import zlib
from functools import cache

import torch
from torch import Tensor

from htrkit_kernels.constants import HASH_MULTIPLIER, NOISE_TABLE_ROWS, PIXELS_PER_STRIP
from htrkit_kernels.packed_images import PackedImages


def get_stream_seed(stream: str) -> int:
    return zlib.crc32(stream.encode()) << 24


def draw_bits(keys: Tensor, stream: str, counters: Tensor) -> Tensor:
    """Return 31 random bits per (key, counter) pair, from a multiply-xorshift hash that relies on int64 overflow."""
    hashed = keys ^ get_stream_seed(stream)
    for addend in (0, counters, 0):
        hashed = (hashed + addend) * HASH_MULTIPLIER
        hashed = hashed ^ ((hashed >> 32) & 0xFFFFFFFF)
    return hashed & 0x7FFFFFFF


def draw_uniform(keys: Tensor, stream: str, counters: Tensor) -> Tensor:
    """Return fp32 values in [0, 1)."""
    return (draw_bits(keys, stream, counters) >> 7).float() / (1 << 24)


def draw_per_line(batch: PackedImages, stream: str, count: int) -> Tensor:
    """Return uniform values [count, lines] in [0, 1)."""
    return draw_uniform(batch.keys, stream, torch.arange(count, device=batch.keys.device)[:, None])


def draw_strip_bits(batch: PackedImages, stream: str) -> Tensor:
    """Return 31 random bits per row."""
    return draw_bits(batch.keys[batch.packing.line], stream, batch.packing.positions)


def draw_value_noise(keys: Tensor, stream: str, x: Tensor, count: int) -> Tensor:
    """Return [count, len(x)] in [-1, 1]: smoothstep interpolation between random knots at the integers."""
    knots = x.long() * count + torch.arange(count, device=x.device)[:, None]
    fraction = x.frac()
    weight = fraction * fraction * (3 - 2 * fraction)
    left, right = (draw_uniform(keys, stream, knots + offset).to(x.dtype) for offset in (0, count))
    return torch.lerp(left, right, weight) * 2 - 1


def draw_pixel_noise(batch: PackedImages, stream: str) -> Tensor:
    """Return standard normal [rows, PIXELS_PER_STRIP] from a table. Hashing each pixel would be too slow."""
    return get_noise_table(batch.strips.device).index_select(0, draw_strip_bits(batch, stream) % NOISE_TABLE_ROWS)


@cache
def get_noise_table(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(NOISE_TABLE_ROWS, PIXELS_PER_STRIP, generator=torch.Generator().manual_seed(0)).to(device)

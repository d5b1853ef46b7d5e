from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.kernels.case import BenchmarkCase, MinimumCost, ProblemSize, make_baselines
from htrkit_kernels.constants import INK_SCALE, PIXELS_PER_STRIP
from htrkit_kernels.sample_inputs import make_strip_embed_inputs


def compute_eager(strips, weight, bias, index, masked, mask_token):
    ink = (255 - strips.float()) * INK_SCALE
    tokens = F.linear((ink if index is None else ink[index]).to(weight.dtype), weight) + bias
    return tokens if masked is None else torch.where(masked[:, None], mask_token, tokens)


def generate_cases(size: ProblemSize) -> Iterator[BenchmarkCase]:
    variants = (("visible quarter", size.row_count // 4, True), ("mask token", size.row_count, False))
    for name, row_count, has_index in variants:
        _, weight, *_ = inputs = make_strip_embed_inputs(size.dtype, row_count, size.width, has_index, not has_index)
        bytes_moved = row_count * (PIXELS_PER_STRIP + 4 * size.width) + weight.nbytes
        cost = MinimumCost(bytes_moved, 2 * row_count * PIXELS_PER_STRIP * size.width)
        yield BenchmarkCase(f"{name}, {row_count} × {size.width}", inputs, make_baselines(compute_eager), cost, cost)

from collections.abc import Iterator

import torch.nn.functional as F

from benchmarks.kernels.case import BenchmarkCase, MinimumCost, ProblemSize, make_baselines
from htrkit_kernels.constants import NORM_EPSILON
from htrkit_kernels.sample_inputs import make_residual_norm_inputs


def compute_eager(stream, branch, scale, weight, bias):
    stream = stream + scale * branch
    return stream, F.layer_norm(stream, weight.shape, weight, bias, NORM_EPSILON).to(branch.dtype)


def generate_cases(size: ProblemSize) -> Iterator[BenchmarkCase]:
    stream, branch, *_ = inputs = make_residual_norm_inputs(size.dtype, size.row_count, size.width)
    input_bytes = stream.nbytes + branch.nbytes
    costs = MinimumCost(2 * input_bytes), MinimumCost(3 * input_bytes)
    yield BenchmarkCase(f"{size.row_count} × {size.width}", inputs, make_baselines(compute_eager), *costs)

"""The reference implementation is also the eager baseline."""

from collections.abc import Iterator

from benchmarks.kernels.case import BenchmarkCase, MinimumCost, ProblemSize, make_baselines
from htrkit_kernels.sample_inputs import make_swiglu_inputs
from htrkit_kernels.swiglu import compute_reference


def generate_cases(size: ProblemSize) -> Iterator[BenchmarkCase]:
    output_width = size.width * 8 // 3 // 16 * 16
    inputs = make_swiglu_inputs(size.dtype, size.row_count, output_width)
    output_bytes = inputs[0].nbytes / 2
    costs = MinimumCost(3 * output_bytes), MinimumCost(5 * output_bytes)
    yield BenchmarkCase(f"{size.row_count} × {output_width}", inputs, make_baselines(compute_reference), *costs)

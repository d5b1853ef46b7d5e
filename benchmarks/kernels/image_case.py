"""The benchmark case of the ops on packed images. Their reference implementations are the eager baselines."""

from collections.abc import Iterator

from benchmarks.kernels.case import BenchmarkCase, MinimumCost, ProblemSize
from htrkit_kernels.sample_inputs import INPUT_FACTORIES


def generate_image_cases(op: str, size: ProblemSize, bytes_per_strip: int = 512) -> Iterator[BenchmarkCase]:
    inputs = INPUT_FACTORIES[op](size.dtype, widths=[1024] * size.line_count)
    yield BenchmarkCase(f"{size.row_count} strips", inputs, (), MinimumCost(size.row_count * bytes_per_strip), None)

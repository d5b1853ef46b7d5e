from collections.abc import Iterator

from benchmarks.kernels.case import BenchmarkCase, MinimumCost, ProblemSize, make_baselines
from htrkit_kernels.sample_inputs import make_masked_loss_inputs


def compute_eager(prediction, strips, masked, squared):
    error = prediction.float() - strips.float() / 255
    return ((error.square() if squared else error.abs()).mean(1) * masked).sum()


def generate_cases(size: ProblemSize) -> Iterator[BenchmarkCase]:
    prediction, strips, masked, _ = inputs = make_masked_loss_inputs(size.dtype, size.row_count)
    bytes_read = (prediction.nbytes + strips.nbytes) * masked.float().mean().item()
    costs = MinimumCost(bytes_read), MinimumCost(prediction.nbytes)
    yield BenchmarkCase(f"{size.row_count} strips", inputs, make_baselines(compute_eager), *costs)

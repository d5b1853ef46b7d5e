"""The strongest baseline is the reference implementation, which calls torch's fused AdamW."""

from collections.abc import Iterator

from benchmarks.kernels.case import BenchmarkCase, MinimumCost, ProblemSize, make_baselines
from htrkit_kernels.constants import ADAM_EPSILON
from htrkit_kernels.sample_inputs import make_adamw_step_inputs


def compute_eager(buffers, rate, step, divisor, momentum, betas, weight_decay):
    grads = buffers.grads / divisor
    buffers.mean.lerp_(grads, 1 - betas[0])
    buffers.variance.mul_(betas[1]).addcmul_(grads, grads, value=1 - betas[1])
    denominator = (buffers.variance / (1 - betas[1] ** step)).sqrt_().add_(ADAM_EPSILON)
    buffers.weights.mul_(1 - rate * weight_decay)
    buffers.weights.addcdiv_(buffers.mean * (-rate / (1 - betas[0] ** step)), denominator)
    buffers.grads.zero_()
    buffers.ema.lerp_(buffers.weights, 1 - momentum)
    if buffers.weights_copy is not None:
        buffers.weights_copy.copy_(buffers.weights)
        buffers.ema_copy.copy_(buffers.ema)


def generate_cases(size: ProblemSize) -> Iterator[BenchmarkCase]:
    parameter_count = 4 * 12 * size.width**2  # four transformer blocks
    buffers, *_ = inputs = make_adamw_step_inputs(size.dtype, parameter_count, has_ema=True)
    cost = MinimumCost(parameter_count * (5 * 2 * 4 + (0 if buffers.weights_copy is None else 2 * 2)))
    yield BenchmarkCase(f"{parameter_count / 1e6:.1f}M with EMA", inputs, make_baselines(compute_eager), cost, None)

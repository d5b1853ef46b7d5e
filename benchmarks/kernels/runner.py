"""Measure one implementation on one benchmark case."""

from dataclasses import dataclass

import torch

from benchmarks import measure
from benchmarks.kernels.case import BenchmarkCase, Implementation
from htrkit_kernels.sample_inputs import copy_inputs
from htrkit_kernels.validation import get_differentiable_inputs
from htrkit_kernels.validation_cache import describe_error


@dataclass(frozen=True)
class BenchmarkResult:
    """The field names are the keys of the `--json` output."""

    op: str
    case: str
    contender: str  # the implementation's name
    forward_ms: float | None = None
    backward_ms: float | None = None
    peak_bytes: int | None = None
    share_of_limit: float | None = None  # roofline utilization
    failure: str | None = None


def run_benchmark(
    op: str, case: BenchmarkCase, implementation: Implementation, device: torch.device, limits: measure.HardwareLimits
) -> BenchmarkResult:
    try:
        forward_seconds, backward_seconds, peak_bytes = _measure_implementation(case, implementation, device)
    except Exception as error:
        return BenchmarkResult(op, case.name, implementation.name, failure=describe_error(error))
    utilization = sum(
        limits.compute_utilization(forward_seconds + backward_seconds, cost.flops, cost.bytes_moved)
        for cost in (case.forward_cost, case.backward_cost)
        if cost
    )
    forward_ms, backward_ms = forward_seconds * 1e3, backward_seconds * 1e3 or None
    return BenchmarkResult(op, case.name, implementation.name, forward_ms, backward_ms, peak_bytes, utilization)


def _measure_implementation(
    case: BenchmarkCase, implementation: Implementation, device: torch.device
) -> tuple[float, float, int]:
    """Return the forward time and the backward time in seconds, and the peak memory in bytes."""
    inputs = implementation.convert_inputs(*copy_inputs(case.inputs, device))
    function = implementation.function
    if implementation.is_compiled:
        torch.compiler.reset()  # otherwise the recompilation limit is reached and torch falls back to eager mode
        function = torch.compile(function, dynamic=False)
    outputs: list[torch.Tensor] = []

    def run_forward() -> None:
        outputs.clear()
        result = function(*inputs)
        results = [result] if isinstance(result, torch.Tensor) else result or ()
        outputs.extend(output for output in results if output.requires_grad)

    def run_backward() -> None:
        if outputs:
            torch.autograd.grad(outputs, get_differentiable_inputs(inputs), output_grads)

    forward_seconds = measure.measure_seconds(run_forward, device, device_only=True)
    output_grads = [torch.randn_like(output) for output in outputs]
    backward_seconds = 0.0
    if outputs:
        backward_seconds = measure.measure_seconds(run_backward, device, prepare=run_forward, device_only=True)
    outputs.clear()
    peak_bytes = measure.measure_peak_bytes(lambda: (run_forward(), run_backward()), device)
    return forward_seconds, backward_seconds, peak_bytes

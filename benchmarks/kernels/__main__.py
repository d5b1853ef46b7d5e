"""Time each op against its baselines. Triton kernels are timed only on a GPU, never in the interpreter."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.kernels.case import Implementation, ProblemSize
from benchmarks.kernels.runner import BenchmarkResult, run_benchmark
from htrkit_kernels.dispatch import OPS
from htrkit_kernels.validation import get_op_module

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    add_argument = parser.add_argument
    add_argument("--op", action="append", choices=OPS, help="benchmark only this op; may be repeated")
    add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add_argument("--precision", choices=PRECISIONS, help="default: bf16 on a GPU, fp32 on a CPU")
    add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="include torch.compile baselines (default: GPU only)"
    )
    add_argument("--minutes", type=float, default=3, help="deadline for starting a torch.compile baseline (default: 3)")
    return parser.parse_args(argv)


def run_benchmarks(
    options: argparse.Namespace, size: ProblemSize, limits: measure.HardwareLimits, deadline: float
) -> list[BenchmarkResult]:
    is_gpu = options.device.type == "cuda"
    include_compiled = is_gpu if options.compile is None else options.compile
    jobs = []
    for op in options.op or OPS:
        op_module = get_op_module(op)
        implementations = [Implementation("triton", op_module.compute_fused)] if is_gpu else []
        implementations.append(Implementation("reference", op_module.compute_reference))
        for case in import_module(f"benchmarks.kernels.{op}").generate_cases(size):
            for implementation in (*implementations, *case.baselines):
                if include_compiled or not implementation.is_compiled:
                    jobs.append((op, case, implementation))
    results = {}
    # Compiled baselines run last, so that only they can miss the deadline.
    for index, (op, case, implementation) in sorted(enumerate(jobs), key=lambda item: item[1][2].is_compiled):
        if implementation.is_compiled and time.monotonic() > deadline:
            failure_reason = "deadline exceeded; increase --minutes"
            results[index] = BenchmarkResult(op, case.name, implementation.name, failure=failure_reason)
        else:
            results[index] = run_benchmark(op, case, implementation, options.device, limits)
    return [results[index] for index in sorted(results)]


def format_table(results: list[BenchmarkResult]) -> str:
    lines = [f"  {'':<14}{'forward ms':>12}{'backward ms':>13}{'peak MB':>10}{'utilization':>13}"]
    title = ""
    for result in results:
        if title != (title := f"{result.op}: {result.case}"):
            lines.append(title)
        if result.failure:
            cells = f"  failed: {result.failure}"
        else:
            backward_cell = f"{result.backward_ms:.3f}" if result.backward_ms else "-"
            cells = f"{result.forward_ms:>12.3f}{backward_cell:>13}"
            cells += f"{result.peak_bytes / 1e6:>10.1f}{result.share_of_limit:>13.0%}"
        lines.append(f"  {result.contender:<14}{cells}")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    """Return exit status 1 if a kernel or a reference implementation failed. A baseline failure is only printed."""
    options = parse_arguments(argv)
    deadline = time.monotonic() + 60 * options.minutes
    is_gpu = options.device.type == "cuda"
    precision = options.precision or ("bf16" if is_gpu else "fp32")
    size = ProblemSize(PRECISIONS[precision], *((32, 768) if is_gpu else (8, 256)))
    limits = measure.measure_hardware_limits(options.device, size.dtype)
    environment = {**measure.describe_hardware(options.device), "precision": precision}
    print(", ".join(f"{key} {value}" for key, value in environment.items()))
    print(f"limits: {limits.flops / 1e9:,.0f} GFLOP/s, {limits.bandwidth / 1e9:,.0f} GB/s", flush=True)
    results = run_benchmarks(options, size, limits, deadline)
    print(format_table(results))
    if options.json:
        report = {**environment, "limits": asdict(limits), "results": [asdict(result) for result in results]}
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(report, indent=1))
    return int(any(result.failure for result in results if result.contender in ("triton", "reference")))


if __name__ == "__main__":
    sys.exit(main())

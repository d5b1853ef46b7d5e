"""Measure time, peak memory and the hardware's throughput limits, on a CPU or a CUDA GPU."""

import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

_CACHE_FLUSH_BYTES = 1 << 28  # larger than any last-level cache
_MAX_GPU_CLOCK_HZ = 3e9


@dataclass(frozen=True)
class HardwareLimits:
    flops: float  # per second, in a large matrix multiplication
    bandwidth: float  # bytes read and written per second, in a large copy

    def compute_utilization(self, seconds: float, flops: float = 0, bytes_moved: float = 0) -> float:
        """Return the roofline time for `flops` and `bytes_moved`, divided by the measured `seconds`."""
        return max(flops / self.flops, bytes_moved / self.bandwidth) / seconds


def measure_seconds(
    function: Callable[[], object],
    device: torch.device,
    *,
    prepare: Callable[[], object] = lambda: None,
    min_duration: float = 0.2,
    device_only: bool = False,
) -> float:
    """Return the median time of `function` over at least three calls and `min_duration` seconds, after two warm-ups.

    `prepare` runs, untimed, before each call. The result is wall-clock time, unless `device_only` is set on a GPU:
    then it is device time from a cold cache without host launch overhead, as inside a CUDA graph.
    """
    _measure_wall_time(function, device, prepare)
    estimated_seconds = _measure_wall_time(function, device, prepare)
    durations: list[float] = []
    deadline = time.perf_counter() + min_duration
    while len(durations) < 3 or time.perf_counter() < deadline:
        if device_only and device.type == "cuda":
            durations.append(_measure_gpu_time(function, device, prepare, estimated_seconds))
        else:
            durations.append(_measure_wall_time(function, device, prepare))
    return statistics.median(durations)


def measure_peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Return the peak tensor memory of one call, excluding memory allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # suppresses the profiler's start and stop messages
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def get_peak_rss() -> int:
    """Return this process's peak resident set size in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@cache
def measure_hardware_limits(device: torch.device, dtype: torch.dtype) -> HardwareLimits:
    """Measure once per process, on random data. On a CPU, this uses torch's current thread count."""

    def measure_matmul_flops(size: int) -> float:
        left, right, output = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
        return 2 * size**3 / measure_seconds(lambda: torch.mm(left, right, out=output), device, device_only=True)

    # A CPU without bf16 instructions would take half a minute for the larger multiplication.
    flops = measure_matmul_flops(8192 if device.type == "cuda" else 256)
    if device.type != "cuda" and flops > 1e10:
        flops = max(flops, measure_matmul_flops(1536))
    source = torch.rand(_CACHE_FLUSH_BYTES // (1 if device.type == "cuda" else 8), device=device)
    destination = torch.empty_like(source)
    copy_seconds = measure_seconds(lambda: destination.copy_(source), device, device_only=True)
    return HardwareLimits(flops, 2 * source.nbytes / copy_seconds)


def describe_hardware(device: torch.device) -> dict[str, str]:
    """Return the device name and library versions for a results file."""
    if device.type != "cuda":
        name = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
        return {"device": name, "threads": str(torch.get_num_threads()), "torch": torch.__version__}
    triton_version = next((package.version for package in metadata.distributions(name="triton")), "none")
    return {"device": torch.cuda.get_device_name(device), "torch": torch.__version__, "triton": triton_version}


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _measure_wall_time(function: Callable[[], object], device: torch.device, prepare: Callable[[], object]) -> float:
    prepare()
    synchronize_device(device)
    start_time = time.perf_counter()
    function()
    synchronize_device(device)
    return time.perf_counter() - start_time


def _measure_gpu_time(
    function: Callable[[], object], device: torch.device, prepare: Callable[[], object], estimated_seconds: float
) -> float:
    with torch.cuda.device(device):
        start_event, end_event = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        prepare()
        # Flush the cache by reading: a write would leave dirty lines to evict while `function` is timed.
        torch.empty(_CACHE_FLUSH_BYTES // 4, device=device).sum()
        # The GPU spins while the host enqueues every kernel of `function`.
        torch.cuda._sleep(int((estimated_seconds + 5e-4) * _MAX_GPU_CLOCK_HZ))
        start_event.record()
        function()
        end_event.record()
        end_event.synchronize()
    return start_event.elapsed_time(end_event) / 1000

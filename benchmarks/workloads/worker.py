"""Run one workload in its own process: warm up, print a line, wait for a line on stdin, measure, and print JSON."""

import json
import sys
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.measure import synchronize_device
from benchmarks.step.worker import DEVICE
from benchmarks.workloads.definitions import WORKLOADS

TOP_KERNEL_COUNT = 25


class MeasurementFinished(BaseException):
    """Ends the workload. It is not an Exception, so that no fallback in the workload catches it."""


def compute_busy_seconds(events):
    """Return the length of the union of the kernels' intervals, which overlap on several streams."""
    busy, covered_until = 0, 0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        busy += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return busy / 1e6


def measure_steps(step_count, profiled_step_count):
    """A generator that receives the batch size before every step. It warms up for as many steps as it times."""
    for _ in range(step_count):
        batch_size = yield
    synchronize_device(DEVICE)
    print("ready", flush=True)
    sys.stdin.readline()
    start_time, start_cpu_time = time.perf_counter(), time.thread_time()
    for _ in range(step_count):
        yield
    cpu_seconds = (time.thread_time() - start_cpu_time) / step_count
    synchronize_device(DEVICE)
    seconds = (time.perf_counter() - start_time) / step_count
    result = {"step_ms": 1e3 * seconds, "lines_per_second": batch_size / seconds, "thread_cpu_ms": 1e3 * cpu_seconds}
    if DEVICE.type == "cuda":
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for _ in range(profiled_step_count):
                yield
            synchronize_device(DEVICE)
        kernels = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        averages = sorted(trace.key_averages(), key=lambda average: -average.device_time_total)[:TOP_KERNEL_COUNT]
        result |= {
            # Profiling slows the host, so the busy time is compared with the step time that was measured without it.
            "gpu_busy": compute_busy_seconds(kernels) / profiled_step_count / seconds,
            "kernels_per_step": len(kernels) / profiled_step_count,
            "top_kernels": [
                [
                    average.key[:100],
                    average.count / profiled_step_count,
                    average.device_time_total / profiled_step_count,
                ]
                for average in averages
            ],
        }
    print(json.dumps(result), flush=True)
    raise MeasurementFinished


def main(name, data, size, step_count, output):
    measurement = measure_steps(int(step_count), profiled_step_count=10)
    next(measurement)
    try:
        WORKLOADS[name](data, size, measurement.send, output=Path(output))
    except MeasurementFinished:
        return


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Step time, GPU-busy fraction and top kernels of each training workload: python -m benchmarks.workloads --help

Workloads start and compile in parallel. Each is timed when it is warm, while all the others are suspended.
"""

import argparse
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import loky

import htrkit
from benchmarks.measure import describe_hardware
from benchmarks.step.worker import DEVICE
from benchmarks.workloads.definitions import WORKLOADS

COMPILED = [name for name in WORKLOADS if name.endswith(("compile", "autotune"))]
MAX_CONCURRENT_WORKERS = 6  # limited by GPU memory


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workloads", description=__doc__)
    parser.add_argument("--data", help="a dataset with 1,024 labelled training lines; by default, rendered lines")
    parser.add_argument("--size", default="base")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument(
        "--steps", type=int, default=100 if DEVICE.type == "cuda" else 3, help="warm-up and timed steps"
    )
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for all workloads")
    parser.add_argument("--json", type=Path, help="results file, rewritten after each measurement")
    return parser.parse_args()


def signal_workers(processes, signal_number):
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)


@contextmanager
def suspend_workers(processes):
    signal_workers(processes, signal.SIGSTOP)
    time.sleep(0.5 if processes else 0)  # their queued kernels drain
    try:
        yield
    finally:
        signal_workers(processes, signal.SIGCONT)


def start_worker(name, data, options, directory):
    directory.mkdir()
    command = [sys.executable, "-m", "benchmarks.workloads.worker", name, data, options.size, options.steps, directory]
    with (directory / "log.txt").open("w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        return subprocess.Popen(list(map(str, command)), **pipes, text=True, process_group=0)


def run_workloads(data, options, directory):
    """Yield (name, result) as each workload finishes. The compiled baselines start first, since they take longest."""
    on_gpu, deadline = DEVICE.type == "cuda", time.monotonic() + options.timeout
    worker_count = min(MAX_CONCURRENT_WORKERS, max(2, loky.cpu_count() // 2)) if on_gpu else 1
    pending = list(options.workloads)
    pending[2:] = sorted(pending[2:], key=lambda name: name not in COMPILED)
    running = {}
    try:
        while (pending or running) and time.monotonic() < deadline:
            while pending and len(running) < worker_count:
                name = pending.pop(0)
                running[name] = start_worker(name, data, options, directory / name)
            readable, _, _ = select.select([process.stdout for process in running.values()], [], [], 1)
            for name in [name for name, process in running.items() if process.stdout in readable]:
                process, line = running[name], ""
                if process.stdout.readline():
                    with suspend_workers([other for other in running.values() if other is not process]):
                        print(file=process.stdin, flush=True)
                        line = process.stdout.readline()
                signal_workers([running.pop(name)], signal.SIGKILL)
                process.wait()
                log = (directory / name / "log.txt").read_text()[-3000:]
                yield name, (json.loads(line) if line else {"error": "failed"}) | {"log": log}
        yield from ((name, {"error": "timed out", "log": ""}) for name in [*running, *pending])
    finally:
        signal_workers(running.values(), signal.SIGKILL)


def format_row(name, results):
    result = results[name]
    if "error" in result:
        return f"{name:18}{result['error']}\n{result['log']}"
    row = f"{name:18}{result['step_ms']:9.2f} ms{result['lines_per_second']:10,.1f} lines/s"
    if "gpu_busy" in result:
        row += f"{result['gpu_busy']:6.0%} busy{result['kernels_per_step']:7.0f} kernels"
    workload = name.partition(":")[0]
    for baseline in [other for other in results if other.startswith(f"{workload}:") and name in (workload, other)]:
        if "error" not in results[baseline] and "error" not in results.get(workload, {"error": ""}):
            row += f"   {workload} is {results[baseline]['step_ms'] / results[workload]['step_ms']:.2f}× {baseline}"
    return row


def main():
    options, results = parse_arguments(), {}
    hardware = describe_hardware(DEVICE)
    print(hardware, flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        data = options.data or htrkit.render("fr", lines=4000, output=directory / "lines").path
        for name, result in run_workloads(data, options, directory):
            results[name] = result
            print(format_row(name, results), flush=True)
            if options.json:
                options.json.write_text(json.dumps({"hardware": hardware, "workloads": results}, indent=1))
    # A compiled baseline may miss the deadline.
    return any("error" in result and (name not in COMPILED or result["log"]) for name, result in results.items())


if __name__ == "__main__":
    sys.exit(main())

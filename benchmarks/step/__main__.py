"""Throughput and peak memory of whole training steps: python -m benchmarks.step --help"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import htrkit
from benchmarks.measure import describe_hardware, measure_hardware_limits
from benchmarks.step.worker import DEVICE, DTYPE, IMPLEMENTATIONS, count_flops_per_line
from htrkit.objectives import OBJECTIVES


def run_worker(method, name, dataset_path, options):
    steps = options.baseline_steps if IMPLEMENTATIONS[name].is_baseline else options.steps
    command = [sys.executable, "-m", "benchmarks.step.worker", method, options.size, name, dataset_path, str(steps)]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=options.timeout)
    except subprocess.TimeoutExpired:
        return {"error": f"timed out after {options.timeout:g} s"}
    if process.returncode:
        return {"error": process.stderr[-2000:].strip() or f"exit status {process.returncode}"}
    return json.loads(process.stdout.splitlines()[-1])


def parse_arguments():
    has_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--data", help="a dataset; by default, rendered lines")
    parser.add_argument("--size", default="base")
    parser.add_argument("--methods", nargs="+", default=list(OBJECTIVES), choices=OBJECTIVES)
    parser.add_argument("--implementations", nargs="+", default=list(IMPLEMENTATIONS), choices=IMPLEMENTATIONS)
    parser.add_argument("--steps", type=int, default=1000 if has_gpu else 30, help="length of htrkit's run")
    parser.add_argument("--baseline-steps", type=int, default=100 if has_gpu else 5, help="timed steps after warm-up")
    parser.add_argument("--timeout", type=float, help="seconds per implementation")
    parser.add_argument("--json", type=Path, help="results file, rewritten after each measurement")
    return parser.parse_args()


def main():
    options = parse_arguments()
    flops_limit = measure_hardware_limits(DEVICE, DTYPE).flops
    results = {"hardware": describe_hardware(DEVICE), "precision": str(DTYPE), "flops_limit": flops_limit, "rows": []}
    print(f"{results['hardware']}, {DTYPE}, limit {flops_limit / 1e12:.2f} TFLOP/s, size {options.size}")
    print(f"{'method':8}{'lines':8}{'implementation':18}{'lines/s':>10}{'× eager':>9}{'peak GB':>9}{'of limit':>10}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory, "lines")
        dataset_path = options.data or str(htrkit.render("fr", lines=4000, output=output).path)
        for method in options.methods:
            rates = {}
            for name in options.implementations:
                canvas = IMPLEMENTATIONS[name].canvas
                row = {"method": method, "implementation": name, "canvas": canvas}
                row |= run_worker(method, name, dataset_path, options)
                label = f"{method:8}{'canvas' if canvas else 'real':8}{name:18}"
                if "error" in row:
                    print(label, "failed:", row["error"].splitlines()[-1], flush=True)
                else:
                    rate = rates[name] = row["lines_per_second"]
                    flops_per_line = count_flops_per_line(method, options.size, canvas, htrkit.Dataset(dataset_path))
                    utilization = row["utilization"] = rate * flops_per_line / flops_limit
                    speedup = f"{rate / rates['eager']:.2f}" if "eager" in rates else "–"
                    peak_gigabytes = row["peak_bytes"] / 1e9
                    print(f"{label}{rate:10.2f}{speedup:>9}{peak_gigabytes:9.2f}{utilization:10.0%}", flush=True)
                results["rows"].append(row)
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1))
    return any("error" in row for row in results["rows"])


if __name__ == "__main__":
    sys.exit(main())

"""Run a suite of checks and benchmarks into one results file. A failed stage does not stop the later ones."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

from benchmarks.measure import describe_hardware

RESULTS_DIRECTORY = Path(__file__).parent / "results"
GPU_CHECK_TIMEOUT = 570  # seconds, for all stages together
JSON_PATH_PLACEHOLDER = "{json}"  # replaced with a temporary path whose content is copied into the results

STEP_ARGUMENTS = ["benchmarks.step", "--json", JSON_PATH_PLACEHOLDER]
DATA_ARGUMENTS = [f"--data={os.environ['DATA']}"] if os.environ.get("DATA") else []
WORKLOAD_ARGUMENTS = ["benchmarks.workloads", *DATA_ARGUMENTS, "--json", JSON_PATH_PLACEHOLDER]

# (stage name, arguments of `python -m`, timeout in seconds)
BENCHMARK_STAGES = [
    ("render", ["benchmarks.render"], None),
    ("loading", ["benchmarks.loading"], None),
    ("probe", ["benchmarks.probe"], None),
    ("pca", ["benchmarks.pca"], None),
    ("recognition", ["benchmarks.recognition"], None),
    ("commands", ["benchmarks.commands"], None),
    ("decoding", ["benchmarks.decoding"], None),
    ("kernels", ["benchmarks.kernels", "--json", JSON_PATH_PLACEHOLDER], None),
    ("step", STEP_ARGUMENTS, None),
]
REQUIRED_GPU_STAGES = [
    ("kernel validation", ["htrkit", "doctor", "--device=cuda", "--kernels=triton"], None),
    ("training workloads", [*WORKLOAD_ARGUMENTS, "--timeout=330"], None),
    ("a short run of each model", ["benchmarks.models"], None),
]
GPU_STAGES = [
    *REQUIRED_GPU_STAGES,
    ("kernels", ["benchmarks.kernels", "--minutes=1", "--json", JSON_PATH_PLACEHOLDER], 120),
]


def run_stage(arguments, timeout):
    with tempfile.TemporaryDirectory() as temporary_directory:
        json_path = Path(temporary_directory, "results.json")
        arguments = [str(json_path) if argument == JSON_PATH_PLACEHOLDER else argument for argument in arguments]
        command = [sys.executable, "-m", *arguments]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
        ) as process:
            timed_out, lines = threading.Event(), []

            def stop_process():
                timed_out.set()
                os.killpg(process.pid, signal.SIGINT)  # not SIGKILL: a stage stops its own child processes

            timer = threading.Timer(timeout or threading.TIMEOUT_MAX, stop_process)
            timer.start()
            try:
                for line in process.stdout:
                    print(line, end="", flush=True)
                    lines.append(line)
            except KeyboardInterrupt:
                stop_process()
                raise
            finally:
                timer.cancel()
        output, status = (
            "".join(lines),
            "timed out" if timed_out.is_set() else "failed" if process.returncode else "passed",
        )
        data = json.loads(json_path.read_text()) if json_path.exists() else None
        return {"status": status, "output": output, "data": data}


def main(suite_name):
    has_gpu = torch.cuda.is_available()
    if suite_name == "gpu-check" and not has_gpu:
        sys.exit("gpu-check needs a CUDA GPU, and torch found none; `make test` checks the kernels without one")
    deadline = time.monotonic() + GPU_CHECK_TIMEOUT
    results = {"hardware": describe_hardware(torch.device("cuda" if has_gpu else "cpu")), "stages": {}}
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    results_path = RESULTS_DIRECTORY / f"{suite_name}.json"
    for stage_name, arguments, timeout in {"bench": BENCHMARK_STAGES, "gpu-check": GPU_STAGES}[suite_name]:
        print(f"== {stage_name}", flush=True)
        if suite_name == "gpu-check":
            timeout = max(1, min(timeout or GPU_CHECK_TIMEOUT, deadline - time.monotonic()))
        results["stages"][stage_name] = run_stage(arguments, timeout)
        results_path.write_text(json.dumps(results, indent=1))
    statuses = {stage_name: result["status"] for stage_name, result in results["stages"].items()}
    for stage_name, status in statuses.items():
        print(f"{status:12} {stage_name}")
    print(f"Wrote {results_path}. A stage that timed out was not measured; `make bench` has no deadline.")
    required_stage_timed_out = any(statuses.get(stage_name) == "timed out" for stage_name, _, _ in REQUIRED_GPU_STAGES)
    return "failed" in statuses.values() or required_stage_timed_out


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

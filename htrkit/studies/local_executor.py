"""Run jobs on this machine, with one worker process per slot. Each slot gets a GPU or a subset of the CPU cores."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from htrkit.core.concurrency import resolve_worker_count
from htrkit.studies.jobs import Job

_WORKER_MODULE = "htrkit.cli.worker"  # imported only in the worker process
_MAX_CPU_SLOT_COUNT = 4


class LocalExecutor:
    def __init__(self, log_directory: Path, model_size: str, slot_count: int | None) -> None:
        self.log_directory = log_directory
        self.workers: dict[int, subprocess.Popen[bytes]] = {}
        self.gpu_count, core_count = torch.cuda.device_count(), resolve_worker_count(None)
        # Small models gain little from more threads. Large models need too much memory to run concurrently.
        cpu_slot_count = min(core_count, _MAX_CPU_SLOT_COUNT) if model_size in ("tiny", "small") else 1
        thread_setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list sets nested levels
        requested_thread_count = int(thread_setting) if thread_setting.isdecimal() else 0
        if requested_thread_count:
            cpu_slot_count = max(1, min(cpu_slot_count, core_count // requested_thread_count))
        self.slot_count = slot_count or self.gpu_count or cpu_slot_count
        self.threads_per_slot = requested_thread_count or max(1, core_count // self.slot_count)

    def run_job(self, job: Job, slot_index: int) -> str:
        """Run `job` in the worker of `slot_index` and wait for it. Return the failure reason, or "" on success."""
        log_path = self.log_directory / f"{job.name}.log"
        device_flags = [f"--device=cuda:{slot_index % self.gpu_count}"] if self.gpu_count and job.is_training else []
        if slot_index not in self.workers:
            self.workers[slot_index] = subprocess.Popen(
                [sys.executable, "-m", _WORKER_MODULE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"OMP_NUM_THREADS": str(self.threads_per_slot), "PYTHONUTF8": "1"},
            )
        worker = self.workers[slot_index]
        assert worker.stdin and worker.stdout
        log_path.write_bytes(b"")
        request = json.dumps([str(log_path), *job.build_command(), *device_flags])
        with suppress(BrokenPipeError):
            os.write(worker.stdin.fileno(), request.encode() + b"\n")
        if worker.stdout.readline():
            return ""
        with self.workers.pop(slot_index):
            exit_code = worker.wait()
        last_log_line = log_path.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
        return f"{last_log_line if exit_code > 0 else f'killed by signal {-exit_code}'} (see {log_path})"

    def cancel_jobs(self) -> None:
        for worker in list(self.workers.values()):
            worker.terminate()  # a training job writes a checkpoint on SIGTERM

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].communicate()

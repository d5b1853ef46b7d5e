"""Run jobs on a SLURM cluster through submitit. A preempted or timed-out job writes a checkpoint and is requeued."""

import os
import pkgutil
import re
import signal
import threading
import time
from pathlib import Path
from typing import Any

from htrkit.core.errors import SignalInterruptError, UserError
from htrkit.studies.config import SlurmConfig
from htrkit.studies.jobs import Job
from htrkit.studies.slurm_queue import FINAL_STATES, SlurmQueue

_ENTRY_POINT = "htrkit.cli.worker:run_command"  # resolved only in the job process
_DEFAULT_SLOT_COUNT = 64
_MAX_REQUEUE_COUNT = 100
_CHECKPOINT_GRACE_SECONDS = 120
_POLL_SECONDS = 15.0
_MAX_IDLE_SUBMISSION_ATTEMPTS = 240  # while none of the study's jobs is queued; the limit may then be zero
# Such as QOSMaxSubmitJobPerUserLimit and AssocGrpSubmitJobsLimit, or the cluster's MaxJobCount.
_JOB_LIMIT_PATTERN = re.compile("SubmitJob|Resource temporarily unavailable")
_RESUBMITTED_STATES = ("PREEMPTED", "NODE_FAIL")

try:
    import submitit
except ImportError:
    raise UserError("--slurm requires submitit; run `pip install 'htrkit[slurm]'`") from None


class CheckpointableCommand(submitit.helpers.Checkpointable):
    """Runs in submitit's process, so that the training loop can call submitit's SIGUSR2 handler after checkpointing."""

    def __call__(self, arguments: list[str], working_directory: str) -> None:
        run_command = pkgutil.resolve_name(_ENTRY_POINT)
        os.chdir(working_directory)
        environment, requeue_requested = submitit.JobEnvironment(), threading.Event()
        if environment.num_tasks > 1:
            submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        if environment.global_rank:  # rank 0 keeps submitit's handler, which requeues the job
            signal.signal(signal.SIGUSR2, lambda *_: requeue_requested.set())
        while True:
            try:
                run_command(arguments)
                return
            except Exception as error:
                if requeue_requested.is_set():
                    raise SystemExit(0) from None  # submitit would store an exception as the job's result
                if not isinstance(error, SignalInterruptError):  # SIGTERM may arrive first; only SIGUSR2 requeues
                    raise


class SlurmExecutor:
    def __init__(
        self, log_directory: Path, config: SlurmConfig, slot_count: int | None, backend: str = "slurm"
    ) -> None:
        self.log_directory = log_directory
        self.config = config
        self.backend = backend
        self.slot_count = slot_count or _DEFAULT_SLOT_COUNT
        self.submitted_jobs: set[Any] = set()
        self.queue, self.cancelled = SlurmQueue(), threading.Event()
        try:
            self._create_submitit_executor()
        except RuntimeError as error:
            raise UserError(f"--slurm: {error}; run the command on the cluster's login node") from None

    def run_job(self, job: Job, slot_index: int) -> str:
        """Submit `job` and wait for it. Return the failure reason, or "" on success."""
        for _ in range(_MAX_REQUEUE_COUNT):
            try:
                submitted_job = self._submit_job(job)
            except submitit.core.utils.FailedJobError as error:
                return f"submission failed: {' '.join(str(error).split())}"
            self.submitted_jobs.add(submitted_job)
            if self.cancelled.is_set():  # during the submission
                submitted_job.cancel(check=False)
            state = self._wait_for_job(submitted_job)
            self.submitted_jobs.remove(submitted_job)
            if _has_succeeded(submitted_job):
                return ""
            if state not in _RESUBMITTED_STATES:
                break
        error_lines = [line for line in _read_task_errors(submitted_job).splitlines() if "Error: " in line]
        return f"{error_lines[-1] if error_lines else state} (see {self.log_directory / submitted_job.job_id}*)"

    def _submit_job(self, job: Job) -> Any:
        """Submit `job`, retrying while a limit on the number of queued jobs refuses it."""
        config, executor = self.config, self._create_submitit_executor()
        gpu_count = config.gpus if job.stage == "pretrain" else min(config.gpus, int(job.is_training))
        executor.update_parameters(
            name=job.name,
            timeout_min=config.minutes,
            gpus_per_node=gpu_count,
            tasks_per_node=max(1, gpu_count),
            cpus_per_task=config.cpus,
            mem_gb=config.memory_gb,
            slurm_partition=config.partition,
            slurm_account=config.account,
            slurm_signal_delay_s=_CHECKPOINT_GRACE_SECONDS,
            # Some SLURM releases do not pass sbatch's --cpus-per-task on to srun.
            slurm_srun_args=[f"--cpus-per-task={config.cpus}", "--kill-on-bad-exit=1"],
        )
        idle_attempt_count = 0
        while True:
            try:
                return executor.submit(CheckpointableCommand(), job.build_command(), str(Path.cwd()))
            except submitit.core.utils.FailedJobError as error:
                idle_attempt_count = 0 if self.submitted_jobs else idle_attempt_count + 1
                can_retry = _JOB_LIMIT_PATTERN.search(str(error)) and idle_attempt_count < _MAX_IDLE_SUBMISSION_ATTEMPTS
                if not can_retry or self.cancelled.wait(_POLL_SECONDS):
                    raise

    def _wait_for_job(self, submitted_job: Any) -> str:
        """Return the final state. It must be seen twice, because a job passes through one when it is requeued."""
        if self.backend != "slurm":
            submitted_job.wait()
            return submitted_job.state
        previous_state = ""
        while not _has_succeeded(submitted_job):
            poll_time = time.monotonic()
            if self.cancelled.wait(_POLL_SECONDS):
                return "CANCELLED"
            state = self.queue.get_state(submitted_job.job_id, not_before=poll_time)
            if state in FINAL_STATES and previous_state in FINAL_STATES:
                return previous_state
            previous_state = state
        return "COMPLETED"

    def cancel_jobs(self) -> None:
        self.cancelled.set()
        for submitted_job in list(self.submitted_jobs):
            submitted_job.cancel(check=False)

    def _create_submitit_executor(self) -> Any:
        return submitit.AutoExecutor(self.log_directory, cluster=self.backend, slurm_max_num_timeout=_MAX_REQUEUE_COUNT)


def _list_tasks_with_results(submitted_job: Any) -> list[Any]:
    tasks = map(submitted_job.task, range(submitted_job.num_tasks))
    return [task for task in tasks if task.paths.result_pickle.exists()]


def _read_task_errors(submitted_job: Any) -> str:
    return "\n".join(str(error) for task in _list_tasks_with_results(submitted_job) if (error := task.exception()))


def _has_succeeded(submitted_job: Any) -> bool:
    has_all_results = len(_list_tasks_with_results(submitted_job)) == submitted_job.num_tasks
    return has_all_results and not _read_task_errors(submitted_job)

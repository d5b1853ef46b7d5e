"""The SLURM executor, against mock `sbatch` and `squeue` commands."""

import os
import pickle
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from htrkit.core.errors import SignalInterruptError
from htrkit.studies import slurm_executor
from htrkit.studies.config import SlurmConfig
from htrkit.studies.jobs import Job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs only on Linux")

# Each call consumes a line of its response file: the exit status, then the output. The last line repeats.
MOCK_COMMAND = """#!/bin/sh
read -r status output < "$0.responses"
[ "$(wc -l < "$0.responses")" -gt 1 ] && sed -i 1d "$0.responses"
echo "$@" >> "$0.calls"
case "$output" in *=*) cp "${output#*=}"/* logs/; output="${output%=*}";; esac
[ "$status" = 0 ] && echo "$output" || echo "$output" >&2
exit "$status"
"""
SUBMITTED = "0 Submitted batch job 7"


@pytest.fixture
def run_mock_job(tmp_path, monkeypatch):
    """In a response, `=success` or `=error` writes the result files of job 7's tasks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm_executor, "_POLL_SECONDS", 0.001)
    for outcome, value in (("success", None), ("error", "Traceback\nUserError: invalid dataset")):
        Path(outcome).mkdir()
        for task_index in range(2):
            Path(outcome, f"7_{task_index}_result.pkl").write_bytes(pickle.dumps((outcome, value)))

    def run_job(sbatch_responses, squeue_responses, gpu_count=1):
        for name, responses in {"sbatch": sbatch_responses, "squeue": squeue_responses, "srun": ["0"]}.items():
            Path(name).write_text(MOCK_COMMAND)
            Path(name).chmod(0o755)
            Path(f"{name}.responses").write_text("".join(f"{response}\n" for response in responses))
        executor = slurm_executor.SlurmExecutor(Path("logs"), SlurmConfig(gpus=gpu_count, cpus=5), 1)
        failure_reason = executor.run_job(Job("mae", "pretrain", "mae", "", ["pretrain"], Path("run"), ""), 0)
        return failure_reason, len(Path("sbatch.calls").read_text().splitlines())

    return run_job


def test_submission_refused_by_a_job_limit_is_retried_and_srun_gets_the_cpu_count(run_mock_job):
    refusal = "1 sbatch: error: QOSMaxSubmitJobPerUserLimit"
    assert run_mock_job([refusal, refusal, SUBMITTED], ["0 7 COMPLETED=success"]) == ("", 3)
    (srun_line,) = (line for line in Path("logs/7_submission.sh").read_text().splitlines() if line.startswith("srun"))
    assert "--cpus-per-task=5" in srun_line


def test_submission_refused_for_another_reason_fails_at_once(run_mock_job):
    failure_reason, submission_count = run_mock_job(["1 sbatch: error: QOSMaxWallDurationPerJobLimit"], ["0"])
    assert ("QOSMaxWallDurationPerJobLimit" in failure_reason, submission_count) == (True, 1)


@pytest.mark.parametrize(
    "responses",
    [["0 7 SUSPENDED"] * 4, ["1 squeue: error: Socket timed out"] * 4, ["0 7 PREEMPTED", "0 7 PENDING"] * 2],
)
def test_job_that_has_not_ended_is_awaited(run_mock_job, responses):
    assert run_mock_job([SUBMITTED], [*responses, "0 7 RUNNING=success"]) == ("", 1)


def test_job_preempted_without_a_requeue_is_resubmitted(run_mock_job):
    assert run_mock_job([SUBMITTED], ["0 7 PREEMPTED"] * 3 + ["0 7 RUNNING=success"]) == ("", 2)


def test_error_result_of_a_requeued_job_is_not_final(run_mock_job):
    responses = ["0 7 RUNNING=error", "0 7 PENDING", "0 7 PENDING", "0 7 RUNNING=success"]
    assert run_mock_job([SUBMITTED], responses, gpu_count=2) == ("", 1)


@pytest.mark.parametrize(
    ("response", "expected_reason"),
    [("0 7 FAILED=error", "UserError: invalid dataset"), ("0 7 OUT_OF_MEMORY", "OUT_OF_MEMORY"), ("0", "NO LONGER")],
)
def test_failed_job_is_reported_with_its_error_or_state(run_mock_job, response, expected_reason):
    failure_reason, submission_count = run_mock_job([SUBMITTED], [response])
    assert (failure_reason.startswith(expected_reason), submission_count) == (True, 1)


@pytest.mark.parametrize("error", [SignalInterruptError("saved"), RuntimeError("connection closed by peer")])
def test_other_ranks_exit_without_a_result_when_the_job_is_requeued(monkeypatch, error):
    def run_command(arguments):
        signal.raise_signal(signal.SIGUSR2)
        raise error

    monkeypatch.setattr("htrkit.cli.worker.run_command", run_command)
    monkeypatch.setattr("submitit.JobEnvironment", lambda: SimpleNamespace(num_tasks=2, global_rank=1))
    monkeypatch.setattr("submitit.helpers.TorchDistributedEnvironment", lambda: SimpleNamespace(export=dict))
    previous_handler = signal.getsignal(signal.SIGUSR2)
    try:
        with pytest.raises(SystemExit, match="0"):
            slurm_executor.CheckpointableCommand()([], str(Path.cwd()))
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)

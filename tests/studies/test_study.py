import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import htrkit
from htrkit.studies.config import SlurmConfig
from htrkit.studies.jobs import Job
from htrkit.studies.local_executor import LocalExecutor
from htrkit.studies.scheduler import run_jobs
from htrkit.studies.slurm_executor import SlurmExecutor
from htrkit.studies.throughput import Throughput
from tests.factories import SMALL_FLAGS, write_line_source

STUDIES_DIRECTORY = Path(__file__).parents[2] / "studies"
STUDY_TEMPLATE = """
size = "tiny"
methods = ["mae"]
regimes = ["real"]
datasets.letters = '{dataset_path}'
pretrain = {{ steps = {steps}, settings = {{ every = 0, encoder = {{ width = 32, heads = 1, depth = 1 }} }} }}
probe = {{ steps = 3, settings = {{ hidden = 8, checks = 1 }} }}
"""


def write_study_file(dataset_path, steps=3, old="", new=""):
    """Write the template to s.toml with `old` replaced by `new`, using a byte-order mark and CRLF line endings."""
    text = STUDY_TEMPLATE.format(dataset_path=dataset_path, steps=steps).replace(old, new)
    Path("s.toml").write_text(text, "utf-8-sig", newline="\r\n")
    return "s.toml"


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def plan_pretraining(tmp_path, monkeypatch):
    """Return a function that dry-runs a study at a fixed throughput and returns its only job, a pretraining."""
    monkeypatch.chdir(tmp_path)
    throughput = Throughput(seconds_per_transformer_mac=1e-9, seconds_per_recurrent_mac=1, seconds_per_line=1)
    monkeypatch.setattr("htrkit.studies.runner.measure_throughput", lambda *_: throughput)

    def plan_job(pretrain_table, methods='["simmim"]'):
        text = f'size = "tiny"\nmethods = {methods}\nregimes = ["real"]\ndatasets.a = "a"\npretrain = {pretrain_table}'
        Path("s.toml").write_text(text)
        (job,) = htrkit.study("s.toml", dry_run=True).jobs
        return job

    return plan_job


def test_killed_study_resumes_and_a_changed_setting_invalidates_only_dependent_jobs(run_cli, dataset_directory):
    command = [sys.executable, "-m", "htrkit", "study", write_study_file(dataset_directory), "--jobs=1"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: len(list(Path().glob("runs/*/run.json"))) == 2)
        process.kill()
    result = run_cli("study", "s.toml", "--json")
    assert "2 of 3 jobs are pending" in result.stderr
    assert (result.exit_code, [job["done"] for job in result.json()["jobs"]]) == (0, [True] * 3)
    assert "rescue gap" in Path("runs/study-s/report.html").read_text(encoding="utf-8")
    assert "0 of 3 jobs are pending" in run_cli("study", "s.toml").stderr
    jobs = run_cli("study", write_study_file(dataset_directory, steps=4), "--dry-run", "--json").json()["jobs"]
    assert [job["name"][:12] for job in jobs if job["done"]] == ["probe-random"]
    assert len(list(Path().glob("runs/*/run.json"))) == 3


def test_failed_jobs_are_reported_with_their_log_or_failed_dependency(run_cli):
    dataset_path = htrkit.import_lines(write_line_source(Path("unlabeled"), labeled=False)).path
    result = run_cli("study", write_study_file(dataset_path, old='["mae"]', new='["siglip"]'), "--json")
    reasons = [item["reason"] for item in result.json()["failed"]]
    assert (result.exit_code, len(reasons)) == (1, 3)
    assert sum(reason.startswith("needs siglip") for reason in reasons) == 1
    assert all("logs" in reason for reason in reasons if not reason.startswith("needs"))


def test_worker_process_is_reused_until_a_job_fails_and_each_job_has_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_render_job(name, line_count):
        arguments = ["render", "--lang=en", f"--lines={line_count}"]
        return executor.run_job(Job(name, "render", "", "", arguments, Path(name), ""), 0)

    with closing(LocalExecutor(Path(), "tiny", 1)) as executor:
        assert "--lines 0" in run_render_job("invalid", 0)
        assert (run_render_job("first", 20), (worker := executor.workers[0]).poll()) == ("", None)
        assert (run_render_job("second", 40), executor.workers[0]) == ("", worker)
    assert worker.poll() is not None
    assert "second: 40" in Path("second.log").read_text(encoding="utf-8")
    assert "second" not in Path("first.log").read_text(encoding="utf-8")


def test_jobs_wait_for_their_dependencies_and_a_failure_skips_only_its_dependents():
    def make_job(name, *dependencies, encoder_jobs=()):
        return Job(name, "", "", "", dependencies, Path(name), "", encoder_jobs=encoder_jobs)

    passing_job, failing_job, completed_names = make_job("passing"), make_job("failing"), []
    jobs = [
        passing_job,
        failing_job,
        dependent_job := make_job("dependent", failing_job),
        make_job("transitive", dependent_job),
        make_job("unaffected", passing_job),
        make_job("gaps", encoder_jobs=[passing_job, failing_job]),
    ]

    def run_job(job, slot_index):
        assert all(dependency.name in completed_names for dependency in (*job.dependencies, *job.encoder_jobs))
        assert failing_job not in job.encoder_jobs
        time.sleep(0.02)
        completed_names.append(job.name)
        return "error" if job.name == "failing" else ""

    failures = run_jobs(jobs, run_job, 3, cancel_jobs=lambda: None)
    assert [failure.source for failure in failures] == ["failing", "dependent", "transitive"]
    assert sorted(completed_names) == ["failing", "gaps", "passing", "unaffected"]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("methods", "metods", "did you mean methods"),
        ('["mae"]', "[]", "methods is missing or empty"),
        ('["mae"]', '"mae"', "methods is 'mae'; expected a valid list"),
        ('"mae"', '"mea"', "did you mean mae"),
        ('"mae"', '{ method = "mae", step = 1 }', "unknown key in [methods] 'step'; did you mean steps"),
        ('"mae"', '{ method = "mae", settings.mask_ratio = [] }', "in pretrain mae: mask_ratio is []"),
        ("size =", 'encoders = ["runs/mae"]\nsize =', "encoders has 'runs/mae'"),
        ("steps = 3,", "step = 3,", "unknown key in [pretrain] 'step'; did you mean steps"),
        ("hidden", "hiden", "did you mean hidden"),
        ("steps = 3,", 'steps = "3",', "pretrain.steps is '3'; expected a valid integer"),
        ("steps = 3,", "steps = true,", "pretrain.steps is True; expected a valid integer"),
        ("steps = 3,", 'minutes = "3",', "pretrain.minutes is '3'; expected a valid number"),
        ("steps = 3,", "steps = 3, minutes = 1,", "give one of them"),
        ("probe = {", "probe = { labels = [0.5],", "probe.labels is 0.5; expected an integer or a string"),
        ("size =", "vlm = 1\nsize =", "vlm is 1; expected a table"),
        ("size =", "datasets.other = 1\nsize =", "datasets.other is 1; expected a path or a table"),
        ("size =", "datasets.other.line = 1\nsize =", "unknown key in [datasets.other] 'line'; did you mean lines"),
        ("lines'", "line'", "did you mean"),
        ("size =", "size", "TOML"),
    ],
)
def test_invalid_study_file_is_rejected_before_any_job_starts(run_cli, dataset_directory, old, new, expected_message):
    result = run_cli("study", write_study_file(dataset_directory, old=old, new=new))
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert not Path("runs").exists()


def test_duplicate_list_items_are_dropped(plan_pretraining):
    assert plan_pretraining("{}", methods='["simmim", "simmim"]') == plan_pretraining("{}")


@pytest.mark.parametrize("minutes", ["4", "4.0"])
def test_numbers_are_passed_to_the_job_as_written(plan_pretraining, minutes):
    assert f"--minutes={minutes}" in plan_pretraining(f"{{ minutes = {minutes} }}").command.split()


def test_dry_run_lists_the_paper_study_without_its_inputs(run_cli):
    plan = run_cli("study", STUDIES_DIRECTORY / "paper.toml", "--dry-run", "--json").json()
    commands = Counter(" ".join(job["command"].split()[1 : 2 + (" vlm " in job["command"])]) for job in plan["jobs"])
    assert commands == {
        "render": 1,
        "pretrain": 6 * 2,
        "probe": 6 * (1 + 12 + 6),
        "pca": 6 * 2,
        "vlm lm": 1,
        "vlm align": 7,
        "vlm tune": 7 * 6 * 2,
        "vlm baseline": 3 * 7,
    }
    assert (len(plan["missing"]), list(Path().iterdir())) == (11, [])


@pytest.mark.parametrize(("steps", "batch_size", "depth"), [(100, 8, 1), (300, 8, 1), (100, 16, 1), (100, 8, 2)])
def test_time_estimate_is_the_startup_time_plus_the_operation_count_over_the_throughput(
    plan_pretraining, steps, batch_size, depth
):
    settings = f"optimiser.batch = {batch_size}, encoder = {{ width = 64, heads = 1, depth = {depth}, mlp_ratio = 4 }}"
    job = plan_pretraining(f"{{ steps = {steps}, settings = {{ {settings} }} }}")
    parameter_count = depth * (4 * 64 * 64 + 3 * 64 * 256)  # attention and SwiGLU
    strip_count = steps * batch_size * 190
    assert job.seconds == pytest.approx(2 + strip_count * parameter_count * 1e-9)
    assert job.bytes == 4 * parameter_count


def test_time_estimate_of_a_duration_budget_is_that_duration(plan_pretraining):
    assert plan_pretraining("{ minutes = 4 }").seconds == 2 + 4 * 60


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs only on Linux")
def test_slurm_job_checkpoints_on_sigusr2_and_finishes_after_requeueing(dataset_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [*SMALL_FLAGS, "--set=every=0", "--set=encoder.depth=1", "--steps=400"]
    training_job = Job(
        "mae", "pretrain", "mae", "", ["pretrain", "mae", str(dataset_directory), *flags], Path("run"), ""
    )
    signal_job = Job("signal", "", "", "", [], Path("unused"), "")
    executor = SlurmExecutor(Path("logs"), SlurmConfig(gpus=0, cpus=1), 1, backend="local")

    def run_job(job, slot_index):
        if job.name == training_job.name:
            return executor.run_job(job, slot_index)
        wait_until(Path("run/state.safetensors").exists)
        (submitted_job,) = executor.submitted_jobs
        (task_pid,) = Path(f"/proc/{submitted_job.job_id}/task/{submitted_job.job_id}/children").read_text().split()
        os.kill(int(task_pid), signal.SIGUSR2)
        return ""

    assert not run_jobs([training_job, signal_job], run_job, 2, executor.cancel_jobs)
    result = htrkit.inspect("run")
    assert (result.finished, result.steps, result.resumed_from > 0) == (True, 400, True)

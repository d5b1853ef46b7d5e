"""Ablations, controls, plug-ins and stale runs. Jobs run in this process, which saves starting a worker."""

import csv
import os
import shutil
from pathlib import Path

import pytest

import htrkit
from htrkit.cli import app
from htrkit.core.output_ledger import LEDGER_FILE
from htrkit.storage.tensor_file import read_checksum
from htrkit.studies.local_executor import LocalExecutor
from htrkit.studies.throughput import Throughput
from tests.documented_examples import write_example_module

HEADER = """
size = "tiny"
regimes = ["real"]
datasets.letters = '{dataset_path}'
pretrain = {{ steps = 2, settings = {{ every = 0, encoder = {{ width = 32, heads = 1, depth = 1 }} }} }}
probe = {{ steps = 2, settings = {{ hidden = 8, checks = 1 }} }}
"""


@pytest.fixture
def run_study(dataset_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("htrkit.studies.runner.measure_throughput", lambda *_: Throughput(1, 1, 1))
    monkeypatch.setattr(LocalExecutor, "run_job", lambda _, job, __: app(job.build_command(), standalone_mode=False))

    def run_text(text, dry_run=False):
        Path("s.toml").write_text(HEADER.format(dataset_path=dataset_directory) + text)
        return htrkit.study("s.toml", dry_run=dry_run, jobs=1)

    return run_text


def list_commands(result, prefix):
    return [job.command for job in result.jobs if job.command.replace("'", "").startswith(f"htrkit {prefix}")]


def test_lists_give_one_pretraining_per_combination_and_one_control_per_architecture(run_study):
    method = (
        '{ method = "mae", size = ["tiny", "small"], minutes = 1, settings = { mask_ratio = [0.5, 0.6], width = 64 } }'
    )
    with pytest.raises(htrkit.UserError, match="in pretrain mae: the setting 'width' is ambiguous"):
        run_study(f"methods = [{method}]", dry_run=True)
    result = run_study(f'methods = [{method.replace("width", "encoder.width")}, "simmim"]\nvlm = {{}}', dry_run=True)
    mae_commands = list_commands(result, "pretrain mae")
    assert len(mae_commands) == 4
    assert all("--minutes=1" in command and "--steps" not in command for command in mae_commands)
    assert all("width=64" in command and "width=32" not in command for command in mae_commands)
    for prefix in ("probe", "vlm align"):
        assert len(list_commands(result, f"{prefix} random")) == 3
        assert len(list_commands(result, f"{prefix} random:depth=1,width=64,heads=1")) == 2


def test_pretraining_datasets_are_not_evaluated(run_study):
    result = run_study('methods = ["mae"]\npretraining_datasets.extra = "unlabeled-lines"', dry_run=True)
    assert [job.command.split()[1] for job in result.jobs if "unlabeled-lines" in job.command] == ["pretrain"]


def test_study_reports_a_plugin_objective_an_outside_encoder_and_a_matching_control(run_study, monkeypatch):
    objective_path = write_example_module("new-objective.md", "class Denoise", "denoise", monkeypatch)
    write_example_module("python.md", "def build_encoder", "my_models", monkeypatch)
    text = 'methods = ["denoise:Denoise"]\nencoders = ["my_models:build_encoder"]'
    assert all(job.done for job in run_study(text).jobs)
    with Path("runs/study-s/report.csv").open(encoding="utf-8-sig") as file:
        assert {row["method"] for row in csv.DictReader(file)} == {
            "denoise:Denoise",
            "my_models:build_encoder",
            "random",
        }
    (control_run,), (objective_run,) = Path("runs").glob("probe-random*"), Path("runs").glob("denoise*")
    assert htrkit.load(control_run).encoder.settings == htrkit.load(objective_run).encoder.settings

    objective_path.write_text(objective_path.read_text().replace("squared=True", "squared=False"))
    pending_names = [job.name for job in run_study(text, dry_run=True).jobs if not job.done]
    assert [name.split("_")[0] for name in pending_names] == ["denoise", "probe-denoise"]


def test_probe_of_a_retrained_encoder_is_repeated_and_its_previous_run_is_kept(run_study, dataset_directory):
    text = 'methods = ["mae"]'
    run_study(text)
    (encoder_run,), (probe_run,) = Path("runs").glob("mae-*"), Path("runs").glob("probe-mae-*")
    shutil.rmtree(encoder_run)
    assert [job.done for job in run_study(text, dry_run=True).jobs] == [False, True, False]

    settings = {"every": 0, "encoder": {"width": 32, "heads": 1, "depth": 1}}
    htrkit.pretrain("mae", dataset_directory, size="tiny", steps=3, settings=settings, output=encoder_run)
    assert [job.done for job in run_study(text, dry_run=True).jobs] == [True, True, False]
    assert all(job.done for job in run_study(text).jobs)
    assert f"{read_checksum(encoder_run / 'weights.safetensors'):08x}" in (probe_run / "run.json").read_text()
    assert Path("runs/.stale", f"{probe_run.name}-1", "result.json").exists()

    for ledger_path in Path("runs/study-s").rglob(LEDGER_FILE):  # as written by a release without ledgers
        ledger_path.unlink()
    Path("runs/study-s/report.csv").unlink()
    assert all(map(Path.exists, run_study(text).reports))


@pytest.mark.parametrize(("value", "expected_counts"), [("1", (4, 1)), ("8", (2, 8)), ("32", (1, 32)), ("", (4, 4))])
def test_workers_keep_the_thread_count_of_the_environment(monkeypatch, value, expected_counts):
    monkeypatch.setattr("htrkit.studies.local_executor.resolve_worker_count", lambda _: 16)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setitem(os.environ, "OMP_NUM_THREADS", value)
    executor = LocalExecutor(Path(), "tiny", None)
    assert (executor.slot_count, executor.threads_per_slot) == expected_counts

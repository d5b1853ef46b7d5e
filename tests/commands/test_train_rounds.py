"""Tests of `htrkit train` from a recognizer: the built-in model, later rounds, `--force`, and the shareable weights."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import htrkit
from htrkit.core.errors import AbortedError, SettingsMismatchError
from htrkit.models.crnn import ConvolutionSettings
from htrkit.models.ctc_head import CtcHead
from htrkit.models.serialization import read_weights, save_recognizer
from htrkit.runtime.seeding import seed_torch
from htrkit.tasks import starting_model
from htrkit.tasks.initialization import build_random_encoder
from htrkit.tasks.options import TrainingOptions
from htrkit.training.checkpointing import CheckpointManager
from tests.factories import ALPHABET, write_line_source

SETTINGS = {"rounds": 0, "rendered": 0, "order": 3, "batch": 4}


@pytest.fixture(autouse=True)
def use_tiny_builtin(tmp_path, monkeypatch):
    """Replace the built-in recognizer with a small untrained one, and use an empty working directory."""
    encoder = build_random_encoder(ConvolutionSettings(channels=8, blocks=0, width=32, squeeze=1.0), 0)
    with seed_torch(0):
        head = CtcHead(32, 0, ALPHABET)
    origin = {"method": "crnn", "size": "crnn", "recipe": "default", "seed": 0, "datasets": [], "regime": "none"}
    path = tmp_path / "pretrained" / "builtin.safetensors"
    save_recognizer(path, encoder, head, origin | {"labels": 1, "steps": 1})
    monkeypatch.setattr(starting_model, "BUILTIN_WEIGHTS_PATH", path)
    monkeypatch.chdir(tmp_path)


def import_letters(train_count=16, seed=0):
    shutil.rmtree("letters", ignore_errors=True)
    return htrkit.import_lines(write_line_source(Path("letters"), train_count, 0, 0, seed=seed), force=True).path


def train_letters(steps=6, settings=None, **options):
    return htrkit.train("data/letters", steps=steps, settings=SETTINGS | (settings or {}), **options)


def train_until_step(step_count, monkeypatch, **options):
    original_log = CheckpointManager.log_metrics

    def log_or_abort(self, step, metrics, flush):
        if step == step_count:
            raise AbortedError("stopped")
        original_log(self, step, metrics, flush)

    with monkeypatch.context() as patch, pytest.raises(AbortedError):
        patch.setattr(CheckpointManager, "log_metrics", log_or_abort)
        train_letters(**options)


def read_fingerprint(run="runs/train-letters"):
    return read_weights(Path(run)).fingerprint


def test_builtin_model_is_the_default_start_and_the_first_row_with_20_labels():
    import_letters(20)
    result = train_letters()
    assert (result.stages[0].name, result.stages[0].steps, result.results[0].labels) == ("built-in model", 0, 20)
    assert read_fingerprint(result.path / "stages/0/weights.safetensors") == read_fingerprint(
        starting_model.BUILTIN_WEIGHTS_PATH
    )
    with pytest.raises(SettingsMismatchError, match="encoder: stored"):
        train_letters(encoder="crnn")


@pytest.mark.parametrize(
    ("text", "settings", "is_builtin"),
    [("déjà ꝑ 12", {"lr": 0.1}, True), ("λόγος a", {}, False), ("abc", {"crnn": {"channels": 8}}, False)],
)
def test_random_weights_are_the_default_for_other_scripts_and_architectures(text, settings, is_builtin):
    encoder = starting_model.select_default_encoder([text], TrainingOptions(settings=settings))
    assert encoder == (starting_model.BUILTIN_WEIGHTS_PATH if is_builtin else "crnn")


def test_changed_source_starts_a_warm_round_that_keeps_a_better_starting_model():
    import_letters(24)
    first_result, first_fingerprint = train_letters(60), read_fingerprint()
    assert first_result.results[0].cer < first_result.stages[0].cer
    import_letters(32)
    result = train_letters(settings={"lr": 10})
    assert (result.round, result.path, result.results[0].labels) == (2, first_result.path, 32)
    assert [(stage.name, stage.kept) for stage in result.stages[1:2]] == [("labels", False)]
    assert result.stages[0].name == "previous round"
    assert result.results[0].val_cer <= result.stages[0].cer < result.stages[1].cer
    assert (read_fingerprint(), "did not improve" in result.verdict) == (first_fingerprint, True)
    assert train_letters(settings={"lr": 10}) == result == htrkit.inspect(result.path)
    import_letters(24, seed=1)
    shutil.move("data/letters", "data/other")
    with pytest.raises(SettingsMismatchError, match="trained on none of the lines"):
        htrkit.train("data/other", steps=6, settings=SETTINGS, output=result.path)


def test_stopped_forced_run_keeps_the_old_model_and_resumes_with_the_same_command(monkeypatch, capsys):
    import_letters(24)
    old_result, old_fingerprint = train_letters(), read_fingerprint()
    train_until_step(20, monkeypatch, steps=30, force=True)
    assert (htrkit.inspect(old_result.path), read_fingerprint()) == (old_result, old_fingerprint)
    capsys.readouterr()
    result = train_letters(30, force=True)
    assert "Resuming" in capsys.readouterr().err
    expected = train_letters(30, output="uninterrupted")
    assert (replace(result, path=expected.path), read_fingerprint()) == (expected, read_fingerprint(expected.path))


@pytest.mark.parametrize("file_name", ["weights.safetensors", "result.json", "run.json"])
def test_round_that_is_killed_while_replacing_the_old_model_is_completed(file_name, monkeypatch):
    import_letters(24)
    train_letters(2)
    import_letters(32)
    original_replace = Path.replace

    def replace_or_abort(source, target):
        if (source.parent.name, source.name) == (".completed", file_name):
            raise AbortedError("killed")
        return original_replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(AbortedError):
        patch.setattr(Path, "replace", replace_or_abort)
        train_letters(2)
    assert htrkit.load("runs/train-letters").head
    monkeypatch.setattr(CheckpointManager, "log_metrics", None)  # any training would raise
    result = train_letters(2)
    assert (result.round, result.results[0].labels, result.finished) == (2, 32, True)


def test_weights_file_has_no_ngrams_and_the_run_decodes_with_them(monkeypatch):
    monkeypatch.setattr("htrkit.tasks.stage_sequence.StageSequence._is_acceptable", lambda *_: True)
    import_letters(24)
    run = train_letters(2).path
    shared_path = Path(shutil.copy(run / "weights.safetensors", "shared.safetensors"))
    assert b"ngrams" not in shared_path.read_bytes()
    assert (htrkit.load(shared_path).head.beam, htrkit.load(run).head.beam.ngrams.order) == (None, 3)
    other_path = shutil.copy(starting_model.BUILTIN_WEIGHTS_PATH, run / "other.safetensors")
    assert htrkit.load(other_path).head.beam is None

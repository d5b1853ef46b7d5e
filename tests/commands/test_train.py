"""Tests of `htrkit train` and `htrkit suggest`."""

from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import Image

import htrkit
from htrkit.core.errors import AbortedError
from htrkit.data.sampling import DatasetSubset
from htrkit.evaluation.predictions import Predictions
from htrkit.models.serialization import read_weights
from htrkit.tasks import stage_sequence
from htrkit.tasks.self_training import format_conclusion, generate_pseudo_labels, is_significantly_worse
from htrkit.training.checkpointing import CheckpointManager
from tests.factories import ALPHABET, render_test_line, write_line_source

SMALL_CRNN_SETTINGS = {"channels": 8, "width": 32, "hidden": 16, "straighten": False}
FAST_SETTINGS = SMALL_CRNN_SETTINGS | {"rounds": 2, "rendered": 32}


@pytest.fixture(scope="module")
def mixed_dataset(tmp_path_factory):
    """48 labeled lines, 40 unlabeled in-distribution lines, and 60 that are blank, noise or an unknown script."""
    source, rng = write_line_source(tmp_path_factory.mktemp("collection") / "letters"), np.random.default_rng(1)
    images = {f"text{index}": render_test_line("".join(Random(index).choices(ALPHABET, k=7))) for index in range(40)}
    for index in range(20):
        images[f"blank{index}"] = np.full((64, 90), 200 + index, np.uint8)
        images[f"noise{index}"] = rng.integers(0, 256, (64, 90), np.uint8)
        images[f"script{index}"] = np.where(
            np.sin(np.add.outer(np.arange(64), np.arange(90)) / (2 + index / 9)) > 0.7, 30, 220
        )
    with (source / "train.tsv").open("a", encoding="utf-8") as tsv_file:
        for name, image in images.items():
            Image.fromarray(image.astype(np.uint8)).save(source / "images" / f"{name}.png")
            tsv_file.write(f"images/{name}.png\t\n")
    return htrkit.import_lines(source, output=source.with_name("data")).path


@pytest.fixture(scope="module")
def train_result(mixed_dataset, tmp_path_factory):
    settings = FAST_SETTINGS | {"rendered": 0, "first_share": 0.6}
    return htrkit.train(mixed_dataset, steps=500, settings=settings, output=tmp_path_factory.mktemp("train") / "run")


def test_training_converges_and_the_weights_file_reproduces_the_score(train_result, mixed_dataset, run_cli):
    assert [stage.name for stage in train_result.stages] == [
        "labels",
        "self-training 1",
        "self-training 2",
        "language model",
    ]
    assert train_result.results[0].cer < 5
    assert "too few to tell" in train_result.verdict
    (row,) = run_cli("evaluate", train_result.path / "weights.safetensors", mixed_dataset, "--json").json()["results"]
    assert row["cer"] == train_result.results[0].cer
    assert (htrkit.load(train_result.path).head.beam is not None) == train_result.stages[-1].kept
    assert "self-training 2" in run_cli("inspect", train_result.path).stdout
    assert "Recognisers" in run_cli("report", train_result.path).stdout


def test_invalid_images_are_not_pseudo_labeled_and_blank_lines_are_not_suggested(train_result, mixed_dataset, run_cli):
    dataset = htrkit.Dataset(mixed_dataset)
    unlabeled = DatasetSubset(dataset, np.flatnonzero(~dataset.has_text))
    validation = DatasetSubset(dataset, dataset.get_split_indices("val"))
    (pseudo_labeled,) = generate_pseudo_labels(htrkit.load(train_result.path), [unlabeled], [validation], 0.1)
    assert {name[:4] for name in dataset.read_strings("id", pseudo_labeled.indices)} == {"text"}
    suggestions = run_cli("suggest", train_result.path, mixed_dataset, "--lines=8", "--json").json()["results"]
    assert len({line["id"] for line in suggestions}) == 8
    assert not any(line["id"].startswith("blank") for line in suggestions)
    assert Image.open("suggested.png").height > 8 * 64
    assert "exists" in run_cli("suggest", train_result.path, mixed_dataset).stderr


def test_labels_beyond_the_budget_and_test_lines_are_not_read_before_evaluation(
    dataset_directory, tmp_path, monkeypatch
):
    read_indices, read_field = {"text": set(), "image": set()}, htrkit.Dataset._read_field

    def record_read(self, field, indices):
        if self.path == dataset_directory and field in read_indices and not is_saved:
            read_indices[field].update(indices.tolist())
        return read_field(self, field, indices)

    is_saved = []
    monkeypatch.setattr(stage_sequence, "save_shareable_recognizer", lambda *_: is_saved.append(True))
    monkeypatch.setattr(htrkit.Dataset, "_read_field", record_read)
    result = htrkit.train(dataset_directory, labels=24, steps=12, settings=FAST_SETTINGS, output=tmp_path / "run")
    assert (len(read_indices["text"]), result.results[0].labels, result.results[0].split) == (24, 24, "test")
    assert (
        read_indices["text"]
        < read_indices["image"] | read_indices["text"]
        <= set(htrkit.Dataset(dataset_directory).get_split_indices("train").tolist())
    )


def test_interrupted_run_resumes_to_the_same_weights(mixed_dataset, tmp_path, monkeypatch):
    expected = htrkit.train(mixed_dataset, steps=24, settings=FAST_SETTINGS, output=tmp_path / "uninterrupted")
    original_log = CheckpointManager.log_metrics

    def abort_in_stage_2(self, step, metrics, flush):
        if self._run.path.name == "2" and step == 5:
            raise AbortedError("stopped")
        original_log(self, step, metrics, flush)

    with monkeypatch.context() as patch, pytest.raises(AbortedError):
        patch.setattr(CheckpointManager, "log_metrics", abort_in_stage_2)
        htrkit.train(mixed_dataset, steps=24, settings=FAST_SETTINGS, output=tmp_path / "interrupted")
    resumed = htrkit.train(mixed_dataset, steps=24, settings=FAST_SETTINGS, output=tmp_path / "interrupted")
    assert resumed.stages == expected.stages
    assert read_weights(resumed.path).fingerprint == read_weights(expected.path).fingerprint


def test_export_is_imported_and_trained_on_without_unlabeled_lines(run_cli):
    write_line_source(Path("letters"))
    Path("notes.txt").write_text("abc déz “ab”\n" * 50, encoding="utf-8")
    flags = [
        "--steps=4",
        "--text=notes.txt",
        "--json",
        *(f"--set={key}={value}" for key, value in FAST_SETTINGS.items()),
    ]
    result = run_cli("train", "letters", *flags).json()
    assert [stage["name"] for stage in result["stages"]] == ["labels and rendered lines", "language model"]
    charset = htrkit.load("runs/train-letters").head.charset
    assert "z" in charset
    assert "“" not in charset
    assert "already done" in run_cli("train", "letters", *flags).stderr
    assert "Next: htrkit train data" in run_cli("import", "letters").stderr
    tsv_path = Path("letters/train.tsv")
    tsv_path.write_text(tsv_path.read_text(encoding="utf-8").replace("\n", "a\n"), encoding="utf-8")
    assert run_cli("train", "letters", *flags).exit_code == 0
    assert htrkit.Dataset("data/letters")[0].text.endswith("a")


@pytest.mark.parametrize("options", [{"labeled": False}, {"train": 7, "val": 2}])
def test_too_few_labels_are_rejected_with_the_required_count(run_cli, options):
    process = run_cli("train", write_line_source(Path("few"), **options))
    assert (process.exit_code, "at least 20 are required" in process.stderr, Path("runs").exists()) == (2, True, False)


def make_predictions(*edit_counts):
    line_count, texts = len(edit_counts), ["a" * (20 - edit_count) for edit_count in edit_counts]
    return Predictions([""] * line_count, [""] * line_count, ["a" * 20] * line_count, texts)


def test_only_a_statistically_significant_increase_counts_as_worse():
    assert is_significantly_worse(make_predictions(3, 4, 3, 2), make_predictions(2, 2, 2, 2))
    assert not is_significantly_worse(make_predictions(5, 0, 3, 1), make_predictions(2, 2, 2, 2))
    assert not is_significantly_worse(make_predictions(2, 2), make_predictions(2, 2))
    assert "expect a CER of 10.0%" in format_conclusion(make_predictions(*[2] * 30), pages_are_unseen=True)


def test_rejected_stage_does_not_affect_the_final_weights(mixed_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(stage_sequence, "is_significantly_worse", lambda candidate, baseline: candidate != baseline)
    result = htrkit.train(mixed_dataset, steps=200, settings=FAST_SETTINGS | {"rounds": 1}, output=tmp_path / "run")
    assert [stage.kept for stage in result.stages[:2]] == [True, False]
    first_stage_tensors, final_tensors = (
        read_weights(run).tensors for run in (result.path / "stages" / "1", result.path)
    )
    assert all(tensor.equal(final_tensors[name]) for name, tensor in first_stage_tensors.items())

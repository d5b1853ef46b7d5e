import signal

import numpy as np
import pytest
from PIL import Image

import htrkit
from htrkit.core.errors import AbortedError
from htrkit.evaluation.error_rates import count_character_errors
from htrkit.storage.run_directory import RunDirectory
from htrkit.training.step import TrainingStep
from tests.factories import render_test_line, write_line_source

FAST_SETTINGS = {"hidden": 16, "lr": 0.02, "linear_lr_factor": 1}


@pytest.fixture(scope="module")
def probe_result(encoder_run, dataset_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("probe") / "run"
    return htrkit.probe(
        encoder_run, dataset_directory, labels=[8, "100%"], steps=150, settings=FAST_SETTINGS, output=directory
    )


def test_both_heads_converge_at_each_label_budget(probe_result):
    assert [(score.head, score.labels, score.split, score.lines) for score in probe_result.results] == [
        (head, labels, "test", 16) for labels in (8, 48) for head in ("linear", "bilstm")
    ]
    for score in probe_result.results:
        assert score.cer_interval[0] <= score.cer <= score.cer_interval[1]
        assert score.cer < (25 if score.labels == 48 else 60)
    assert probe_result.labels_used == {"validation on lines": 8}


def test_saved_weights_reproduce_the_validation_cer_at_any_batch_size(probe_result, dataset_directory):
    dataset, model = htrkit.Dataset(dataset_directory), htrkit.load(probe_result.path / "weights.safetensors")
    validation_lines = list(dataset.read_lines(dataset.get_split_indices("val")))
    texts = model.transcribe(validation_lines)
    assert (
        texts
        == [model.transcribe([line.image])[0] for line in validation_lines]
        == model.transcribe(validation_lines[::-1])[::-1]
    )
    assert count_character_errors([line.text for line in validation_lines], texts).rate == min(
        score.val_cer for score in probe_result.results
    )


def test_checkpoint_with_the_lowest_validation_cer_is_selected(probe_result):
    rows = RunDirectory(probe_result.path).read_rows("metrics.jsonl")
    for score in probe_result.results:
        assert score.val_cer == min(row["val_cer"] for row in rows if row["stage"] == score.name and "val_cer" in row)


def test_interrupted_probe_resumes_within_a_head(encoder_run, dataset_directory, tmp_path, monkeypatch):
    def run_probe(name):
        return htrkit.probe(
            encoder_run, dataset_directory, steps=20, settings=FAST_SETTINGS, device="cpu", output=tmp_path / name
        )

    expected, original_call, step_counter = run_probe("uninterrupted"), TrainingStep.__call__, iter(range(99))

    def interrupt_at_step_30(*arguments):
        if next(step_counter) == 30:
            signal.raise_signal(signal.SIGINT)
        return original_call(*arguments)

    monkeypatch.setattr(TrainingStep, "__call__", interrupt_at_step_30)
    with pytest.raises(AbortedError):
        run_probe("run")
    assert len(htrkit.inspect(tmp_path / "run").results) == 1
    assert run_probe("run").results == expected.results
    assert next(step_counter) == 40


def test_only_labels_within_the_budget_are_read_and_budgets_are_nested(
    encoder_run, dataset_directory, tmp_path, monkeypatch
):
    read_indices, read_strings = [], htrkit.Dataset.read_strings
    monkeypatch.setattr(
        htrkit.Dataset,
        "read_strings",
        lambda self, field, rows: read_indices[-1].update(rows.tolist()) or read_strings(self, field, rows),
    )
    for count in (5, 10):
        read_indices.append(set(range(48, 56)))
        htrkit.probe(
            encoder_run,
            dataset_directory,
            heads="linear",
            labels=count,
            split="val",
            steps=1,
            output=tmp_path / str(count),
        )
    assert read_indices[0] < read_indices[1] < set(range(56))
    assert list(map(len, read_indices)) == [8 + 5, 8 + 10]


def test_untrainable_lines_and_unknown_characters_are_reported(run_cli, encoder_run, tmp_path):
    source = write_line_source(tmp_path / "source", val=0)
    Image.fromarray(render_test_line("a")).save(source / "narrow.png")
    for split, row in (("train", "narrow.png\taaaa\n"), ("test", "images/new.png\ta[b]ß\n")):
        with (source / f"{split}.tsv").open("a", encoding="utf-8") as tsv_file:
            tsv_file.write(row)
    Image.fromarray(render_test_line("abcd")).save(source / "images/new.png")
    run_cli("import", source)
    process = run_cli("probe", encoder_run, "data/source", "--head=linear", "--labels=500", "--steps=3", "--json")
    result = process.json()
    assert "held out" in process.stderr
    assert "all of them are used" in process.stderr
    assert [item["source"] for item in result["skipped"]] == ["narrow"]
    assert (result["results"][0]["lines"], result["results"][0]["unknown_characters"]) == (17, "[]ß")
    assert np.isfinite(
        [row["loss"] for row in RunDirectory(tmp_path / result["path"]).read_rows("metrics.jsonl")]
    ).all()


def test_dataset_without_labels_is_rejected(run_cli, tmp_path):
    run_cli("import", write_line_source(tmp_path / "unlabeled", labeled=False))
    process = run_cli("probe", "random", "data/unlabeled")
    assert (process.exit_code, "0 transcribed training lines" in process.stderr) == (2, True)
    assert not (tmp_path / "runs").exists()

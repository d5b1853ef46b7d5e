import numpy as np
import pytest
import torch

import htrkit
from htrkit.models.serialization import read_weights
from htrkit.objectives import OBJECTIVES
from htrkit.storage.run_directory import RunDirectory
from htrkit.storage.tensor_file import load_tensors, save_tensors
from htrkit.tasks.pretraining_monitor import PretrainingMonitor
from tests.factories import SMALL_FLAGS, SMALL_SETTINGS, write_line_source


def test_quickstart_commands_succeed(run_cli):
    assert run_cli("render", "--lang", "fr", "--lines", "100", "--workers", "1").exit_code == 0
    process = run_cli("pretrain", "mae", "--steps", "30", *SMALL_FLAGS, "--json")
    result = process.json()
    assert result["loss_last"] < result["loss_first"]
    assert (result["steps"], result["lines_seen"], result["resumed_from"]) == (30, 120, 0)
    assert "last checkpoint is kept" in process.stderr
    assert "\x1b" not in process.stderr
    assert run_cli("inspect", result["path"], "--json", "--sheet", "preview.png").json() == result
    assert "mae-tiny-synthetic-fr" in run_cli("report").stdout


def test_rerun_skips_identical_settings_rejects_different_ones_and_overwrites_with_force(run_cli, dataset_directory):
    command = ["pretrain", "mae", dataset_directory, *SMALL_FLAGS, "-o", "run", "--steps"]
    run_cli(*command, 2)
    assert "already done" in run_cli(*command, 2, "--precision", "fp32").stderr
    process = run_cli(*command, 3)
    assert process.exit_code == 2
    assert "budget.steps: stored 2, requested 3" in process.stderr
    assert run_cli(*command, 3, "--force", "--json").json()["steps"] == 3
    assert run_cli(*command, 3, "--force", "--init", "run").exit_code == 2


@pytest.mark.parametrize("method", OBJECTIVES)
def test_test_split_is_never_read(method, dataset_directory, tmp_path, monkeypatch):
    read_indices, read_field = set(), htrkit.Dataset._read_field
    monkeypatch.setattr(
        htrkit.Dataset,
        "_read_field",
        lambda self, field, rows: read_indices.update(rows.tolist()) or read_field(self, field, rows),
    )
    settings = SMALL_SETTINGS | {"every": 2, "probe_steps": 2}
    result = htrkit.pretrain(
        method, dataset_directory, size="tiny", steps=4, settings=settings, output=tmp_path / "run"
    )
    assert read_indices == set(range(48 + 8))
    assert result.labels_used["inline probe on lines"] == 48 + 8


def test_inline_probe_selects_the_checkpoint(dataset_directory, tmp_path, monkeypatch):
    scores = iter([60.0, 30.0, 31.0, 50.0])
    monkeypatch.setattr(PretrainingMonitor, "_run_probe", lambda _: next(scores))
    settings = SMALL_SETTINGS | {"every": 2, "margin": 0}
    result = htrkit.pretrain(
        "mae", dataset_directory, size="tiny", steps=8, settings=settings, milestones=4, output=tmp_path / "run"
    )
    assert (result.kept_step, result.inline_cer) == (4, 30)
    fingerprints = [read_weights(path).fingerprint for path in sorted((result.path / "milestones").glob("step-*"))]
    assert len(set(fingerprints)) == 4
    assert read_weights(result.path).fingerprint == fingerprints[1]


def test_metrics_are_written_to_tensorboard(encoder_run):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(encoder_run / "tensorboard" / "pretrain")).Reload()
    rows = RunDirectory(encoder_run).read_rows("metrics.jsonl")
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([row["loss"] for row in rows])
    assert events.Scalars("rank")[-1].value == pytest.approx(rows[-1]["rank"])


@pytest.mark.parametrize(("method", "module_prefix"), [("mae", "decoder."), ("ijepa", "teachers.encoder.")])
def test_init_loads_the_weights_of_another_run(method, module_prefix, encoder_run, dataset_directory, tmp_path):
    result = htrkit.pretrain(
        method,
        dataset_directory,
        init=encoder_run,
        steps=1,
        settings=SMALL_SETTINGS | {"lr": 0},
        seed=5,
        output=tmp_path / "run",
    )
    initial_tensors, final_tensors = read_weights(encoder_run).tensors, read_weights(result.path).tensors
    loaded_names = [name for name in final_tensors if name.startswith(("encoder.", module_prefix))]
    assert all(
        torch.equal(final_tensors[name], initial_tensors[name.removeprefix("teachers.")]) for name in loaded_names
    )


def test_loaded_encoder_is_the_ema_teacher(dataset_directory, tmp_path):
    result = htrkit.pretrain(
        "ijepa", dataset_directory, size="tiny", steps=3, settings=SMALL_SETTINGS, output=tmp_path / "run"
    )
    tensors, weight = (
        read_weights(result.path).tensors,
        htrkit.load(result.path, device="cpu").encoder.projection.weight,
    )
    assert torch.equal(weight, tensors["teachers.encoder.projection.weight"])
    assert not torch.equal(weight, tensors["encoder.projection.weight"])


def test_siglip_excludes_unlabeled_lines_and_logs_the_reduced_contrastive_batch(run_cli, dataset_directory, tmp_path):
    run_cli("import", write_line_source(tmp_path / "unlabeled", labeled=False))
    process = run_cli("pretrain", "siglip", "--steps=1", *SMALL_FLAGS)
    assert (process.exit_code, "no transcribed training line" in process.stderr) == (2, True)
    process = run_cli(
        "pretrain", "siglip", "data/unlabeled", dataset_directory, "--steps=1", "--accumulate=2", *SMALL_FLAGS
    )
    assert process.exit_code == 0
    assert "excluded 48 training lines without text" in process.stderr
    assert "from 4 lines to 2" in process.stderr


def test_config_with_bom_and_crlf_is_parsed_and_set_takes_precedence(run_cli, dataset_directory, tmp_path):
    (tmp_path / "config.toml").write_bytes(b"\xef\xbb\xbfmask_ratio = 0.3\r\n[optimiser]\r\nlr = 0.5\r\n")
    run_cli(
        "pretrain",
        "mae",
        dataset_directory,
        "--steps=1",
        *SMALL_FLAGS,
        "--config=config.toml",
        "--set=lr=1e-4",
        "-o",
        "run",
    )
    settings = RunDirectory(tmp_path / "run").read_record()["settings"]
    assert (settings["objective"]["mask_ratio"], settings["optimiser"]["lr"]) == (0.3, 1e-4)


def test_triton_kernels_and_reference_implementations_give_the_same_loss_on_real_lines(shared_data_directory, tmp_path):
    pytest.importorskip("triton")
    data = htrkit.import_lines(shared_data_directory / "lines" / "en-stanford", output=tmp_path / "data").path
    options = {"size": "tiny", "steps": 2, "precision": "fp32", "settings": SMALL_SETTINGS | {"encoder.depth": 1}}
    results = [
        htrkit.pretrain("mae", data, kernels=name, output=tmp_path / name, **options) for name in ("triton", "torch")
    ]
    assert [result.kernels for result in results] == ["triton", "torch"]
    assert np.isclose(results[0].loss_last, results[1].loss_last, rtol=1e-3)


def test_init_rejects_renamed_tensors_but_accepts_a_different_decoder_depth(encoder_run, dataset_directory, tmp_path):
    options = {"steps": 1, "settings": SMALL_SETTINGS | {"decoder.depth": 3}}
    assert htrkit.pretrain("mae", dataset_directory, init=encoder_run, **options, output=tmp_path / "deeper").finished
    tensors, metadata = load_tensors(encoder_run / "weights.safetensors")
    renamed_path = tmp_path / "renamed.safetensors"
    renamed_tensors = {name.replace("decoder.output.", "decoder.renamed."): tensor for name, tensor in tensors.items()}
    save_tensors(renamed_path, renamed_tensors, {key: metadata[key] for key in ("encoder", "origin")})
    with pytest.raises(htrkit.UserError, match=r"no tensor decoder\.output\."):
        htrkit.pretrain("mae", dataset_directory, init=renamed_path, **options, output=tmp_path / "run")

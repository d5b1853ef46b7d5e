"""What lets supervised training replay as CUDA graphs, checked without a GPU."""

import signal
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

import htrkit
from htrkit.commands import probe as probe_command
from htrkit.core.errors import AbortedError
from htrkit.data import line_transform as line_transform_module
from htrkit.data import strip_table
from htrkit.data.batch import map_tensors, to_device
from htrkit.data.device_rows import DeviceRows
from htrkit.data.line_transform import LineTransform
from htrkit.data.sampling import DatasetSubset, Sampler
from htrkit.storage.run_directory import RunDirectory
from htrkit.tasks import probing, supervised
from htrkit.training.flat_batches import flatten_batches
from htrkit.training.optimizer import Optimizer
from htrkit.training.prefetch import prefetch_steps
from htrkit.training.step import TrainingStep

META = torch.device("meta")


class SpecCapturedError(Exception):
    pass


@pytest.fixture(scope="module")
def language_run(dataset_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("language")
    texts = [line.text for line in htrkit.Dataset(dataset_directory)]
    (directory / "fr.txt").write_text("\n\n".join(f"{a} {b}" for a in texts[:20] for b in texts[:20]), encoding="utf-8")
    settings = {"depth": 1, "context": 32}
    return htrkit.vlm_lm(directory / "fr.txt", size="tiny", steps=1, settings=settings, output=directory / "lm").path


WORKLOADS = {
    "linear probe": lambda data, lm, **options: htrkit.probe("random", data, heads="linear", size="tiny", **options),
    "BiLSTM probe": lambda data, lm, **options: htrkit.probe("random", data, heads="bilstm", size="tiny", **options),
    "CRNN": lambda data, lm, **options: htrkit.finetune("crnn", data, **options),
    "ViT": lambda data, lm, **options: htrkit.finetune("random", data, size="tiny", **options),
    "VLM": lambda data, lm, **options: htrkit.vlm_align("random", data, lm=lm, **options),
    "VLM on cached features": lambda data, lm, **options: htrkit.vlm_align(
        "random", data, lm=lm, settings={"encoder_rate": 0, "stride": 2, "noise": 0.1}, **options
    ),
    "DTrOCR": lambda data, lm, **options: htrkit.vlm_baseline("dtrocr", data, size="tiny", **options),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_never_synchronizes_and_has_few_shapes(name, dataset_directory, language_run, tmp_path, monkeypatch):
    """A tensor on the meta device has no values, so reading one, or a shape that depends on one, raises."""

    def capture_spec(spec, settings, budget, context, checkpoint_manager):
        raise SpecCapturedError(spec, settings, context)

    monkeypatch.setattr(supervised, "run_training", capture_spec)
    monkeypatch.setattr(
        probing,
        "run_concurrent_training",
        lambda jobs, context: capture_spec(jobs[0].spec, jobs[0].settings, 0, context, 0),
    )
    monkeypatch.setattr("htrkit.runtime.context.ExecutionContext.buckets_per_octave", 8)
    monkeypatch.setattr(
        torch.nn.LSTM, "forward", lambda lstm, x: (x @ lstm.weight_ih_l0[: lstm.hidden_size].T,)
    )  # slow on meta
    with pytest.raises(SpecCapturedError) as raised:
        WORKLOADS[name](dataset_directory, language_run, steps=100, device="cpu", output=tmp_path / "run")
    spec, settings, context = raised.value.args
    batches = [spec.load_batches(step) for step in range(60)]
    assert spec.graph_key
    assert len({flatten_batches(step_batches).shape_key for step_batches in batches}) <= 24
    optimizer = Optimizer(spec.model.to(META), settings, torch.float32, spec.lr_multipliers)
    loss = TrainingStep(spec.model, optimizer, replace(context, device=META, precision="fp32"))(batches[0])
    assert (loss.shape, loss.device) == ((), META)


def make_sampler(dataset_directory, line_transform, **options):
    dataset = htrkit.Dataset(dataset_directory)
    sources = [DatasetSubset(dataset, np.array(indices)) for indices in ([9, 3, 20, 7], [7, 40, 1])]
    return Sampler([*sources, sources[0]], 5, 0, line_transform, 4, **options)


def assert_same_batches(actual, expected):
    assert repr(map_tensors(actual, torch.Tensor.tolist)) == repr(map_tensors(expected, torch.Tensor.tolist))


@pytest.mark.parametrize("line_transform", [LineTransform(squeeze=1.5, straighten=True), LineTransform(canvas=True)])
def test_batches_from_a_strip_table_equal_those_read_from_disk(dataset_directory, line_transform, monkeypatch):
    expected = [make_sampler(dataset_directory, line_transform)(step) for step in range(4)]
    monkeypatch.setattr("htrkit.data.sampling.load_strip_table", strip_table.StripTable)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # so that the table counts as a GPU's
    sampler = make_sampler(dataset_directory, line_transform)
    assert isinstance(sampler(0)[0].strips, DeviceRows)
    with closing(
        prefetch_steps(lambda step: flatten_batches(sampler(step)), 1, max_workers=1, pin_memory=False)
    ) as loader:
        assert_same_batches(
            to_device([batches.unflatten() for batches in islice(loader, 3)], torch.device("cpu")), expected[1:]
        )


def test_each_line_is_straightened_once(dataset_directory, monkeypatch):
    straightened = []
    monkeypatch.setattr(line_transform_module, "straighten_line", lambda image, _: straightened.append(1) or image)
    sampler = make_sampler(dataset_directory, LineTransform(straighten=True))
    sampler.line_transform.count_frames(sampler.sources[0].dataset, sampler.sources[0].indices)
    for step in range(10):
        sampler(step)
    assert len(straightened) == 6


def test_concurrent_heads_equal_sequential_ones_also_after_an_interruption(
    encoder_run, dataset_directory, tmp_path, monkeypatch
):
    def run_probe(name):
        options = {"labels": [16, 32], "steps": 6, "settings": {"hidden": 8, "checks": 2}, "device": "cpu"}
        result = htrkit.probe(encoder_run, dataset_directory, **options, output=tmp_path / name)
        rows = RunDirectory(result.path).read_rows("metrics.jsonl")
        return result.results, sorted((row["stage"], row["step"], row["loss"]) for row in rows)

    expected = run_probe("sequential")
    original_call, step_indices = TrainingStep.__call__, iter(range(10**6))

    def interrupt_tenth_step(step, batches):
        if next(step_indices) == 9:
            signal.raise_signal(signal.SIGTERM)
        return original_call(step, batches)

    with monkeypatch.context() as patch:
        patch.setattr(probe_command, "count_concurrent_probes", lambda context, has_step_budget: 4)
        assert run_probe("concurrent") == expected
        patch.setattr(TrainingStep, "__call__", interrupt_tenth_step)
        with pytest.raises(AbortedError, match="saved at step 3"):
            run_probe("interrupted")
    assert len(list((tmp_path / "interrupted" / "states").glob("*.safetensors"))) == 4
    assert run_probe("interrupted") == expected
    assert not (tmp_path / "interrupted" / "states").exists()

"""Properties of every objective in the registry."""

import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import htrkit
from htrkit.core.serialization import flatten_mapping
from htrkit.data.batch import to_device
from htrkit.objectives import OBJECTIVES
from htrkit.tasks.pretraining_settings import resolve_pretraining_settings
from htrkit_kernels import select
from tests.factories import (
    SMALL_SETTINGS,
    compute_mean_loss,
    compute_relative_error,
    make_noise_batch,
    make_small_objective,
)


@pytest.mark.parametrize("method", OBJECTIVES)
def test_all_parameters_except_teachers_receive_gradients(method):
    objective, _ = make_small_objective(method)
    compute_mean_loss(objective, make_noise_batch([60, 33, 48])).backward()
    assert bool(objective.teachers) == (method in ("ijepa", "vjepa2", "moco"))
    for name, parameter in objective.named_parameters():
        assert (parameter.grad is None) == name.startswith("teachers."), name


@pytest.mark.parametrize("method", OBJECTIVES)
def test_loss_is_independent_of_padding_rows_including_single_strip_lines(method):
    objective, _ = make_small_objective(method, augmentation=1, contrast=True)
    widths = [1, 4, 7, 75, 53]
    unpadded, padded = make_noise_batch(widths), make_noise_batch(widths, buckets_per_octave=1)
    assert padded.packing.rows > unpadded.packing.rows
    assert compute_mean_loss(objective, padded).item() == pytest.approx(
        compute_mean_loss(objective, unpadded).item(), rel=1e-3
    )


@pytest.mark.parametrize("method", OBJECTIVES)
def test_kernel_gradients_match_the_reference_implementation(method):
    pytest.importorskip("triton")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    objective = make_small_objective(method, **({} if method == "vjepa2" else {"encoder.depth": 2}))[0].to(device)
    trainable = {name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad}
    batch = to_device(make_noise_batch([4, 75, 150], buckets_per_octave=2), device)
    gradients = []
    for kernels in ("torch", "triton"):
        assert select(kernels, device).kernels == kernels
        gradients.append(torch.autograd.grad(compute_mean_loss(objective, batch), list(trainable.values())))
    total_norm = torch.cat([gradient.flatten() for gradient in gradients[0]]).norm()
    for name, reference, actual in zip(trainable, *gradients, strict=True):
        if reference.norm() > 1e-5 * total_norm:  # BatchNorm cancels a preceding bias, leaving only rounding error
            assert compute_relative_error(actual, reference) < 1e-3, name


PAPER_SETTINGS = {
    "mae": {"mask_ratio": 0.75, "decoder.depth": 4, "decoder.width": 256, "decoder.heads": 8},
    "simmim": {"mask_ratio": 0.6},
    "ijepa": {"spans": 4, "shortest_span": 0.15, "longest_span": 0.25, "predictor.depth": 6, "momentum": 0.9999},
    "vjepa2": {"target_layers": 4, "predictor.depth": 12, "predictor.width": 384, "momentum": 0.999},
    "siglip": {"text.depth": 6, "text.width": 768, "vocabulary": 8192, "embedding": 256, "lr": 6e-4},
    "moco": {"windows": 4, "head_hidden": 4096, "embedding": 256, "temperature": 0.2, "momentum": 0.999},
}


@pytest.mark.parametrize("method", PAPER_SETTINGS)
def test_paper_recipe_matches_the_published_settings(method):
    real, synthetic = (
        resolve_pretraining_settings(OBJECTIVES[method], "paper", "base", is_synthetic)
        for is_synthetic in (False, True)
    )
    actual = flatten_mapping(asdict(real.objective) | asdict(real.optimiser))
    expected = {
        "batch": 32,
        "lr": 3e-4,
        "beta2": 0.95,
        "weight_decay": 0.1,
        "clip": 5,
        "warmup": 0.01,
    } | PAPER_SETTINGS[method]
    assert {key: actual[key] for key in expected} == expected
    assert (real.encoder.canvas, real.encoder.contrast, real.encoder.window, real.augmentation) == (True, False, 0, 1)
    assert synthetic.augmentation == (method == "moco")
    assert method != "moco" or synthetic.objective.temperature == 1


def test_documented_example_objective_trains(dataset_directory, tmp_path, monkeypatch):
    documentation = (Path(__file__).parents[2] / "docs" / "new-objective.md").read_text(encoding="utf-8")
    namespace = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", documentation, re.DOTALL)[1], namespace)
    monkeypatch.setitem(OBJECTIVES, "denoise", namespace["Denoise"])
    result = htrkit.pretrain(
        "denoise", dataset_directory, size="tiny", steps=30, settings=SMALL_SETTINGS, output=tmp_path / "run"
    )
    assert result.loss_last < result.loss_first / 2


def test_evaluation_encoder_is_the_teacher_if_there_is_one():
    objective, _ = make_small_objective("mae")
    assert objective.evaluation_encoder is objective.encoder
    objective.add_teacher("encoder", objective.encoder)
    assert objective.evaluation_encoder is objective.teachers["encoder"]

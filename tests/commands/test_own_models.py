"""Outside encoders and objectives, and htrkit's encoder in other PyTorch code."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import htrkit
from htrkit.data.batch import pack_images
from htrkit.tasks.frozen_encoders import build_random_control, is_external_source, load_external_model
from tests.documented_examples import read_example, write_example_module
from tests.factories import SMALL_FLAGS

PROBE_OPTIONS = {"steps": 2, "settings": {"hidden": 8, "checks": 1}}


def encode_images(encoder, images):
    return encoder.preprocess_and_encode(pack_images(images, np.arange(len(images))))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_probe_learns_from_a_module_and_leaves_it_unchanged(dataset_directory):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 48, (64, 16), 4, (0, 6)), nn.ReLU())
    (score,) = htrkit.probe(module, dataset_directory, heads="linear", steps=150, settings={"checks": 1}).results
    assert score.cer < 50
    assert module.training
    assert all(parameter.requires_grad for parameter in module.parameters())


def test_runs_of_plugins_load_without_importing_them(run_cli, dataset_directory, monkeypatch):
    write_example_module("new-objective.md", "class Denoise", "denoise", monkeypatch)
    write_example_module("python.md", "def build_encoder", "my_models", monkeypatch)
    flags = [*SMALL_FLAGS, "--set=every=0", "--set=corruption=1", "--steps=2", "-o", "runs/encoder"]
    assert run_cli("pretrain", "denoise:Denoise", dataset_directory, *flags).exit_code == 0
    probe_path = htrkit.probe("my_models:build_encoder", dataset_directory, **PROBE_OPTIONS).path
    del sys.modules["denoise"], sys.modules["my_models"]

    htrkit.load("runs/encoder")
    assert "my_models:build_encoder" in run_cli("report").stdout
    assert run_cli("inspect", probe_path).exit_code == 0
    with pytest.raises(htrkit.UserError, match="is a probe of my_models:build_encoder"):
        htrkit.load(probe_path)
    assert not {"denoise", "my_models"} & sys.modules.keys()


def test_pca_measures_a_module_and_its_random_control(dataset_directory):
    module = nn.Sequential(nn.Conv2d(1, 8, (64, 4), 4), nn.ReLU())
    result = htrkit.pca(dataset_directory, basis="strip", variance=0.5, encoders=module, **PROBE_OPTIONS)
    (alignment,) = result.alignment
    assert alignment.encoder == "Sequential"


def test_transformers_model_gives_one_frame_per_strip_independently_of_the_batch():
    import transformers

    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=2, num_attention_heads=1, intermediate_size=8)
    transformers.ViTModel(config).save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}')
    model, first_layer_model = (load_external_model(source, "default") for source in ("vit", "vit:layer=1"))
    images = [np.random.default_rng(0).integers(0, 256, (64, width), np.uint8) for width in (201, 6)]
    features = encode_images(model.encoder, images)

    assert features.shape == (51 + 2, 8)
    assert torch.equal(features[:51], encode_images(model.encoder, images[:1]))
    assert model.fingerprint != first_layer_model.fingerprint
    assert (first_layer_model.name, first_layer_model.origin["method"]) == ("vit layer=1", "vit")
    for other_encoder in (first_layer_model.encoder, build_random_control(model.encoder, 1)):
        assert not torch.allclose(features, encode_images(other_encoder, images))
    with pytest.raises(htrkit.UserError, match="layer is 3; expected at most 2"):
        load_external_model("vit:layer=3", "default")


def test_only_hub_names_and_references_are_external_sources():
    Path("experiments").mkdir()
    assert all(map(is_external_source, ["facebook/dinov2-small", "timm/resnet18.a1_in1k:layer=3", "a.b:build"]))
    assert not any(map(is_external_source, ["runs/typo", "experiments/typo", "random:depth=1", "builtin", Path("a/b")]))


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("missing_module:build", "cannot be imported"),
        ("builtins:dict", "expected a factory of a torch.nn.Module"),
        (nn.Flatten(), "without global pooling"),
        (nn.Conv2d(3, 4, 1), r"fails on a float32 image of shape \[1, 1, 64, 256\]"),
    ],
)
def test_invalid_encoder_is_rejected_before_a_run_is_created(dataset_directory, source, expected_message):
    with pytest.raises(htrkit.UserError, match=expected_message):
        htrkit.probe(source, dataset_directory)
    assert not Path("runs").exists()


def test_class_that_is_no_objective_is_rejected(dataset_directory):
    with pytest.raises(htrkit.UserError, match="is not a subclass"):
        htrkit.pretrain("torch.nn:Identity", dataset_directory)


def test_documented_training_loop_updates_an_encoder_that_matches_load(dataset_directory, encoder_run):
    source_code = read_example("python.md", "DataLoader") + read_example("python.md", "load_encoder")
    for placeholder, path in (("data/letters", dataset_directory), ("runs/mae-tiny-letters", encoder_run)):
        source_code = source_code.replace(f'"{placeholder}"', repr(str(path)))
    namespace = {}
    exec(source_code, namespace)
    encoder = htrkit.load_encoder(encoder_run, device="cpu")
    assert not any(map(torch.equal, encoder.parameters(), namespace["encoder"].cpu().parameters()))

    lines = list(htrkit.Dataset(dataset_directory).read_lines([0, 1, 2]))
    batch = htrkit.collate_lines(lines)
    features, frame_counts = encoder(batch.images, batch.widths)
    for index, expected in enumerate(htrkit.load(encoder_run, device="cpu").features(lines)):
        np.testing.assert_allclose(features[index, : frame_counts[index]].detach(), expected, atol=1e-4)
        assert not features[index, frame_counts[index] :].any()
    with pytest.raises(htrkit.UserError, match="outside 0 to 1"):
        encoder(batch.images * 255, batch.widths)

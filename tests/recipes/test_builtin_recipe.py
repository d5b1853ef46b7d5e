import numpy as np
import pytest
import torch

import htrkit
from htrkit.data.line import Line
from htrkit.data.manifest import Manifest
from htrkit.data.shard import GRAY_CODEC, write_shard
from htrkit.training.muon import orthogonalize_matrix
from htrkit.training.schedule import Budget
from recipes.builtin.corpus import load_sources, reconcile_text
from recipes.builtin.train import train_phase


def write_dataset(directory, split_by_text):
    image = np.random.default_rng(0).integers(0, 256, (64, 160), np.uint8)
    directory.mkdir(parents=True)
    write_shard(
        directory / "shard.h5", [Line(text, image, text, split) for text, split in split_by_text.items()], GRAY_CODEC
    )
    Manifest({}, ["shard.h5"], []).write(directory)


@pytest.fixture
def data_directory(tmp_path):
    write_dataset(tmp_path / "lines" / "a", {"l’eau": "train", "a [gap]": "train", "valid": "val", "tested": "test"})
    write_dataset(tmp_path / "pages" / "a", {"valid": "train", "tested": "train", "page": "val"})
    for kind in ("lines", "pages"):
        write_dataset(tmp_path / kind / "b", {"ꝑꝑꝑꝑꝑꝑꝑꝑ": "train"})
    return tmp_path


def test_conventions_are_reconciled():
    assert reconcile_text("„daſs“ l’a = b Sena=") == '"dass" l\'a = b Sena-'


def test_held_out_lines_and_editorial_markup_are_not_trained_on(data_directory):
    sources, charset = load_sources(data_directory, ["b"])
    assert [source.texts for source in sources] == [["l'eau"], ["page"]]
    assert "ꝑ" not in charset


def test_second_phase_continues_the_first_with_new_symbols(data_directory):
    first_path, second_path = (data_directory / name / "weights.safetensors" for name in ("first", "second"))
    train_phase(data_directory, first_path.parent, Budget(2), ["b"], None, 2)
    train_phase(data_directory, second_path.parent, Budget(1), [], first_path, 2)
    first_model, second_model = htrkit.load(first_path), htrkit.load(second_path)
    assert second_model.head.charset == first_model.head.charset + "ꝑ"
    assert second_model.origin["steps"] == 3
    assert not torch.equal(*(model.encoder.layers.downsample.weight for model in (first_model, second_model)))


@pytest.mark.parametrize("shape", [(8, 32), (32, 8)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-3
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(left.T @ orthogonalize_matrix(matrix) @ right.T, torch.eye(8), atol=0.6, rtol=0)

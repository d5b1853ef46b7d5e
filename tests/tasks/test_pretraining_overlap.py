import numpy as np
import pytest
from PIL import Image, ImageFilter

import htrkit
from htrkit.storage.tensor_file import load_tensors, save_tensors
from htrkit.tasks.pretraining_overlap import omit_signatures
from tests.factories import SMALL_SETTINGS

PROBE_OPTIONS = {"heads": "linear", "steps": 1}


def import_images(directory, image_numbers_by_split, recompress=False):
    """Import random line images with one shared text. With `recompress`, they are enlarged and saved as JPEG."""
    (source := directory / "source").mkdir(parents=True)
    for split, numbers in image_numbers_by_split.items():
        rows = []
        for number in numbers:
            pixels = np.random.default_rng(number).integers(0, 256, (16, 50), np.uint8)
            image = Image.fromarray(pixels).resize((200, 64)).filter(ImageFilter.GaussianBlur(1))
            name = f"copy{number}.jpg" if recompress else f"{number}.png"
            (image.resize((400, 128)) if recompress else image).save(source / name)
            rows.append(f"{name}\tthe same text\n")
        (source / f"{split}.tsv").write_text("".join(rows))
    return htrkit.import_lines(source, output=directory / directory.name).path


@pytest.fixture(scope="module")
def pretrained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("overlap")
    dataset_path = import_images(directory / "first", {"train": range(10), "val": [10], "test": [11]})
    return htrkit.pretrain(
        "mae", dataset_path, size="tiny", steps=1, settings=SMALL_SETTINGS, output=directory / "mae"
    ).path


def test_pretraining_lines_are_excluded_from_test_scores_also_of_derived_weights(pretrained_run, tmp_path, capsys):
    splits = {"train": range(20, 26), "val": [26], "test": [3, 4, 11, 27, 28]}
    dataset_path = import_images(tmp_path / "second", splits, recompress=True)
    result = htrkit.probe(pretrained_run, dataset_path, **PROBE_OPTIONS, output=tmp_path / "probe")
    assert (result.pretrained_on, result.results[0].lines) == (["copy3", "copy4"], 3)
    assert "2 of its 5 test lines are training lines of the pretraining dataset first" in capsys.readouterr().err
    assert "signatures" not in (result.path / "run.json").read_text()
    tuned = htrkit.finetune(result.path / "weights.safetensors", dataset_path, steps=1, output=tmp_path / "tuned")
    assert (tuned.pretrained_on, tuned.results[0].lines) == (["copy3", "copy4"], 3)


def test_run_without_signatures_is_checked_against_its_datasets(pretrained_run, tmp_path):
    (stored_run := tmp_path / "stored").mkdir()
    for name in ("run.json", "result.json"):
        (stored_run / name).write_bytes((pretrained_run / name).read_bytes())
    tensors, metadata = load_tensors(pretrained_run / "weights.safetensors")
    save_tensors(
        stored_run / "weights.safetensors", tensors, metadata | {"origin": omit_signatures(metadata["origin"])}
    )
    dataset_path = import_images(tmp_path / "second", {"train": range(20, 26), "val": [26], "test": [3, 4]})
    result = htrkit.probe(stored_run, dataset_path, **PROBE_OPTIONS, output=tmp_path / "probe")
    assert (result.pretrained_on, result.results[0].lines) == (["3", "4"], 2)  # no other line could be scored

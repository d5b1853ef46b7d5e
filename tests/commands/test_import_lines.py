import numpy as np
import pytest
from PIL import Image

import htrkit
from tests.factories import write_line_source


def test_export_and_import_round_trip(dataset_directory, run_cli):
    assert run_cli("export", dataset_directory, "-o", "out").exit_code == 0
    summary = run_cli("import", "out", "--json").json()
    assert summary | {"bytes": 0} == {
        "checked": 0,
        "model_labelled": 0,
        "path": "data/out",
        "lines": 72,
        "labelled": 72,
        "splits": {"train": 48, "val": 8, "test": 16},
        "bytes": 0,
        "skipped": [],
        "synthetic": False,
    }
    for before, after in zip(htrkit.Dataset(dataset_directory), htrkit.Dataset("data/out"), strict=True):
        assert (before.id, before.text, before.split) == (after.id, after.text, after.split)
        assert np.array_equal(before.image, after.image)
    assert run_cli("export", dataset_directory, "-o", "out").exit_code == 2


def test_invalid_lines_are_skipped_and_test_lines_never_leak_into_train(run_cli, tmp_path):
    source = write_line_source(tmp_path / "s", train=4, val=0, test=1)
    (source / "images/train0_0.png").write_bytes(b"")
    truncated_path = source / "images/train0_1.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:60])
    with (source / "train.tsv").open("a") as table:
        table.write("images/missing\x1b[2J.png\tx\n./images/test0_0.png\tx\n")
    process = run_cli("import", source)
    assert "(2 train, 0 val, 1 test)" in process.stdout
    assert all(reason in process.stdout for reason in ("empty file", "cannot be read", "no such image", "kept in test"))
    assert "\x1b" not in process.stdout
    assert len(run_cli("inspect", "data/s", "--json").json()["skipped"]) == 4


def test_images_with_the_same_name_get_distinct_ids(run_cli, tmp_path):
    first, second = write_line_source(tmp_path / "a", 2, 0, 0), write_line_source(tmp_path / "b", 2, 0, 0, seed=1)
    assert run_cli("import", first, second, "-o", "both").exit_code == 0
    assert len({line.id for line in htrkit.Dataset("both")}) == 4


def test_import_is_idempotent_and_a_changed_source_requires_force(run_cli, tmp_path):
    source = write_line_source(tmp_path / "s", 3, 0, 0)
    run_cli("import", source)
    assert "already imported" in run_cli("import", source).stderr
    (source / "train.tsv").write_text("images/train0_0.png\tcorrected\n")
    assert run_cli("import", source).exit_code == 2
    assert run_cli("import", source, "--force", "--json").json()["lines"] == 1
    (source / "train.tsv").write_text("images/missing.png\tx\n")
    assert run_cli("import", source, "--force").exit_code == 2
    assert htrkit.Dataset("data/s")[0].text == "corrected"


@pytest.mark.parametrize("output", ["s", ".", "s/images"])
def test_force_never_overwrites_the_input(run_cli, tmp_path, output):
    source = write_line_source(tmp_path / "s", 2, 0, 0)
    assert run_cli("import", source, "-o", output, "--force").exit_code == 2
    assert not list(tmp_path.rglob("*.h5"))


def test_contact_sheet_shows_lines_and_augmented_views(run_cli, dataset_directory):
    assert run_cli("inspect", dataset_directory, "--sheet", "plain.png").exit_code == 0
    assert run_cli("inspect", dataset_directory, "--sheet", "views.png", "--augment").exit_code == 0
    for name in ("plain.png", "views.png"):
        with Image.open(name) as contact_sheet:
            assert contact_sheet.height > 16 * 64
            assert (np.asarray(contact_sheet) == 30).any()
    assert run_cli("inspect", dataset_directory, "--sheet", "plain.png").exit_code == 2

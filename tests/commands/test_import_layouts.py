import io
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import htrkit
from tests.factories import render_test_line
from tests.page_factories import render_page_image, write_files

IMAGES = {f"{name}.png": Image.fromarray(render_test_line(name)) for name in ("ab", "cd")}


@pytest.fixture
def import_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda files: htrkit.Dataset(htrkit.import_lines(write_files(Path("source"), files), force=True).path)


@pytest.mark.parametrize(
    "labels",
    [
        {"labels.txt": "ab.png a, b\ncd.png c d\n"},
        {"metadata.jsonl": '{"text": "a, b", "n": [1], "file_name": "ab.png"}\n{"file_name": "cd.png", "text": "c d"}'},
        {"metadata.csv": 'file_name,writer,text\nab.png,1,"a, b"\ncd.png,2,c d'},
    ],
)
def test_label_files_are_read(import_files, labels):
    dataset = import_files(IMAGES | labels | {"README.txt": "Two lines."})
    assert ([line.text for line in dataset], dataset.skipped) == (["a, b", "c d"], [])


@pytest.mark.parametrize("labels", [{"text.txt": "ab one\ncd two"}, {"gt.json": '{"ab.png": "x", "cd.png": "y"}'}])
def test_unused_label_file_is_named(import_files, labels):
    assert [Path(item.source).name for item in import_files(IMAGES | labels).skipped] == list(labels)


def test_one_image_of_a_line_is_imported(import_files):
    dataset = import_files({"1.bin.png": IMAGES["ab.png"], "1.nrm.png": IMAGES["ab.png"], "1.gt.txt": "ab"})
    assert [(line.id, line.text) for line in dataset] == [("1.nrm", "ab")]


def test_equal_file_names_get_their_directories_as_ids(import_files):
    dataset = import_files({f"{name}/1.png": IMAGES["ab.png"] for name in "ab"})
    assert [line.id for line in dataset] == ["a_1", "b_1"]


def test_twelve_bit_image_equals_the_eight_bit_one(import_files):
    pixels = render_test_line("ab")
    (line,) = import_files({"a.png": Image.fromarray((pixels * (4095 / 255)).round().astype(np.uint16))})
    assert np.array_equal(line.image, pixels)


def test_double_page_is_not_a_line_but_a_large_line_is(import_files):
    page = np.tile(np.asarray(render_page_image())[50:350, 30:100], (2, 20))
    dataset = import_files({"spread.png": Image.fromarray(page), "line.png": IMAGES["ab.png"].resize((1400, 600))})
    assert [line.id for line in dataset] == ["line"]
    assert "htrkit segment" in dataset.skipped[0].reason


def test_zip_is_read_without_temporary_files_and_a_corrupt_member_is_skipped(import_files, monkeypatch):
    write_files(Path("source"), IMAGES | {"lists/a.tsv": "../ab.png\tab\n../cd.png\tcd"})
    with zipfile.ZipFile("lines.zip", "w") as archive:
        for path in Path("source").rglob("*"):
            archive.write(path)
    Path("lines.zip").write_bytes(Path("lines.zip").read_bytes().replace(b"IDAT", b"IDAX", 1))
    monkeypatch.setattr(tempfile, "tempdir", "missing")
    summary = htrkit.import_lines("lines.zip")
    assert (summary.labelled, "cannot be extracted" in summary.skipped[0].reason) == (1, True)


def test_hugging_face_parquet_is_read(import_files):
    import pyarrow.parquet

    buffer = io.BytesIO()
    IMAGES["ab.png"].save(buffer, "PNG")
    images = [{"bytes": content, "path": None} for content in (b"x", buffer.getvalue())]
    Path("source/data").mkdir(parents=True)
    table = pyarrow.table({"image": images, "text": ["x", "ab"]})
    pyarrow.parquet.write_table(table, "source/data/validation-00000-of-00001.parquet")
    dataset = import_files({})
    assert [(line.text, line.split) for line in dataset] == [("ab", "val")]
    assert np.array_equal(dataset[0].image, IMAGES["ab.png"])
    assert dataset.skipped[0].source.endswith(".parquet#0")
    with pytest.raises(htrkit.UserError, match="not a readable Parquet file"):
        import_files({"test.parquet": b"PAR1"})


@pytest.mark.parametrize("export_format", ["png", "parquet"])
def test_export_is_read_back_unchanged(import_files, export_format):
    texts = ["=SUM(A1)", '"a ""b"""', "'-1", "\x1b[31m", "a\\x1b", '"a, b"', ""]
    files = {f"{index}.gt.txt": text for index, text in enumerate(texts)}
    dataset = import_files(files | {f"{index}.png": IMAGES["ab.png"] for index in range(len(texts))})
    htrkit.export(dataset.path, "copy", format=export_format)
    rows = [row for path in Path("copy").glob("*.tsv") for row in path.read_text().splitlines()]
    assert not any(marker in row for row in rows for marker in ("\t=", '\t"', "\x1b"))
    copy = htrkit.Dataset(htrkit.import_lines(shutil.make_archive("copy", "zip", ".", "copy")).path)
    assert [(line.id, line.text, line.split) for line in copy] == [(line.id, line.text, line.split) for line in dataset]
    assert np.array_equal(copy[0].image, dataset[0].image)


@pytest.mark.parametrize("output", ["source", "source/new", "source/notes"])
def test_export_inside_a_source_is_not_imported(import_files, output):
    dataset = import_files(IMAGES | {"ab.gt.txt": "ab", "notes/a.md": ""})
    htrkit.export(dataset.path, output, force=True)
    assert [line.origin for line in import_files({})] == [line.origin for line in dataset]


def test_forced_export_replaces_only_unchanged_outputs(import_files):
    dataset = import_files({"images/ab.png": IMAGES["ab.png"].resize((200, 128))})
    original = Path("source/images/ab.png").read_bytes()
    with pytest.raises(htrkit.UserError, match="no record of writing it"):
        htrkit.export(dataset.path, "source", force=True)
    assert Path("source/images/ab.png").read_bytes() == original
    for _ in range(2):
        htrkit.export(dataset.path, "copy", force=True)
    Path("copy/train.tsv").write_text("images/ab.png\tcorrected\n")
    with pytest.raises(htrkit.UserError, match="has changed"):
        htrkit.export(dataset.path, "copy", force=True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs ulimit")
def test_file_size_limit_gives_one_message(tmp_path):
    write_files(tmp_path / "source", IMAGES)
    command = ["sh", "-c", 'ulimit -f 4; exec "$0" -B -m htrkit import source', sys.executable]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (process.returncode, "too large" in process.stderr, "Traceback" in process.stderr) == (1, True, False)

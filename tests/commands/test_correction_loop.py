"""The correction loop: `train`, `transcribe`, `suggest`, `evaluate` and `inspect` in three rounds."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
from lxml import etree
from PIL import Image

import htrkit
from htrkit.models.serialization import read_weights
from tests.factories import ALPHABET
from tests.page_factories import build_page_xml, get_line_geometry, render_page_image, write_files
from tests.scan_factories import render_scan

PAGE_COUNT, LINES_PER_PAGE = 10, 5
SETTINGS = {"channels": 8, "width": 32, "hidden": 0, "straighten": False, "rounds": 0, "rendered": 0, "order": 2}
TRAIN_ARGUMENTS = ["train", "letters.zip", "--steps=80", *(f"--set={key}={value}" for key, value in SETTINGS.items())]
RUN = Path("runs/train-letters")
KILL_AT_STEP_50 = """
import os, signal
from htrkit.cli import main
from htrkit.training.checkpointing import CheckpointManager
CheckpointManager.log_metrics = lambda self, step, *_, **__: step < 50 or os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def get_references(page_index):
    return ["".join(Random(f"{page_index} {row}").choices(ALPHABET, k=8)) for row in range(LINES_PER_PAGE)]


def write_export(labeled_page_count):
    for index in range(PAGE_COUNT):
        texts = get_references(index)
        geometries = [get_line_geometry(row, text) for row, text in enumerate(texts)]
        labels = texts if index < labeled_page_count else [None] * LINES_PER_PAGE
        xml = build_page_xml("alto", f"p{index}.png", labels, geometries)
        write_files(Path("editor"), {f"p{index}.png": render_page_image(texts), f"p{index}.xml": xml})
    shutil.make_archive("letters", "zip", "editor")


def correct_and_export(directory, page_index):
    """Load the filled pages into the editor, and retype one page with a new symbol, so that every line changes."""
    for path in Path(directory).glob("*.xml"):
        tree = etree.parse(path)
        lines = tree.findall(".//{*}TextLine") if path.stem == f"p{page_index}" else []
        for line, text in zip(lines, get_references(page_index), strict=False):
            line.find("{*}String").set("CONTENT", f"{text}{page_index}")
        tree.write(f"editor/{path.name}")
    shutil.make_archive("letters", "zip", "editor")


def read_validation_pages():
    (path,) = (RUN / "predictions").glob("*.jsonl")
    return {json.loads(row)["page"] for row in path.read_bytes().splitlines()}


@pytest.mark.skipif(sys.platform == "win32", reason="requires SIGKILL")
def test_three_rounds_use_exactly_the_written_and_checked_lines_and_survive_a_kill(run_cli):
    write_export(labeled_page_count=5)
    trained_pages, labeled_pages = set(), {f"p{index}" for index in range(5)}
    for round_number, checked in ((1, []), (2, ["--checked=p9"]), (3, [])):
        if round_number == 2:
            old_fingerprint = read_weights(RUN).fingerprint
            process = subprocess.run([sys.executable, "-c", KILL_AT_STEP_50, *TRAIN_ARGUMENTS, *checked], check=False)
            assert (process.returncode, read_weights(RUN).fingerprint) == (-signal.SIGKILL, old_fingerprint)
            labeled_pages.add("p9")
        process = run_cli(*TRAIN_ARGUMENTS, *checked, "--json")
        result = process.json()
        assert ("Resuming" in process.stderr) == (round_number == 2)
        assert (result["round"], result["results"][0]["labels"]) == (round_number, LINES_PER_PAGE * len(labeled_pages))
        assert 0 < result["results"][0]["lines"] <= result["results"][0]["labels"] / 5
        assert trained_pages.isdisjoint(read_validation_pages())
        trained_pages |= labeled_pages - read_validation_pages()
        (score,) = run_cli("evaluate", RUN, "letters.zip", "--json").json()["results"]
        assert score.items() <= result["results"][0].items()
        assert run_cli("transcribe", RUN, "letters.zip", "--format=alto", "-o", round_number).exit_code == 0
        correct_and_export(str(round_number), 4 + round_number)
        labeled_pages.add(f"p{4 + round_number}")

    suggestions = run_cli("suggest", RUN, "letters.zip", "--check", "--json").json()["results"]
    assert {(line["page"], line["line_number"]) for line in suggestions} == {("p8", row + 1) for row in range(5)}
    (score,) = run_cli("evaluate", "3", "letters.zip", "--json").json()["results"]
    assert (score["lines"], score["cer"] > 0) == (LINES_PER_PAGE, True)  # p7: the other references are not predictions
    summary = run_cli("inspect", RUN / "weights.safetensors", "--json").json()
    assert (summary["kind"], summary["origin"]["labels"]) == ("CTC recognizer", 40)
    assert ALPHABET in summary["charset"]
    assert "Contains no n-grams" in run_cli("inspect", RUN / "weights.safetensors").stdout


def test_bare_pages_are_segmented_and_used_without_labels(run_cli):
    write_files(Path("editor"), {"cover.png": Image.new("L", (600, 800), 220)})
    write_export(labeled_page_count=PAGE_COUNT)
    Image.fromarray(render_scan(row_count=24)[0]).save("scans.pdf")
    settings = SETTINGS | {"rounds": 1}
    result = htrkit.train(["letters.zip", "scans.pdf"], steps=4, settings=settings)
    assert (result.path, result.stages[1].name) == (RUN, "self-training 1")
    assert len(htrkit.Dataset("data/scans-scans")) == 24
    assert htrkit.train(["letters.zip", "scans.pdf"], steps=4, settings=settings) == result
    assert "at least 20 are required" in run_cli("train", "scans.pdf").stderr

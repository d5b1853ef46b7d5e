"""The shipped weights."""

from pathlib import Path

from rapidfuzz.distance import Levenshtein

import htrkit
from htrkit.models.serialization import read_weights
from htrkit.pretrained import BUILTIN_WEIGHTS_PATH, resolve_run_path


def test_weights_are_small_and_contain_no_language_model():
    weights = read_weights(Path("builtin"))
    assert BUILTIN_WEIGHTS_PATH.stat().st_size < 10e6
    assert {name.split(".")[0] for name in weights.tensors} == {"encoder", "ctc"}


def test_an_existing_run_named_builtin_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_run_path("builtin") == BUILTIN_WEIGHTS_PATH
    (tmp_path / "builtin").mkdir()
    assert resolve_run_path("builtin") == Path("builtin")


def test_reads_rendered_lines(tmp_path):
    lines = list(htrkit.Dataset(htrkit.render("en", lines=12, family="Kalam", workers=1, output=tmp_path / "a").path))
    texts = htrkit.load("builtin").transcribe(lines)
    error_count = sum(Levenshtein.distance(line.text, text) for line, text in zip(lines, texts, strict=True))
    assert error_count < 0.1 * sum(len(line.text) for line in lines)


def test_score_on_a_training_collection_has_a_notice(shared_data_directory, run_cli):
    run_cli("import", shared_data_directory / "hands" / "peraire", "-o", "data")
    assert "was trained on this collection" in run_cli("evaluate", "builtin", "data").stderr

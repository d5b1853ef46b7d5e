import json
import shutil
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

import htrkit
from htrkit import Dataset, UserError


def read_stored_lines(directory):
    return [(line.id, line.text, line.split, line.origin, line.image.tobytes()) for line in Dataset(directory)]


@pytest.fixture(scope="module")
def reference_render(tmp_path_factory):
    """Settings large enough for two workers and several shards, and the lines that one worker renders from them."""
    directory = tmp_path_factory.mktemp("reference_render")
    (directory / "words.txt").write_text(
        " ".join(f"{index}é" if index % 4 else f"{index}\n\n" for index in range(3000)), "utf-8"
    )
    settings = {"lang": "fr", "lines": 3000, "text": str(directory / "words.txt"), "seed": 5}
    htrkit.render(**settings, workers=1, output=directory / "dataset")
    return SimpleNamespace(
        settings=settings, directory=directory / "dataset", lines=read_stored_lines(directory / "dataset")
    )


def test_render_without_inputs_covers_every_language_and_split(tmp_path):
    command = [sys.executable, "-m", "htrkit", "render", "--lang", "all", "--lines", "100", "--json"]
    result = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    assert result["path"] == "data/synthetic-all"
    assert result["splits"] == {"train": 90, "val": 5, "test": 5}
    languages = Counter(line.language for line in Dataset(tmp_path / result["path"]))
    assert languages == dict.fromkeys(["de", "en", "es", "fr", "it"], 20)


def test_workers_render_identical_lines_from_a_script_without_a_main_guard(reference_render, tmp_path):
    (tmp_path / "script.py").write_text(
        f"import htrkit\nhtrkit.render(**{reference_render.settings}, workers=2, output='x')"
    )
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.count("workers: 2") == 1
    assert read_stored_lines(tmp_path / "x") == reference_render.lines


def test_parts_combine_into_the_same_lines(reference_render, tmp_path):
    for part in (3, 1, 2):
        htrkit.render(**reference_render.settings, part=f"{part}/3", output=tmp_path / str(part))
    assert read_stored_lines(tmp_path) == reference_render.lines


def test_resumed_render_writes_only_the_missing_shards(reference_render, tmp_path):
    directory = shutil.copytree(reference_render.directory, tmp_path / "copy")
    missing_shard, *existing_shards = sorted(directory.glob("*.h5"))
    missing_shard.rename(directory / f".{missing_shard.name}.1.partial")
    inodes = [shard.stat().st_ino for shard in existing_shards]
    htrkit.render(**reference_render.settings, output=directory)
    assert read_stored_lines(directory) == reference_render.lines
    assert [shard.stat().st_ino for shard in existing_shards] == inodes


def test_changed_settings_are_rejected_unless_forced(reference_render, tmp_path):
    directory = shutil.copytree(reference_render.directory, tmp_path / "copy")
    changed_settings = reference_render.settings | {"seed": 6, "lines": 40, "output": directory}
    with pytest.raises(UserError, match="seed: stored 5, requested 6"):
        htrkit.render(**changed_settings)
    assert htrkit.render(**changed_settings, force=True).lines == 40
    assert len(list(directory.glob("*.h5"))) == 1


def test_insufficient_disk_space_raises_before_any_shard_is_replaced(reference_render, tmp_path, monkeypatch):
    directory = shutil.copytree(reference_render.directory, tmp_path / "copy")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    with pytest.raises(UserError, match="MB are free"):
        htrkit.render(**reference_render.settings | {"lines": 10**6}, output=directory, force=True)
    assert len(Dataset(directory)) == len(reference_render.lines)


def test_cyrillic_text_uses_only_the_fonts_that_support_it(tmp_path):
    (tmp_path / "a.txt").write_text("цапля стояла у старой мельницы 鷺 и ждала рыбу до самого утра", "utf-8")
    summary = htrkit.render("ru", lines=30, text=tmp_path / "a.txt", output=tmp_path / "out")
    lines = list(Dataset(summary.path))
    assert {line.origin[:5] for line in lines} == {"Cavea", "Great", "Pacif"}
    assert not any("鷺" in line.text for line in lines)
    assert any("鷺, which no font supports" in item.reason for item in summary.skipped)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"lines": 0}, "--lines 0"),
        ({"workers": 0}, "--workers 0"),
        ({"part": "3/2"}, "--part 3/2"),
        ({"part": "1/99", "lines": 5}, "at most 5 parts"),
        ({"lang": "../fr"}, "language code"),
        ({"lang": "nl"}, "--text"),
        ({"text": "absent"}, "absent: no such file"),
        ({"text": "han.txt"}, r"han\.txt: no font can render"),
        ({"fonts": "han.txt"}, r"han\.txt: corrupt, or not a font"),
        ({"fonts": "."}, "contains no fonts"),
    ],
)
def test_invalid_arguments_raise_and_write_nothing(tmp_path, monkeypatch, settings, expected_message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "han.txt").write_text("白鷺立在水邊" * 20, "utf-8")
    with pytest.raises(UserError, match=expected_message):
        htrkit.render(**settings)
    assert [path.name for path in tmp_path.iterdir()] == ["han.txt"]


def test_spanish_in_a_font_with_empty_glyphs_has_correct_labels(shared_data_directory, tmp_path):
    font_path, text_directory = (
        shared_data_directory / "fonts-odd" / "femkeklaver.ttf",
        shared_data_directory / "text" / "es",
    )
    htrkit.render("es", lines=300, fonts=font_path, text=text_directory, output=tmp_path)
    assert {character for line in Dataset(tmp_path) for character in line.text} & set("ñÁ¿¡áé") == set("áé")


def test_characters_and_family_control_line_length_and_font(tmp_path):
    lines = list(Dataset(htrkit.render(lines=100, characters=10, family="Delius", output=tmp_path / "short").path))
    assert 8 < sum(len(line.text) for line in lines) / 100 < 17
    assert len({line.origin for line in lines}) == 1
    for overrides, expected_message in (
        ({"characters": 15}, "characters"),
        ({"family": "Delious"}, "did you mean Delius"),
    ):
        with pytest.raises(UserError, match=expected_message):
            htrkit.render(**{"lines": 100, "characters": 10, "family": "Delius"} | overrides, output=tmp_path / "short")

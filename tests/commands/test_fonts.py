import json
import shutil
import subprocess

import pytest
from PIL import Image
from typer.testing import CliRunner

import htrkit
from htrkit.cli import app
from htrkit.synthesis.font_lists import list_starter_font_files

FAMILIES = [
    ("ofl/quill", "Quill", "HANDWRITING", "OFL.txt"),
    ("apache/reed", "Reed", "HANDWRITING", "LICENSE.txt"),
    ("ofl/print", "Print", "SERIF", "OFL.txt"),
    ("ofl/ruled", "Playwrite XX Guides", "HANDWRITING", "OFL.txt"),
    ("ofl/stray", "Stray", "HANDWRITING", "notes.txt"),
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for family_directory, name, category, license_file in FAMILIES:
        (root / family_directory).mkdir(parents=True)
        (root / family_directory / "METADATA.pb").write_text(f'name: "{name}"\ncategory: "{category}"\n')
        (root / family_directory / license_file).write_text("terms")
        shutil.copy(list_starter_font_files()[2], root / family_directory / "Hand[wght].ttf")
    identity_options = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["config", "uploadpack.allowFilter", "true"], ["add", "."], ["commit", "-m", "fonts"]):
        subprocess.run(["git", *identity_options, *arguments], cwd=root, check=True, capture_output=True)
    return root


def test_fetch_downloads_licensed_handwriting_families_into_the_default_fonts(repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    initial_font_count = len(htrkit.list_fonts().fonts)
    fetched = htrkit.fetch_fonts(repository.as_uri())
    assert fetched.families == ["Reed", "Quill"]
    assert [item.source for item in fetched.skipped] == ["Playwrite XX Guides", "Stray"]
    files = sorted(path.relative_to(fetched.path).as_posix() for path in fetched.path.glob("*/[!.]*"))
    assert files == ["quill/Hand[wght].ttf", "quill/OFL.txt", "reed/Hand[wght].ttf", "reed/LICENSE.txt"]
    assert len(htrkit.list_fonts().fonts) == initial_font_count + 2


def test_forced_fetch_restores_a_family_unless_it_was_edited(repository, tmp_path):
    htrkit.fetch_fonts(repository, output=tmp_path)
    (tmp_path / "quill" / "OFL.txt").write_text("changed")
    (tmp_path / "reed" / "LICENSE.txt").rename(tmp_path / "reed" / "notes.txt")
    assert htrkit.fetch_fonts(repository, output=tmp_path).families == ["Reed", "Quill"]
    assert not (tmp_path / "reed" / "LICENSE.txt").exists()
    fetched = htrkit.fetch_fonts(repository, output=tmp_path, force=True)
    assert "has changed" in {item.source: item.reason for item in fetched.skipped}["Quill"]
    assert [path.read_text() for path in sorted(tmp_path.glob("*/*.txt"))] == ["changed", "terms", "terms"]


def test_a_failed_fetch_names_the_source_and_writes_nothing(tmp_path):
    with pytest.raises(htrkit.UserError, match="absent: git could not fetch"):
        htrkit.fetch_fonts(tmp_path / "absent", output=tmp_path / "fonts")
    assert not list(tmp_path.iterdir())


def test_check_reports_each_charset_and_writes_a_contact_sheet(tmp_path):
    shutil.copy(list_starter_font_files()[0], tmp_path / "good.TTF")
    (tmp_path / "bad.otf").write_text("no font")
    arguments = ["fonts", "check", str(tmp_path), "--sheet", str(tmp_path / "sheet.png"), "--json"]
    report = json.loads(CliRunner().invoke(app, arguments).stdout)
    (font,) = report["fonts"]
    assert (font["family"], font["axes"], font["lacks"]) == ("Caveat", ["wght"], "")
    assert [item["source"] for item in report["skipped"]] == [str(tmp_path / "bad.otf")]
    with Image.open(tmp_path / "sheet.png") as contact_sheet:
        assert contact_sheet.crop((0, 40, contact_sheet.width, contact_sheet.height)).getextrema()[0] < 64

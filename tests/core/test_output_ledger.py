import json
import shutil

import pytest

import htrkit
from htrkit.core.errors import UserError
from htrkit.core.filesystem import list_visible_entries, require_new_path, write_text
from htrkit.core.output_ledger import LEDGER_FILE
from htrkit.storage.run_directory import open_run


def create_run(directory, force=False):
    with open_run(directory, {}, {}, force, {}) as run:
        run.write_rows("predictions/linear-24.jsonl", [{"id": "a", "text": "b"}])
        run.write_result({})


def test_force_replaces_only_an_unchanged_output(tmp_path):
    write_text(tmp_path / "old" / "a b.tsv", "model")
    path = shutil.copytree(tmp_path / "old", tmp_path / "copy") / "a b.tsv"
    require_new_path(path, force=True)
    with pytest.raises(UserError, match="pass --force"):
        require_new_path(path, force=False)
    path.write_text("human")
    with pytest.raises(UserError, match="has changed"):
        require_new_path(path, force=True)
    with pytest.raises(UserError, match="no record"):
        require_new_path(shutil.copy(tmp_path / "old" / "a b.tsv", tmp_path / "other.tsv"), force=True)


@pytest.mark.parametrize("has_ledger", [True, False])
def test_force_clears_a_run_and_keeps_other_files(tmp_path, has_ledger):
    create_run(tmp_path)
    create_run(tmp_path / "stages" / "1")
    (tmp_path / "predictions" / "other-tool.tsv").write_text("a\tb")
    for path in [] if has_ledger else list(tmp_path.rglob(LEDGER_FILE)):
        path.unlink()
    with open_run(tmp_path, {"seed": 1}, {}, True, {}):
        assert [path.name for path in list_visible_entries(tmp_path)] == ["predictions", "run.json"]
        assert [path.name for path in list_visible_entries(tmp_path / "predictions")] == ["other-tool.tsv"]


@pytest.mark.parametrize(
    "name", ["predictions/linear-24.jsonl", "predictions/other-tool.jsonl", "stages/1/result.json"]
)
def test_force_deletes_nothing_from_a_run_with_an_edited_or_foreign_file(tmp_path, name):
    create_run(tmp_path)
    create_run(tmp_path / "stages" / "1")
    (tmp_path / name).write_text("edited")
    with pytest.raises(UserError, match=name):
        create_run(tmp_path, force=True)
    assert (tmp_path / name).read_text() == "edited"
    assert (tmp_path / "result.json").exists()


def test_force_refuses_another_programs_run_record_and_manifest(tmp_path):
    for name in ("run.json", "manifest.json"):
        (tmp_path / name).write_text(json.dumps({"type": "Manifest"}))
    with pytest.raises(UserError, match=r"run\.json: exists"):
        create_run(tmp_path, force=True)
    with pytest.raises(UserError, match=r"manifest\.json: exists"):
        htrkit.render(lines=4, family="Caveat", output=tmp_path, force=True)

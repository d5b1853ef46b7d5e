import json

import pytest

from htrkit.core.errors import SkippedItem, UserError
from htrkit.data.manifest import Manifest, read_manifest


def test_manifest_round_trips_without_coercing_settings_or_file_names(tmp_path):
    non_utf8_name = "caf\udce9.png"
    settings = {"lines": 4, "ratio": 4.0, "files": {non_utf8_name: [1, True, None]}}
    expected = Manifest(settings, ["shard-0.h5"], [SkippedItem(non_utf8_name, "empty")], (2, 3))
    expected.write(tmp_path)
    actual = read_manifest(tmp_path / "manifest-2-of-3.json")
    assert actual == expected
    assert json.dumps(actual.settings) == json.dumps(settings)


@pytest.mark.parametrize(
    ("key", "value"),
    [("settings", []), ("shards", "shard-0.h5"), ("shards", [1]), ("skipped", [{}]), ("part", [1]), ("part", ...)],
)
def test_invalid_or_missing_field_error_names_the_file_and_key(tmp_path, key, value):
    Manifest({}, ["shard-0.h5"]).write(tmp_path)
    path = tmp_path / "manifest.json"
    stored = json.loads(path.read_text()) | {key: value}
    if value is ...:
        del stored[key]
    path.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=rf"manifest\.json: corrupt manifest \({key}"):
        read_manifest(path)

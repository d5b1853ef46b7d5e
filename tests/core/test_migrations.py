"""The expected values are literals in the stored format. Never change one to make a test pass."""

import json

import pytest

from htrkit.core.errors import SettingsMismatchError
from htrkit.core.migrations import encode_basis_key, fill_missing_flags, omit_default_render_settings
from htrkit.core.serialization import require_same_settings


def test_only_missing_flags_that_are_requested_false_are_filled():
    stored = {"seed": 1, "stored_flag": True}
    requested = {"seed": 2, "stored_flag": False, "disabled_flag": False, "enabled_flag": True, "zero_count": 0}
    assert fill_missing_flags(stored, requested) == {"seed": 1, "stored_flag": True, "disabled_flag": False}
    assert stored == {"seed": 1, "stored_flag": True}


def test_settings_stored_before_a_flag_existed_match_only_while_it_is_disabled(tmp_path):
    stored = {"encoder": {"width": 32}}
    require_same_settings(tmp_path, stored, {"encoder": {"width": 32, "straighten": False}})
    with pytest.raises(SettingsMismatchError, match=r"encoder\.straighten: stored None, requested True"):
        require_same_settings(tmp_path, stored, {"encoder": {"width": 32, "straighten": True}})


@pytest.mark.parametrize(("straighten", "expected_key"), [(False, "e3826645be8d83d9"), (True, "94d3b5c7eb971567")])
def test_basis_key_matches_the_stored_format(straighten, expected_key):
    assert encode_basis_key("0123abcd", "line", True, False, [3, 1, 2], straighten) == expected_key


@pytest.mark.parametrize(
    ("characters", "expected_json"),
    [(42, '{"lang": ["fr"], "lines": 42}'), (10, '{"characters": 10, "lang": ["fr"], "lines": 42}')],
)
def test_render_settings_omit_only_the_default_line_length(characters, expected_json):
    settings = {"characters": characters, "lang": ["fr"], "lines": 42}
    assert json.dumps(omit_default_render_settings(settings)) == expected_json

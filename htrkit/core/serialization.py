"""JSON files, and comparison of stored settings with requested settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from htrkit.core.errors import SettingsMismatchError, UserError
from htrkit.core.filesystem import write_text
from htrkit.core.migrations import fill_missing_flags


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, default=str) + "\n")


def read_json(path: Path, max_format_version: int | None = None) -> dict[str, Any]:
    """Read a JSON object. Raise `UserError` if it is corrupt or its "format" exceeds `max_format_version`."""
    try:
        value = dict(json.loads(path.read_bytes()))
        is_too_new = max_format_version is not None and value["format"] > max_format_version
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path}: corrupt ({error}); restore it from a backup, or regenerate it") from error
    if is_too_new:
        raise UserError(f"{path}: format {value['format']} is newer than this release supports; upgrade htrkit")
    return value


def require_same_settings(directory: Path, stored: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
    """Raise `SettingsMismatchError`, listing each differing key, if `requested` differs from `stored`."""
    requested = flatten_mapping(json.loads(json.dumps(requested, default=str)))
    stored = fill_missing_flags(flatten_mapping(stored), requested)
    differences = "".join(
        f"\n  {key}: stored {stored.get(key)}, requested {requested.get(key)}"
        for key in stored | requested
        if stored.get(key) != requested.get(key)
    )
    if differences:
        raise SettingsMismatchError(
            f"{directory}: was created with different settings:{differences}\n"
            "Specify another -o, or pass --force to overwrite it."
        )


def flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings to dotted keys: {"a": {"b": 1}} becomes {"a.b": 1}."""
    flattened: dict[str, Any] = {}
    for key, value in mapping.items():
        flattened |= flatten_mapping(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flattened

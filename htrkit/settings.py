"""Override fields of frozen settings dataclasses by dotted name, from a recipe, a TOML file or `--set`."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from htrkit.core.errors import UserError, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.core.serialization import flatten_mapping

Settings = TypeVar("Settings")
Overrides = Mapping[str, Any]


def setting(default: Any, low: float = 0, high: float = math.inf) -> Any:
    """Declare a numeric dataclass field whose overrides must be in the range [`low`, `high`]."""
    return field(default=default, metadata={"range": (low, high)})


def apply_overrides(settings: Settings, *override_layers: Overrides) -> Settings:
    """Return a copy of `settings` with `override_layers` validated and applied in order.

    A key is `section.name`, or `name` alone if that is unambiguous.
    """
    names = list(flatten_mapping(asdict(settings)))  # type: ignore[call-overload]
    for overrides in override_layers:
        for key, value in flatten_mapping(overrides).items():
            matches = [key] if key in names else [name for name in names if name.endswith(f".{key}")]
            if len(matches) > 1:
                raise UserError(f"the setting {key!r} is ambiguous; specify one of {', '.join(matches)}")
            if not matches:
                require_choice("setting", key, names)
            settings = _replace_field(settings, matches[0].split("."), value, matches[0])
    return settings


def read_config(config_path: StrPath | None) -> Overrides:
    """Return the overrides in the TOML file `config_path`, or no overrides if it is None."""
    if config_path is None:
        return {}
    try:
        return tomllib.loads(Path(config_path).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{config_path}: is not UTF-8; save it as UTF-8") from error
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"{config_path}: cannot be read as TOML ({error}); correct it") from error


def _replace_field(settings: Any, field_path: list[str], value: Any, dotted_name: str) -> Any:
    field_name, *nested_path = field_path
    current_value = getattr(settings, field_name)
    if nested_path:
        return replace(settings, **{field_name: _replace_field(current_value, nested_path, value, dotted_name)})
    text = str(value).strip()
    if isinstance(current_value, bool):
        require_choice(f"value of {dotted_name}", text.lower(), ("true", "false"))
        return replace(settings, **{field_name: text.lower() == "true"})
    if isinstance(current_value, str):
        return replace(settings, **{field_name: text})
    metadata = next(candidate for candidate in fields(settings) if candidate.name == field_name).metadata
    low, high = metadata.get("range", (-math.inf, math.inf))  # a user's objective may declare no range
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    requires_integer = isinstance(current_value, int)
    if not (math.isfinite(number) and low <= number <= high) or (requires_integer and not number.is_integer()):
        expected_type = "an integer" if requires_integer else "a number"
        expected_range = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise UserError(f"{dotted_name} is {text!r}; expected {expected_type} {expected_range}")
    return replace(settings, **{field_name: type(current_value)(number)})

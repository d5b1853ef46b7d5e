"""Backward compatibility with outputs written before a setting existed: one pure function per case."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

# The values that a manifest implies by omitting the key. They are part of the format, even if a default changes.
_IMPLICIT_RENDER_SETTINGS = {"characters": 42}


def fill_missing_flags(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored` plus the flags that it lacks and that are `False` in `requested`. Both mappings are flat.

    A flag that was added after an output was written counts as disabled in that output.
    """
    return {key: False for key, value in requested.items() if value is False} | dict(stored)


def predates_commonest_charset(stored: Mapping[str, Any]) -> bool:
    """Return whether the settings of a run were written when the paper recipe folded training text to ASCII."""
    return any(isinstance(item, Mapping) and "ascii" in item and "commonest" not in item for item in stored.values())


def encode_basis_key(
    fingerprint: str, basis: str, canvas: bool, contrast: bool, fit_indices: Sequence[int], straighten: bool
) -> str:
    """Return the cache key of a PCA basis, as 16 hexadecimal digits.

    `straighten` is hashed only when true, so that keys stored before the setting existed remain valid.
    """
    description = f"{fingerprint} {basis} {canvas} {contrast} {list(fit_indices)}"
    if straighten:
        description += " straightened"
    return hashlib.sha256(description.encode()).hexdigest()[:16]


def fill_missing_text_order(head_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `head_config` with "visual_order". A head stored without it was trained on text in its stored order."""
    return {"visual_order": False, **head_config}


def omit_default_render_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without the entries that have their implicit value, so that older manifests still match."""
    return {key: value for key, value in settings.items() if (key, value) not in _IMPLICIT_RENDER_SETTINGS.items()}

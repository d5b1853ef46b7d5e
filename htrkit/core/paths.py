"""Default directories, normalization of path arguments, and file discovery."""

import os
import re
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath

Paths = StrPath | Iterable[StrPath] | None

DATA_ROOT = Path("data")
RUNS_ROOT = Path("runs")


def to_unique_list(values: Any) -> list[Any]:
    """Convert None, a scalar or an iterable to a list without duplicates, preserving order."""
    if values is None:
        return []
    return [values] if isinstance(values, str | int | float | os.PathLike) else list(dict.fromkeys(values))


def to_paths(values: Paths) -> list[Path]:
    return [Path(value) for value in to_unique_list(values)]


def make_file_name(*name_parts: str) -> str:
    """Join the non-empty `name_parts` into a portable file name of at most 200 bytes."""
    name = re.sub(r"[^\w.+-]+", "_", "-".join(filter(None, name_parts))).lstrip(".") or "_"
    encoded = name.encode()
    return name if len(encoded) <= 200 else f"{encoded[:190].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"


def find_files(root: Path, suffixes: Collection[str], file_description: str) -> list[Path]:
    """Return `root` if it is a file, otherwise the non-hidden files below it that have one of `suffixes`."""
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise UserError(f"{root}: no such file or directory; check the path")
    candidates = (path for path in root.rglob("*") if path.suffix.lower() in suffixes and path.is_file())
    paths = sorted(
        path for path in candidates if not any(part.startswith(".") for part in path.relative_to(root).parts)
    )
    if not paths:
        raise UserError(
            f"{root}: contains no {file_description} ({' '.join(suffixes)}); specify another directory, or a file"
        )
    return paths

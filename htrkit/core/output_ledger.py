"""The record of the files that htrkit wrote, which limits `--force` to those that are unchanged since.

Each directory has its own ledger, so it stays valid when the directory is moved or copied. A row holds a file name and
a content digest. It is appended before the file is renamed into place, and earlier rows stay valid, so a process that
is killed at any point leaves no output that appears changed.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from htrkit.core.errors import UserError
from htrkit.core.formatting import format_count

LEDGER_FILE = ".htrkit-written"

_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000  # the limit of the format


class OutputState(Enum):
    MISSING = auto()
    UNCHANGED = auto()
    CHANGED = auto()
    UNRECORDED = auto()  # written by another program, or by a release of htrkit that kept no ledger


def record_output(path: Path, content_path: Path | None = None) -> None:
    """Record that htrkit wrote `path`. `content_path` is the file that is about to be renamed to `path`, if any."""
    row = f"\n{_compute_digest(content_path or path, path.suffix)} {_encode_name(path)}"
    # The leading newline terminates a row that a full disk truncated. An unbuffered append is a single write.
    with (path.parent / LEDGER_FILE).open("ab", buffering=0) as ledger:
        ledger.write(row.encode())


def get_output_state(path: Path) -> OutputState:
    if not os.path.lexists(path):
        return OutputState.MISSING
    digests = _read_ledger(path.parent).get(_encode_name(path))
    if not digests:
        return OutputState.UNRECORDED
    is_unchanged = path.is_file() and _compute_digest(path, path.suffix) in digests
    return OutputState.UNCHANGED if is_unchanged else OutputState.CHANGED


def require_replaceable(
    paths: Iterable[Path], force: bool, is_legacy_output: Callable[[Path], bool] = lambda path: False
) -> None:
    """Raise `UserError` unless each path is missing or, with `force`, is an unchanged output of htrkit.

    `is_legacy_output` admits an unrecorded file that the caller can identify as htrkit's in another way.
    """
    states = {path: state for path in paths if (state := get_output_state(path)) is not OutputState.MISSING}
    protected_paths = [
        path
        for path, state in states.items()
        if state is OutputState.CHANGED or (state is OutputState.UNRECORDED and not is_legacy_output(path))
    ]
    if protected_paths:
        path, other_count = protected_paths[0], len(protected_paths) - 1
        is_changed = states[path] is OutputState.CHANGED
        cause = "has changed since htrkit wrote it" if is_changed else "exists, and htrkit has no record of writing it"
        others = f" (and {format_count(other_count, 'more such file')})" if other_count else ""
        raise UserError(
            f"{path}{others}: {cause}, so it is not overwritten, even with --force; "
            "specify another output path, or move or delete it"
        )
    if states and not force:
        raise UserError(f"{next(iter(states))}: exists; specify another path, or pass --force to overwrite it")


def list_current_rows(directory: Path) -> list[str]:
    """Return the ledger's distinct rows for the files that still exist, sorted by file name."""
    ledger = _read_ledger(directory)
    names = sorted(ledger.keys() & map(_encode_name, directory.iterdir()))
    return [f"{digest} {name}" for name in names for digest in sorted(ledger[name])]


def _encode_name(path: Path) -> str:
    return quote(os.fsencode(path.name))


def _compute_digest(path: Path, suffix: str) -> str:
    with path.open("rb") as file:
        if suffix == ".safetensors":  # can be gigabytes, and the header includes a checksum of the tensors
            header_bytes = min(int.from_bytes(file.read(8), "little"), _MAX_SAFETENSORS_HEADER_BYTES)
            return hashlib.sha256(file.read(header_bytes)).hexdigest()[:32]
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _read_ledger(directory: Path) -> dict[str, set[str]]:
    """Return the recorded digests by encoded file name."""
    path = directory / LEDGER_FILE
    if not path.is_file():
        return {}
    status = path.stat()
    return _parse_ledger(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=16)
def _parse_ledger(path: Path, cache_key: tuple[int, ...]) -> dict[str, set[str]]:
    digests_by_name: dict[str, set[str]] = {}
    for row in path.read_text("ascii", errors="replace").splitlines():
        digest, _, name = row.partition(" ")
        digests_by_name.setdefault(name, set()).add(digest)
    return digests_by_name

"""Atomic file writes and exclusive locks on output directories."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from htrkit.core.errors import UserError
from htrkit.core.output_ledger import LEDGER_FILE, list_current_rows, record_output, require_replaceable

StrPath = str | os.PathLike[str]

_TEMPORARY_SUFFIX = ".htrkit-partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, then fsync it and move it to `path` with `move_output` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{_TEMPORARY_SUFFIX}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        move_output(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def move_output(source: Path, target: Path) -> None:
    """Rename the file `source` to `target`, and record it as an output that `--force` may replace."""
    record_output(target, source)
    source.replace(target)


def require_new_path(path: Path, force: bool) -> None:
    """Raise `UserError` if `path` exists, unless `force` is true and `path` is an unchanged output of htrkit."""
    require_replaceable([path], force)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 with LF line endings."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, excluding dotfiles."""
    return sorted(path for path in directory.iterdir() if not path.name.startswith("."))


@contextmanager
def lock_directory(output_directory: Path, input_paths: Iterable[Path] = ()) -> Iterator[None]:
    """Hold an exclusive lock on `output_directory`. On exit, remove it if this call created it and it is empty.

    The lock ends with the process. None of `input_paths` may be inside the directory.
    """
    from htrkit.core.locking import LOCK_FILE, acquire_directory_lock  # filelock imports asyncio, which slows --help

    for input_path in input_paths:
        if input_path.resolve().is_relative_to(output_directory.resolve()):
            raise UserError(
                f"{output_directory}: contains the input {input_path}, which is never overwritten; specify another -o"
            )
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"{output_directory}: expected a directory, found a file; specify another -o")
    created_directories = [path for path in (output_directory, *output_directory.parents) if not path.exists()]
    output_directory.mkdir(parents=True, exist_ok=True)
    lock = acquire_directory_lock(output_directory)
    try:
        pattern = f".*{_TEMPORARY_SUFFIX}"
        for stale_path in [*output_directory.glob(pattern), *output_directory.glob(f"[!.]*/{pattern}")]:
            remove_path(stale_path)
        yield
    finally:
        with suppress(OSError):  # the uncompacted ledger is valid too
            _compact_ledger(output_directory)
        lock.release()
        if created_directories and not list_visible_entries(output_directory):
            (output_directory / LOCK_FILE).unlink(missing_ok=True)
            with suppress(OSError):
                for directory in created_directories:
                    directory.rmdir()


def _compact_ledger(directory: Path) -> None:
    """Drop the rows of deleted files, and make the ledger independent of the order in which workers finished."""
    if rows := list_current_rows(directory):
        temporary_path = directory / f"{LEDGER_FILE}{_TEMPORARY_SUFFIX}"
        temporary_path.write_text("\n".join(rows), "ascii")
        temporary_path.replace(directory / LEDGER_FILE)
    else:
        (directory / LEDGER_FILE).unlink(missing_ok=True)


@contextmanager
def create_staging_directory(parent_directory: Path) -> Iterator[Path]:
    """Yield a hidden temporary directory inside `parent_directory`, and remove it on exit."""
    staging_directory = parent_directory / f".stage{_TEMPORARY_SUFFIX}"
    staging_directory.mkdir()
    try:
        yield staging_directory
    finally:
        remove_path(staging_directory)


def remove_outputs(paths: Sequence[Path], root_directory: Path) -> None:
    """Remove the files `paths`, and each subdirectory of `root_directory` that then has only htrkit's dotfiles."""
    for path in paths:
        remove_path(path)
    parents = {root_directory / parent for path in paths for parent in path.relative_to(root_directory).parents[:-1]}
    for directory in sorted(parents, reverse=True):
        if not directory.is_symlink() and all(".htrkit-" in path.name for path in directory.iterdir()):
            remove_path(directory)


def remove_path(path: Path) -> None:
    """Remove a file, symbolic link or directory tree, if it exists, including read-only entries."""
    try:
        _remove_writable_path(path)
    except PermissionError:
        _make_writable(path)
        _remove_writable_path(path)


def _remove_writable_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _make_writable(path: Path) -> None:
    """Give the owner full permissions on a file or directory tree, without following symbolic links."""
    if not path.is_symlink():
        path.chmod(path.stat().st_mode | stat.S_IRWXU)
        for child in path.iterdir() if path.is_dir() else ():
            _make_writable(child)

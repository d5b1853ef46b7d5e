"""Read the members of zip archives in place. A member's path is the archive's path followed by its name."""

import errno
import io
import os
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from htrkit.core.errors import UserError

_ZIP_UTF8_FLAG = 0x800
_MAX_BUFFERED_BYTES = 64 << 20  # a smaller member is decompressed once, since each backward seek would start again
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)
_CACHE_LOCK = threading.Lock()

Parts = tuple[str, ...]


class _Archive:
    def __init__(self, path: Path) -> None:
        try:
            self.file = zipfile.ZipFile(path)
        except (*_ZIP_ERRORS, NotImplementedError, UnicodeError) as error:
            raise UserError(
                f"{path}: cannot be extracted ({error}); download it again, or extract it manually"
            ) from error
        self.members: dict[Parts, zipfile.ZipInfo] = {}
        self.children: dict[Parts, set[str]] = defaultdict(set, {(): set()})
        for member in self.file.infolist():
            name = member.filename
            if not member.flag_bits & _ZIP_UTF8_FLAG:  # macOS and Info-ZIP write UTF-8 names without the flag
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            parts = tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))
            if parts and not name.endswith(("/", "\\")):
                self.members[parts] = member
                for depth, part in enumerate(parts):
                    self.children[parts[:depth]].add(part)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self.file.close()


@lru_cache(maxsize=8)
def _open_archive(path: Path, cache_key: tuple[int, ...]) -> _Archive:
    return _Archive(path)


def _find_archive(path: Path) -> tuple[_Archive, Parts] | None:
    """Return the archive that `path` is or lies in, and the remaining components of `path`."""
    if ".zip" not in str(path).lower():
        return None
    for depth, part in enumerate(path.parts, 1):
        if part.lower().endswith(".zip") and _test_path(Path.is_file, archive_path := Path(*path.parts[:depth])):
            status = archive_path.stat()  # a forked process must not share the file offset
            with _CACHE_LOCK:
                cache_key = (os.getpid(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                return _open_archive(archive_path.absolute(), cache_key), path.parts[depth:]
    return None


def _find_member(path: Path) -> tuple[zipfile.ZipFile, zipfile.ZipInfo] | None:
    if not (location := _find_archive(path)):
        return None
    archive, parts = location
    if parts not in archive.members:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return archive.file, archive.members[parts]


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, except that an archive counts as a directory."""
    return location[1] in location[0].members if (location := _find_archive(path)) else _test_path(Path.is_file, path)


def is_directory(path: Path) -> bool:
    return location[1] in location[0].children if (location := _find_archive(path)) else _test_path(Path.is_dir, path)


def list_directory(path: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the subdirectories and of the files. Archives inside `path` count as files."""
    if location := _find_archive(path):
        archive, parts = location
        entries = [(name, (*parts, name) in archive.children) for name in archive.children.get(parts, ())]
    else:
        try:
            with os.scandir(path) as iterator:
                entries = [(entry.name, _test_path(os.DirEntry.is_dir, entry)) for entry in iterator]
        except OSError:
            entries = []
    entries.sort()
    return [name for name, is_dir in entries if is_dir], [name for name, is_dir in entries if not is_dir]


def _test_path(predicate: Callable[[Any], bool], path: os.PathLike[str]) -> bool:
    try:
        return predicate(path)
    except OSError:  # an invalid name, a loop of symbolic links, or no permission
        return False


def get_file_signature(path: Path) -> tuple[int, int]:
    """Return the size in bytes, and a number that changes with the content: the mtime, or a member's CRC."""
    if member := _find_member(path):
        return member[1].file_size, member[1].CRC
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextmanager
def open_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file or member for seekable binary reading. A corrupt or encrypted member raises `OSError`."""
    if not (member := _find_member(path)):
        with path.open("rb") as file:
            yield file
        return
    archive, info = member
    try:
        if info.flag_bits & 1:
            raise zipfile.BadZipFile("it is encrypted")
        with archive.open(info) as stream:
            yield io.BytesIO(stream.read(info.file_size)) if info.file_size <= _MAX_BUFFERED_BYTES else stream
    except (*_ZIP_ERRORS, NotImplementedError) as error:
        raise OSError(errno.EIO, f"cannot be extracted: {error}", str(path)) from error


def read_bytes(path: Path, max_bytes: int = -1) -> bytes:
    with open_file(path) as file:
        return file.read(max_bytes)


def compute_checksum(path: Path) -> int:
    """Return the CRC-32 of the content."""
    if member := _find_member(path):
        return member[1].CRC
    return _compute_file_checksum(path.absolute(), get_file_signature(path), path.stat().st_ctime_ns)


@lru_cache(maxsize=64)
def _compute_file_checksum(path: Path, signature: tuple[int, int], change_time: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum

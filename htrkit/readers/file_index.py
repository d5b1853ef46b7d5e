"""An index of the files in input directories, zip archives or single files."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from htrkit.core.archives import is_directory, is_file, list_directory
from htrkit.core.console import log_message
from htrkit.core.errors import SkippedItem, UserError
from htrkit.core.formatting import format_count
from htrkit.imaging.decoding import IMAGE_SUFFIXES
from htrkit.readers.output_markers import OUTPUT_MARKER_FILE, read_output_names

MAX_FILES = 2_000_000
TRANSCRIBED_MARKER_FILE = ".htrkit-transcribed"  # hides its whole directory from an enclosing source


def normalize_name(name: str) -> str:
    """Normalize case and Unicode composition, which the file systems of Windows and macOS do not distinguish."""
    return unicodedata.normalize("NFC", name).casefold()


class FileIndex:
    def __init__(self, *sources: Path) -> None:
        for source in sources:
            if not (source.exists() or is_file(source) or is_directory(source)):
                raise UserError(f"{source}: no such file or directory; check the path")
        self.roots = list(dict.fromkeys(source if is_directory(source) else source.parent for source in sources))
        self.root = self.roots[0]
        self.files = [
            path for source in sources for path in (_list_inputs(source) if is_directory(source) else [source])
        ]

    def find_by_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.name.lower().endswith(suffixes)]

    def find_by_subpath(self, *subpaths: str) -> list[Path]:
        """Return the files whose trailing components match one of `subpaths`, such as `text/transcriptions.txt`."""
        endings = tuple(f"/{subpath.lower()}" for subpath in subpaths)
        return [path for path in self.files if f"/{path.as_posix().lower()}".endswith(endings)]

    @cached_property
    def images(self) -> list[Path]:
        return self.find_by_suffix(*IMAGE_SUFFIXES)

    def find_images_by_stem(self, stem: str) -> list[Path]:
        return self._images_by_stem.get(normalize_name(stem), [])

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        images_by_stem = defaultdict(list)
        for path in self.images:
            images_by_stem[normalize_name(path.stem)].append(path)
        return images_by_stem


def _list_inputs(root: Path) -> list[Path]:
    """Return the files under `root`, without htrkit's outputs if `root` also contains the user's own data."""
    is_output_by_path = dict(_walk_files(root))
    own_suffixes = {path.suffix.lower() for path, is_output in is_output_by_path.items() if not is_output}
    has_own_data = not own_suffixes.isdisjoint((*IMAGE_SUFFIXES, ".xml", ".parquet", ".pdf"))
    # Filled pages are inputs where the user adds their images, and their markup identifies the predictions.
    reads_filled_pages = ".xml" not in own_suffixes or is_file(root / OUTPUT_MARKER_FILE)
    excluded_paths = {
        path
        for path, is_output in is_output_by_path.items()
        if is_output and has_own_data and not (reads_filled_pages and path.suffix.lower() == ".xml")
    }
    if excluded_paths:
        log_message(
            f"{root}: ignoring {format_count(len(excluded_paths), 'file')} that htrkit wrote, "
            f"such as {min(excluded_paths)}; to use them, pass them as a source"
        )
    return [path for path in is_output_by_path if path not in excluded_paths]


def _walk_files(root: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each visible file in name order, following symlinks, and whether it is an output of htrkit."""
    visited, output_paths, file_count, stack = set[str](), set[Path](), 0, [(root, False)]
    while stack:
        directory, is_output = stack.pop()
        subdirectories, names = list_directory(directory)
        if (real_path := os.path.realpath(directory)) in visited or (visited and TRANSCRIBED_MARKER_FILE in names):
            continue
        visited.add(real_path)
        if (file_count := file_count + len(names)) > MAX_FILES:
            raise UserError(f"{root}: contains more than {MAX_FILES:,} files; pass its subdirectories separately")
        if OUTPUT_MARKER_FILE in names:
            output_paths.update(directory / name for name in read_output_names(directory))
            is_output = is_output or (directory in output_paths and directory != root)
        children = [directory / name for name in reversed(subdirectories) if not name.startswith((".", "__MACOSX"))]
        stack += [(path, is_output or path in output_paths) for path in children]
        paths = (directory / name for name in names if not name.startswith("."))
        yield from ((path, is_output or path in output_paths) for path in paths)


def make_no_usable_lines_error(source: Path, skipped: list[SkippedItem]) -> UserError:
    if not skipped:
        return UserError(
            f"{source}: contains no ALTO or PAGE file, table or line image; check the path, and extract any tar archive"
        )
    suffix = f" (and {len(skipped) - 1:,} more)" if len(skipped) > 1 else ""
    return UserError(f"{source}: no usable line. {skipped[0].source}: {skipped[0].reason}{suffix}")

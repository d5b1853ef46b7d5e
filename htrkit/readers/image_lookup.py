"""Find the image, and the frame in it, that an ALTO or PAGE file describes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from htrkit.core.archives import list_directory
from htrkit.core.errors import InvalidInputError
from htrkit.imaging.decoding import IMAGE_SUFFIXES
from htrkit.readers.file_index import FileIndex, normalize_name

# Words in a directory's name that describe the kind of its files, rather than a document.
_ROLE_PATTERN = re.compile(
    r"(?:alto|page|pagexml|xml|gt|ground|truth|ocr|htr|text|label|annotation|transcription|transcribed|seg|segmented|"
    r"segmentation|filled|out|output|export|image|img|imagen|imagene|immagini|bild|bilder|scan|photo|picture|"
    r"facsimile|master|original|jpg|jpeg|png|tif|tiff|jp|webp|avif)s?\d?"
)


class _DirectoryListing(NamedTuple):
    images_by_stem: dict[str, list[Path]]
    subdirectories: list[Path]
    has_segmentation: bool  # the directory or a subdirectory has an XML file with the stem of one of its images


class ImageFinder:
    def __init__(self, file_index: FileIndex, image_index: FileIndex | None) -> None:
        self._roots = [_normalize_path(root) for root in file_index.roots]
        self._image_index = image_index
        self._list_directory = cache(_list_directory)

    def find_image(self, xml_path: Path, stated_name: str) -> Path:
        """Find the image by the stem of `stated_name`, or else of `xml_path`.

        The search order is the stated directory, the XML file's directory, `image_index`, the parent directory, and
        the subdirectories and sibling directories whose names show that they belong to the same document.
        """
        stated_path, xml_directory = PureWindowsPath(stated_name.strip()), _normalize_path(xml_path).parent
        name = stated_path.name
        stated_stem = stated_path.stem if name.lower().endswith(IMAGE_SUFFIXES) else name
        for directory in self._list_stated_directories(stated_path, xml_directory):
            if candidates := self._search(stated_stem, [directory]):
                return max(candidates, key=lambda path: normalize_name(path.name) == normalize_name(name))

        def search_related(stem: str, parent: Path, xml_name: str) -> list[Path]:
            # A directory with its own XML files is a different document, whose page names may collide with this one's.
            directories = (
                path for path in self._list_directory(parent).subdirectories if _are_related(xml_name, path.name)
            )
            return self._search(stem, [path for path in directories if not self._list_directory(path).has_segmentation])

        def score_candidate(image_path: Path) -> tuple[int, bool]:
            """Return the number of directory names shared with the XML file, and whether the file name matches."""
            shared_count = len(set(image_path.absolute().parts[:-1]) & {*xml_directory.parts, *stated_path.parts})
            return shared_count, normalize_name(image_path.name) == normalize_name(name)

        searches: list[Callable[[str], list[Path]]] = [
            lambda stem: self._search(stem, [xml_directory]),
            lambda stem: self._image_index.find_images_by_stem(stem) if self._image_index else [],
            lambda stem: search_related(stem, xml_directory, ""),
            lambda stem: self._search(stem, [xml_directory.parent]),
            lambda stem: search_related(stem, xml_directory.parent, xml_directory.name),
        ]
        for search in searches:
            for stem in filter(None, (stated_stem, xml_path.stem, xml_path.stem.rpartition(".")[0])):
                if candidates := sorted(search(stem), key=score_candidate, reverse=True):
                    best, *others = candidates
                    if any(
                        score_candidate(path) == score_candidate(best) and path.parent != best.parent for path in others
                    ):
                        raise InvalidInputError(
                            f"its image is ambiguous: {best} or {others[0]}; pass --images DIRECTORY"
                        )
                    return best
        raise InvalidInputError(f"image {name or xml_path.stem} not found; pass --images DIRECTORY")

    def _list_stated_directories(self, stated_path: PureWindowsPath, xml_directory: Path) -> list[Path]:
        """Resolve the stated directory, without leaving the sources or the XML file's parent directory."""
        parts = stated_path.parent.parts[bool(stated_path.anchor) :]
        own_roots = [root for root in self._roots if xml_directory.is_relative_to(root)]
        bases = [xml_directory, xml_directory.parent, *own_roots]
        directories = [_normalize_path(base.joinpath(*parts)) for base in bases if parts]
        if stated_path.anchor:  # from another machine, so only its end can exist here
            directories = [xml_directory.joinpath(*parts[start:]) for start in range(len(parts))]
            directories = list(map(_normalize_path, [Path(stated_path.parent.as_posix()), *directories]))
        limits = [xml_directory.parent, *self._roots]
        return [directory for directory in directories if any(map(directory.is_relative_to, limits))]

    def _search(self, stem: str, directories: list[Path]) -> list[Path]:
        key = normalize_name(stem)
        return [
            path for directory in directories for path in self._list_directory(directory).images_by_stem.get(key, [])
        ]


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _are_related(xml_directory_name: str, image_directory_name: str) -> bool:
    """Return whether the names differ only in their role, as `alto` and `jpg` do, or `vol1_xml` and `vol1`."""
    words = [re.findall(r"[^\W_]+", normalize_name(name)) for name in (xml_directory_name, image_directory_name)]
    first, second = ([word for word in group if not _ROLE_PATTERN.fullmatch(word)] for group in words)
    return first == second or not second or (not first and bool(xml_directory_name))


def _list_directory(directory: Path) -> _DirectoryListing:
    subdirectories, paths = (
        [directory / name for name in names if not name.startswith(".")] for names in list_directory(directory)
    )
    images_by_stem = defaultdict(list)
    for path in paths:
        if path.suffix.lower() in IMAGE_SUFFIXES:
            images_by_stem[normalize_name(path.stem)].append(path)
    nested_paths = (path / name for path in subdirectories for name in list_directory(path)[1])
    has_segmentation = any(
        path.suffix.lower() == ".xml" and normalize_name(path.stem) in images_by_stem
        for path in chain(paths, nested_paths if images_by_stem else ())
    )
    return _DirectoryListing(images_by_stem, subdirectories, has_segmentation)


def assign_frames(
    stated_numbers: Mapping[Path, int | None], image_path: Path, frames: Sequence[int]
) -> dict[Path, int]:
    """Return the frame index of each XML file of one multi-page image, or {} if that cannot be determined.

    The page numbers that the files state, and those at the end of their names, count if they tell the files apart.
    """
    endings = {path: path.stem.removeprefix(image_path.stem) for path in stated_numbers}
    matches = {path: re.search(r"(\d{1,9})\D*$", ending) for path, ending in endings.items()}
    assignments = []
    for numbers in (stated_numbers, {path: int(match[1]) if match else None for path, match in matches.items()}):
        known = {path: number for path, number in numbers.items() if number is not None}
        first_number = int(0 not in known.values())
        is_distinct = len(set(known.values())) == len({path.stem for path in numbers})
        if (
            len(known) == len(numbers)
            and is_distinct
            and all(0 <= n - first_number < len(frames) for n in known.values())
        ):
            assignments.append({path: frames[number - first_number] for path, number in known.items()})
    return assignments[0] if assignments and assignments[0] == assignments[-1] else {}

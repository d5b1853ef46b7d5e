"""Find and decode unsegmented pages: image files, the frames of multi-page TIFFs, and the pages of PDFs."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from htrkit.core.array_types import Pixels
from htrkit.core.errors import InvalidInputError
from htrkit.imaging.decoding import IMAGE_SUFFIXES, list_page_frames, read_page_image
from htrkit.imaging.pdf_pages import count_pdf_pages, render_pdf_page
from htrkit.readers.file_index import normalize_name
from htrkit.readers.records import ScanResult

PAGE_SUFFIXES = (*IMAGE_SUFFIXES, ".pdf")


@dataclass(frozen=True)
class PageImage:
    name: str  # unique among the pages of one input, ignoring case
    path: Path
    frame_index: int | None  # in a PDF or a multi-page TIFF; None if the file is one image
    stem: str  # of the page's output files; unique within `directory`
    directory: Path = Path()  # a relative directory that separates files of the same name

    @property
    def description(self) -> str:
        return str(self.path) if self.frame_index is None else f"{self.path}, page {self.frame_index + 1}"


def find_page_images(paths: Iterable[Path], scan: ScanResult) -> list[PageImage]:
    """Return the pages in those of `paths` that have one of PAGE_SUFFIXES. Add unreadable files to `scan.skipped`."""
    pages = []
    for path in {path.resolve(): path for path in paths if path.suffix.lower() in PAGE_SUFFIXES}.values():
        try:
            frame_indices = _list_frames(path)
        except InvalidInputError as error:
            scan.add_skipped(path, str(error))
            continue
        for index in frame_indices:
            stem = path.stem if index is None else f"{path.stem}_{index + 1:04}"
            pages.append(PageImage(stem, path, index, stem))
    return _disambiguate_names(pages)


def read_page_pixels(page: PageImage) -> Pixels:
    """Decode `page` in grayscale. Raise `InvalidInputError` if it is corrupt or exceeds the pixel limit."""
    if page.path.suffix.lower() == ".pdf":
        return render_pdf_page(page.path, page.frame_index or 0)
    return read_page_image(page.path, None, page.frame_index or 0)


def _list_frames(path: Path) -> list[int | None]:
    if path.suffix.lower() == ".pdf":
        return list(range(count_pdf_pages(path)))
    if path.suffix.lower() in (".tif", ".tiff") and (frame_indices := list_page_frames(path)) != [0]:
        return list(frame_indices)
    return [None]


def _disambiguate_names(pages: list[PageImage]) -> list[PageImage]:
    """If any stems collide, mirror the source directories; within one directory, append the file's suffix."""
    stem_counts = Counter(normalize_name(page.stem) for page in pages)
    if len(stem_counts) == len(pages):
        return pages
    directories = [page.path.parent.resolve() for page in pages]
    common_directory = os.path.commonpath(directories)
    renamed, used_paths, used_names = [], set[str](), set[str]()
    for page, absolute_directory in zip(pages, directories, strict=True):
        directory, stem = absolute_directory.relative_to(common_directory), page.stem
        name = "_".join([*directory.parts, stem]) if stem_counts[normalize_name(stem)] > 1 else stem
        while normalize_name(str(directory / stem)) in used_paths or normalize_name(name) in used_names:
            stem, name = (f"{text}_{page.path.suffix[1:]}" for text in (stem, name))
        used_paths.add(normalize_name(str(directory / stem)))
        used_names.add(normalize_name(name))
        renamed.append(replace(page, name=name, directory=directory, stem=stem))
    return renamed

"""Find pages with a reference segmentation, and their splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from htrkit.core.archives import is_file
from htrkit.core.array_types import Pixels
from htrkit.core.errors import InvalidInputError, UserError, make_no_usable_input_error
from htrkit.document.geometry import Points
from htrkit.document.page import Page, TextLine
from htrkit.document.polylines import compute_median_line_height
from htrkit.imaging.decoding import read_page_image
from htrkit.readers.file_index import FileIndex
from htrkit.readers.pages import find_page_files, read_page
from htrkit.readers.records import ScanResult, read_text
from htrkit.readers.splits import parse_split_name

SPLITS_FILE = "splits.tsv"
_MIN_BASELINE_FRACTION = 0.9
_MIN_LINE_HEIGHT = 4.0


@dataclass(frozen=True)
class AnnotatedPage:
    page: Page
    split: str  # empty if no SPLITS_FILE lists the page

    @cached_property
    def lines(self) -> list[TextLine]:
        return [line for line in self.page.lines if has_baseline(line)]

    @cached_property
    def line_height(self) -> float:
        """The median line height, in the page's coordinates."""
        lines = [line for line in self.lines if len(line.polygon) >= 3]
        polygons, baselines = [line.polygon for line in lines], [line.baseline for line in lines]
        return compute_median_line_height(polygons, baselines) if lines else 0.0


def has_baseline(line: TextLine) -> bool:
    return len(line.baseline) >= 2 and bool((line.baseline != line.baseline[0]).any())


def find_annotated_pages(sources: Sequence[Path], images: Path | None, scan: ScanResult) -> list[AnnotatedPage]:
    """Read the ALTO and PAGE files that have baselines and polygons. Add the others to `scan.skipped`."""
    splits = {path: split for source in sources for path, split in _read_splits(source / SPLITS_FILE).items()}
    pages = []
    for page_file in find_page_files(FileIndex(*sources), FileIndex(images) if images else None, scan)[0]:
        try:
            page = AnnotatedPage(read_page(page_file), splits.get(page_file.path.resolve(), ""))
            if len(page.lines) < _MIN_BASELINE_FRACTION * len(page.page.lines):
                raise InvalidInputError(
                    f"only {len(page.lines)} of {len(page.page.lines)} lines have a baseline; export it with baselines"
                )
            if page.line_height < _MIN_LINE_HEIGHT:
                raise InvalidInputError(
                    f"its median line height is {page.line_height:.1f} pixels; export it with line polygons"
                )
            pages.append(page)
        except InvalidInputError as error:
            scan.add_skipped(page_file.path, str(error))
    if not pages:
        message = f"{sources[0]}: contains no usable ALTO or PAGE file with baselines; check the path"
        raise make_no_usable_input_error(message, scan.skipped)
    return pages


def read_annotated_image(annotated_page: AnnotatedPage) -> tuple[Pixels, Points]:
    """Return the grayscale image, and the (x, y) factors from the page's coordinates to its pixels."""
    page = annotated_page.page
    image = read_page_image(page.image_path, page.size, page.frame_index or 0, [line.polygon for line in page.lines])
    return image, np.divide(image.shape[::-1], page.size or image.shape[::-1], dtype=np.float32)


def _read_splits(path: Path) -> dict[Path, str]:
    """Read rows of an XML file's relative path, a tab, and train, val or test."""
    splits = {}
    for number, row in enumerate(read_text(path, "utf-8").split("\n") if is_file(path) else [], 1):
        name, _, split_name = row.strip().rpartition("\t")
        if split := parse_split_name(split_name.strip()):
            splits[(path.parent / name.replace("\\", "/")).resolve()] = split
        elif row.strip() and number > 1:  # the first row may be a header
            raise UserError(f"{path}: row {number} is {row[:80]!r}; expected a path, a tab, and train, val or test")
    return splits

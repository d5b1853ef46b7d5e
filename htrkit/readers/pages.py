"""Find ALTO and PAGE files, resolve their images, drop duplicates, and read them into the page model."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from types import ModuleType

from htrkit.core.console import log_message
from htrkit.core.errors import InvalidInputError
from htrkit.document.baseline_polygons import add_missing_polygons
from htrkit.document.geometry import LineGeometry, Size
from htrkit.document.page import Page, TextLine, TextRegion
from htrkit.formats import alto, page_xml
from htrkit.formats.xml_tree import Element, find_line_elements, get_local_name, parse_xml, read_root_name
from htrkit.imaging.decoding import list_page_frames, read_size_in_inches
from htrkit.provenance.classification import classify_lines
from htrkit.readers.file_index import FileIndex
from htrkit.readers.image_lookup import ImageFinder, assign_frames
from htrkit.readers.naming import make_unique_names
from htrkit.readers.records import LineRecord, ScanResult
from htrkit.text.normalization import normalize_text

MAX_LINES_PER_PAGE = 20_000

_UNITS_PER_INCH = {"mm10": 254, "inch1200": 1200}
_XML_FORMATS_BY_ROOT_TAG = {xml_format.ROOT_TAG: xml_format for xml_format in (page_xml, alto)}


@dataclass(frozen=True)
class PageFile:
    """The metadata of a validated XML file. Its lines are not held in memory; `read_page` loads them."""

    path: Path
    xml_format: ModuleType  # formats.alto or formats.page_xml
    image_path: Path
    name: str
    transcribed_line_count: int
    size: Size | None = None
    page_number: int | None = None  # as the file states it
    frame_index: int | None = None


def read_page(page_file: PageFile) -> Page:
    """Read the lines in reading order, with their provenance. Consecutive lines of one parent form a region."""
    xml_format, root = page_file.xml_format, parse_xml(page_file.path)
    elements, lines, used_ids = find_line_elements(root), [], set[str]()
    for source_index, element in enumerate(elements):
        line_id = element.get(xml_format.ID_ATTRIBUTE, "")
        if not line_id or line_id in used_ids:
            line_id = f"{line_id}{source_index + 1:03}"
        used_ids.add(line_id)
        polygon, baseline = xml_format.get_polygon(element), xml_format.get_baseline(element)
        text, orientation = normalize_text(xml_format.get_line_text(element)), xml_format.get_orientation(element)
        lines.append(TextLine(line_id, source_index, polygon, baseline, text or None, orientation=orientation))
    lines = add_missing_polygons(lines, page_file.size)
    regions = tuple(
        TextRegion(
            xml_format.get_polygon(parent), tuple(lines[index] for index in indices), xml_format.get_region_type(parent)
        )
        for parent, indices in groupby(xml_format.sort_lines(root, elements), lambda index: elements[index].getparent())
    )
    page = Page(page_file.name, page_file.image_path, page_file.size, regions, page_file.path, xml_format.FORMAT_NAME)
    return classify_lines(replace(page, frame_index=page_file.frame_index), root)


def build_line_records(page: Page) -> list[LineRecord]:
    """Return one record for each of `page.lines`, with the page name prefixed to its id."""
    file_name = (page.source_path or page.image_path).name
    return [
        LineRecord(
            id=f"{page.name}_{line.id}",
            image_path=page.image_path,
            text=None if line.is_model_labeled else line.text,
            origin=f"{file_name}#{line.id}",
            page=page.name,
            geometry=LineGeometry(line.polygon, line.baseline, page.size, line.orientation),
            frame_index=page.frame_index,
            line_number=line_number,
            text_source=line.text_source,
        )
        for line_number, line in enumerate(page.lines, 1)
    ]


def find_page_files(
    file_index: FileIndex,
    image_index: FileIndex | None,
    scan: ScanResult,
    preferred_format: str = "",
    make_names_unique: bool = True,
) -> tuple[list[PageFile], bool]:
    """Return the usable page files, and whether any ALTO or PAGE file was found. Add the others to `scan.skipped`.

    Duplicates of a page are ranked by `preferred_format`, then most labels, then most texts, then shortest file name.
    """
    files_by_image: dict[tuple[str, ...], list[PageFile]] = {}
    image_finder, has_segmentation = ImageFinder(file_index, image_index), False
    for path in file_index.find_by_suffix(".xml"):
        if read_root_name(path) not in (None, *_XML_FORMATS_BY_ROOT_TAG):
            continue
        try:
            root = parse_xml(path)
            if xml_format := _XML_FORMATS_BY_ROOT_TAG.get(get_local_name(root)):
                has_segmentation = True
                page_file = _create_page_file(path, root, xml_format, image_finder)
                files_by_image.setdefault(_compute_image_key(page_file.image_path), []).append(page_file)
        except InvalidInputError as error:
            scan.add_skipped(path, str(error))

    def get_sort_key(file: PageFile) -> tuple[bool, int, int, int, bool]:
        is_preferred = preferred_format == file.xml_format.FORMAT_NAME
        label_count = sum(bool(line.text) and not line.is_model_labeled for line in read_page(file).lines)
        return (
            not is_preferred,
            -label_count,
            -file.transcribed_line_count,
            len(file.path.name),
            file.xml_format is alto,
        )

    page_files = []
    for candidates in (group for files in files_by_image.values() for group in _group_by_frame(files, scan)):
        selected, *duplicates = sorted(candidates, key=get_sort_key) if len(candidates) > 1 else candidates
        page_files.append(selected)
        for duplicate in duplicates:
            scan.add_skipped(duplicate.path, f"duplicate of the page {selected.path}, which is used instead")
    if page_files:
        _log_external_image_directories(page_files, [*file_index.images, *(image_index.images if image_index else ())])
    return disambiguate_page_names(page_files) if make_names_unique else page_files, has_segmentation


def _create_page_file(path: Path, root: Element, xml_format: ModuleType, image_finder: ImageFinder) -> PageFile:
    if len(pages := root.findall(".//{*}Page")) != 1:
        raise InvalidInputError(f"contains {len(pages)} pages; export one file per page")
    if not (elements := find_line_elements(root)):
        raise InvalidInputError("has no lines; segment the page, and export it again")
    if len(elements) > MAX_LINES_PER_PAGE:
        raise InvalidInputError(f"its {len(elements):,} lines exceed the limit of {MAX_LINES_PER_PAGE:,} per page")
    image_path, size = (
        image_finder.find_image(path, xml_format.get_image_name(root)),
        xml_format.get_page_size(pages[0]),
    )
    if not size and (unit := xml_format.get_unit(root)) != "pixel":
        if unit not in _UNITS_PER_INCH or not (inches := read_size_in_inches(image_path)):
            raise InvalidInputError(
                f"its unit {unit[:20]} cannot be converted to pixels without the page's WIDTH and HEIGHT or the "
                f"resolution of {image_path.name}; export it in pixels"
            )
        size = (inches[0] * _UNITS_PER_INCH[unit], inches[1] * _UNITS_PER_INCH[unit])
    text_count = sum(bool(xml_format.get_line_text(line).strip()) for line in elements)
    return PageFile(path, xml_format, image_path, image_path.stem, text_count, size, xml_format.get_page_number(root))


def _group_by_frame(files: list[PageFile], scan: ScanResult) -> list[list[PageFile]]:
    """Group the files of one image into the duplicates of each of its pages."""
    image_path, frames = files[0].image_path, [0]
    if image_path.suffix.lower() in (".tif", ".tiff"):
        with suppress(InvalidInputError):  # reported when the image is decoded
            frames = list_page_frames(image_path)
    if frames == [0]:
        return [files]
    frame_indices = assign_frames({file.path: file.page_number for file in files}, image_path, frames)
    groups: dict[int, list[PageFile]] = {}
    for file in files:
        if (index := frame_indices.get(file.path, frames[0] if len(frames) == 1 else None)) is None:
            scan.add_skipped(
                file.path,
                f"cannot determine which of the {len(frames)} frames of {image_path.name} it describes; "
                f"end its name with the frame's number, as in {image_path.stem}_1.xml, and make PHYSICAL_IMG_NR agree",
            )
        else:
            groups.setdefault(index, []).append(replace(file, frame_index=index, name=f"{file.name}_{index + 1:04}"))
    return [groups[index] for index in sorted(groups)]


def _log_external_image_directories(page_files: list[PageFile], indexed_images: list[Path]) -> None:
    """Log each image directory that is neither among the inputs nor the directory of the XML file."""
    real_paths = set(map(os.path.realpath, indexed_images))
    for directory in dict.fromkeys(
        file.image_path.parent
        for file in page_files
        if os.path.realpath(file.image_path) not in real_paths and file.image_path.parent != file.path.absolute().parent
    ):
        log_message(f"Using page images from {directory}")


def _compute_image_key(image_path: Path) -> tuple[str, ...]:
    """Return a key that ignores the file suffix and any directories named `alto` or `page`."""
    *directory_names, _ = (real_path := image_path.resolve()).parts
    format_names = (alto.FORMAT_NAME, page_xml.FORMAT_NAME)
    return *(name for name in directory_names if name.lower() not in format_names), real_path.stem


def disambiguate_page_names(page_files: list[PageFile]) -> list[PageFile]:
    """Prefix duplicate page names, such as page 1 of several documents, with their directory names."""
    names = make_unique_names([file.path for file in page_files], [file.name for file in page_files])
    return [replace(file, name=name) for file, name in zip(page_files, names, strict=True)]

"""Turn a recognized `Page` into an XML tree: an updated copy of its source file, or else a new document."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from htrkit.core.errors import InvalidInputError, UserError
from htrkit.document.geometry import Points, Size, create_box
from htrkit.document.page import Page, TextLine
from htrkit.formats.xml_tree import Element, find_line_elements, parse_xml
from htrkit.writers import alto, page_xml
from htrkit.writers.xml_documents import build_document

_TEXT_SETTERS = {"alto": alto.set_line_texts, "page": page_xml.set_line_texts}
_RESERVED_ID_PATTERN = re.compile(r"(r|type)\d+|page|order|processing")  # the other ids of a new document


def update_source_document(page: Page) -> tuple[Element, list[Element]]:
    """Return the root and the element of each of `page.lines`. The lines that have a confidence are updated.

    The source is parsed again to preserve markup that the page model does not represent. Lines are matched by
    `source_index`, because ids can be missing or duplicated.
    """
    if page.source_path is None or page.source_format is None:
        raise ValueError(f"page {page.name}: source_path and source_format are required")
    try:
        root = parse_xml(page.source_path)
    except InvalidInputError as error:
        raise UserError(f"{page.source_path}: {error}; restore the file and run the command again") from None
    source_elements, elements, lines = find_line_elements(root), [], page.lines
    for line in lines:
        if line.source_index is None or line.source_index >= len(source_elements):
            raise UserError(f"{page.source_path}: line {line.id} was removed while running; run the command again")
        elements.append(source_elements[line.source_index])
    updates = [(element, line) for element, line in zip(elements, lines, strict=True) if line.confidence is not None]
    _TEXT_SETTERS[page.source_format](updates)
    return root, elements


def create_document(page: Page, format_name: str, image_name: str, image_size: Size) -> tuple[Element, list[Element]]:
    """Return the root of a new document, in the image's pixels, and the element of each of `page.lines`."""
    page = _prepare_page(page, image_size)
    root = build_document(page, format_name, image_name)
    elements = find_line_elements(root)
    pairs = zip(elements, page.lines, strict=True)
    _TEXT_SETTERS[format_name]([(element, line) for element, line in pairs if line.text or line.confidence is not None])
    return root, elements


def _prepare_page(page: Page, image_size: Size) -> Page:
    """Scale the coordinates to `image_size`, and supply what the schemas require: polygons, and valid unique ids."""
    scale: Points = np.divide(image_size, page.size or image_size, dtype=np.float32)
    line_ids = _generate_line_ids(page)

    def scale_line(line: TextLine) -> TextLine:
        polygon = line.polygon if len(line.polygon) > 2 else _compute_bounding_box([line.baseline])
        words = tuple(replace(word, polygon=word.polygon * scale) for word in line.words)
        return replace(line, id=next(line_ids), polygon=polygon * scale, baseline=line.baseline * scale, words=words)

    regions = []
    for region in page.regions:
        lines = tuple(map(scale_line, region.lines))
        has_polygon = len(region.polygon) > 2
        polygon = region.polygon * scale if has_polygon else _compute_bounding_box([line.polygon for line in lines])
        regions.append(replace(region, polygon=polygon, lines=lines))
    return replace(page, size=image_size, regions=tuple(regions))


def _generate_line_ids(page: Page) -> Iterator[str]:
    used_ids = set[str]()
    for line in page.lines:
        line_id = re.sub(r"[^\w.-]", "_", line.id, flags=re.ASCII)
        while not re.match("[A-Za-z_]", line_id) or _RESERVED_ID_PATTERN.fullmatch(line_id) or line_id in used_ids:
            line_id = f"l{line_id}"
        used_ids.add(line_id)
        yield line_id


def _compute_bounding_box(point_sets: list[Points]) -> Points:
    points = np.concatenate(point_sets)
    return create_box(*points.min(0), *points.max(0)) if len(points) else create_box(0, 0, 0, 0)

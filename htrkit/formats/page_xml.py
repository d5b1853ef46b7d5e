"""Accessors for PAGE XML, schemas 2013 and 2019."""

import math
import re
from collections.abc import Iterator

from htrkit.document.geometry import Points, Size, create_box
from htrkit.formats.xml_tree import Element, parse_numbers, parse_points, parse_size

FORMAT_NAME, ROOT_TAG, ID_ATTRIBUTE = "page", "PcGts", "id"


def get_image_name(root: Element) -> str:
    return next((page.get("imageFilename", "") for page in root.iterfind("{*}Page")), "")


def get_unit(root: Element) -> str:
    return "pixel"


def get_page_number(root: Element) -> int | None:
    numbers = (element.get("pageNr") for element in root.iterfind("{*}Metadata/{*}TranskribusMetadata"))
    return next(map(int, parse_numbers(*numbers)), None)


def get_page_size(page: Element) -> Size | None:
    return parse_size(page.get("imageWidth"), page.get("imageHeight"))


def get_polygon(element: Element) -> Points:
    """Return the polygon of a line or region. Two points are interpreted as opposite corners of a box."""
    polygon = _get_child_points(element, "{*}Coords")
    return create_box(*polygon.min(0), *polygon.max(0)) if len(polygon) == 2 else polygon


def get_region_type(region: Element) -> str | None:
    """Return the structure type in `custom`, which eScriptorium and Transkribus write, or else `type`."""
    match = re.search(r"structure\s*\{[^{}]*?\btype:([^;{}]+)", region.get("custom", ""))
    return match[1].strip() if match else region.get("type")


def get_baseline(line: Element) -> Points:
    return _get_child_points(line, "{*}Baseline")


def get_orientation(line: Element) -> float:
    """Return the clockwise rotation in degrees that makes `line` upright, from the nearest element that states one."""
    elements = (line, *line.iterancestors())
    values = (parse_numbers(element.get("orientation"), element.get("readingOrientation")) for element in elements)
    return next(filter(None, map(sum, values)), 0)


def sort_lines(root: Element, lines: list[Element]) -> list[int]:
    """Return the indices of `lines` in reading order. Regions that ReadingOrder omits follow in document order."""
    region_ids = (region_id for order in root.iterfind("{*}Page/{*}ReadingOrder") for region_id in _list_regions(order))
    ranks = {region_id: rank for rank, region_id in enumerate(dict.fromkeys(region_ids))}
    indices_by_region: dict[Element, list[int]] = {}
    for index, line in enumerate(lines):
        indices_by_region.setdefault(line.getparent(), []).append(index)

    def get_region_rank(region: Element) -> float:
        ids = (element.get("id") for element in (region, *region.iterancestors()))
        return next((ranks[region_id] for region_id in ids if region_id in ranks), math.inf)

    order = []
    for region in sorted(indices_by_region, key=get_region_rank):
        indices = indices_by_region[region]
        stated_indices = {index: _get_line_index(lines[index]) for index in indices}
        order += sorted(indices, key=stated_indices.__getitem__) if all(stated_indices.values()) else indices
    return order


def _list_regions(group: Element) -> Iterator[str]:
    if region_id := group.get("regionRef"):
        yield region_id
    for child in sorted(group.iterfind("{*}*"), key=lambda child: parse_numbers(child.get("index"))):
        yield from _list_regions(child)


def _get_line_index(line: Element) -> list[float]:
    match = re.search(r"readingOrder\s*\{\s*index:\s*(\d+)", line.get("custom", ""))
    return parse_numbers(line.get("index") or (match[1] if match else None))


def get_line_text(line: Element) -> str:
    """Return the line-level text, falling back to the joined text of the line's words."""
    return get_element_text(line).strip() or " ".join(map(get_element_text, line.iterfind("{*}Word")))


def get_element_text(element: Element) -> str:
    """Return the text of the primary TextEquiv that is a direct child of `element`."""
    text_equiv = find_primary_text_equiv(element)
    if text_equiv is None:
        return ""
    return "".join(text for child in text_equiv.iterfind("{*}Unicode") for text in child.itertext())


def find_primary_text_equiv(element: Element) -> Element:
    """Return the TextEquiv child with index 0, or else without an index, or else with the lowest one; or None."""
    return min(
        element.iterfind("{*}TextEquiv"), key=lambda child: parse_numbers(child.get("index")) or [0.5], default=None
    )


def find_alternative_only_lines(lines: list[Element]) -> set[int]:
    """Return the indices of the lines that have only a higher index, on a page where index 0 is the ground truth."""
    readings = map(find_primary_text_equiv, lines)
    indices = [[] if reading is None else parse_numbers(reading.get("index")) for reading in readings]
    return {line_index for line_index, index in enumerate(indices) if index > [0]} if [0] in indices else set()


def _get_child_points(element: Element, tag: str) -> Points:
    child = element.find(tag)
    return parse_points(None if child is None else child.get("points"))

"""Accessors for ALTO, versions 2 to 4."""

from htrkit.document.geometry import Points, Size, create_box
from htrkit.formats.xml_tree import Element, parse_numbers, parse_points, parse_size

FORMAT_NAME, ROOT_TAG, ID_ATTRIBUTE = "alto", "alto", "ID"
BOX_ATTRIBUTES = ("HPOS", "VPOS", "WIDTH", "HEIGHT")


def get_image_name(root: Element) -> str:
    return root.findtext("{*}Description/{*}sourceImageInformation/{*}fileName") or ""


def get_unit(root: Element) -> str:
    return (root.findtext("{*}Description/{*}MeasurementUnit") or "").strip().lower() or "pixel"


def get_page_number(root: Element) -> int | None:
    return next(map(int, parse_numbers(root.find(".//{*}Page").get("PHYSICAL_IMG_NR"))), None)


def get_page_size(page: Element) -> Size | None:
    return parse_size(page.get("WIDTH"), page.get("HEIGHT"))


def get_polygon(element: Element) -> Points:
    """Return the polygon of a line or region, falling back to its bounding box."""
    polygon_element = element.find("{*}Shape/{*}Polygon")
    polygon = parse_points(None if polygon_element is None else polygon_element.get("POINTS"))
    if len(polygon) < 3 and len(values := parse_numbers(*map(element.get, BOX_ATTRIBUTES))) == 4:
        left, top, width, height = values
        return create_box(left, top, left + width, top + height)
    return polygon


def get_region_type(region: Element) -> str | None:
    """Return the label of the first tag that `region` refers to."""
    if not (tag_ids := region.get("TAGREFS", "").split()):
        return None
    tags = region.getroottree().iterfind("{*}Tags/*")
    return next((tag.get("LABEL") for tag in tags if tag.get("ID") in tag_ids), None)


def get_baseline(line: Element) -> Points:
    """Before version 4.2, BASELINE is a single number, which yields no points."""
    return parse_points(line.get("BASELINE"))


def get_orientation(line: Element) -> float:
    """Return the clockwise rotation in degrees that makes `line` upright. ALTO states the counterclockwise tilt."""
    values = (parse_numbers(element.get("ROTATION")) for element in line.iterancestors())
    return next(filter(None, map(sum, values)), 0)


def sort_lines(root: Element, lines: list[Element]) -> list[int]:
    """Return the indices of `lines` in the reading order of ALTO 4.3. Lines that it omits follow in document order."""
    references = [
        name for item in root.iterfind("{*}ReadingOrder//{*}ElementRef") for name in item.get("REF", "").split()
    ]
    ranks = {element_id: rank for rank, element_id in enumerate(dict.fromkeys(references))}

    def get_rank(index: int) -> int:
        ids = (element.get("ID") for element in (lines[index], *lines[index].iterancestors()))
        return next((ranks[element_id] for element_id in ids if element_id in ranks), len(ranks))

    return sorted(range(len(lines)), key=get_rank)


def get_line_text(line: Element) -> str:
    words = " ".join(word.get("CONTENT", "") for word in line.iterfind("{*}String"))
    return words + "".join(hyphen.get("CONTENT", "") for hyphen in line.iterfind("{*}HYP"))

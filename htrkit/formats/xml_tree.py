"""Parse XML without loading DTDs or external entities, and parse numeric attribute values."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lxml import etree

from htrkit.core.archives import get_file_signature, read_bytes
from htrkit.core.errors import InvalidInputError
from htrkit.document.geometry import Points, Size

MAX_XML_BYTES = 64 << 20
MAX_XML_NODES = 1_500_000  # elements and attributes, which take up to 250 bytes each in a tree

Element = Any  # lxml has no type annotations

_NUMBER_PATTERN = re.compile(r"-?\d+\.?\d*(?:[eE][-+]?\d+)?")


def parse_xml(path: Path) -> Element:
    """Return the root element."""
    try:
        if get_file_signature(path)[0] > MAX_XML_BYTES:
            raise InvalidInputError(f"exceeds the limit of {MAX_XML_BYTES:,} bytes")
        content = read_bytes(path)
        if content.count(b"<") - content.count(b"</") + content.count(b"=") > MAX_XML_NODES:
            raise InvalidInputError(f"exceeds the limit of {MAX_XML_NODES:,} elements and attributes")
        return etree.fromstring(content, etree.XMLParser(resolve_entities=False, no_network=True))
    except etree.XMLSyntaxError as error:
        raise InvalidInputError(f"is not well-formed XML ({error.msg})") from None
    except OSError as error:
        raise InvalidInputError(f"cannot be read ({error.strerror})") from None


def read_root_name(path: Path) -> str | None:
    """Return the local name of the root element without parsing the whole file, or None if that fails."""
    parser = etree.XMLPullParser(["start"], resolve_entities=False, no_network=True)
    with suppress(etree.XMLSyntaxError, OSError):
        parser.feed(read_bytes(path, 4096))
        return next((get_local_name(element) for _, element in parser.read_events()), None)
    return None


def get_local_name(element: Element) -> str:
    """Return the tag without its namespace, or "" for a comment or processing instruction."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def find_line_elements(root: Element) -> list[Element]:
    """Return the TextLine elements in document order. `TextLine.source_index` is an index into this list."""
    return list(root.iter("{*}TextLine"))


def parse_numbers(*texts: str | None) -> list[float]:
    return [min(1e9, max(-1e9, float(number))) for text in texts for number in _NUMBER_PATTERN.findall(text or "")]


def parse_points(*texts: str | None) -> Points:
    """Parse coordinates written as `x y x y` or `x,y x,y`."""
    numbers = (float(match[0]) for text in texts for match in _NUMBER_PATTERN.finditer(text or ""))
    values = np.fromiter(numbers, np.float64).clip(-1e9, 1e9)
    return values[: len(values) // 2 * 2].astype(np.float32).reshape(-1, 2)


def parse_size(width: str | None, height: str | None) -> Size | None:
    values = parse_numbers(width, height)
    return (values[0], values[1]) if len(values) == 2 and min(values) > 0 else None

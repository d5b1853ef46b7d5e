"""XML modification and serialization, shared by the ALTO and PAGE writers."""

import re

import numpy as np
from lxml import etree

from htrkit.document.geometry import Points
from htrkit.formats.alto import BOX_ATTRIBUTES
from htrkit.formats.xml_tree import Element, get_local_name

_INVALID_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def serialize_xml(root: Element) -> bytes:
    return etree.tostring(root.getroottree(), encoding="UTF-8", xml_declaration=True) + b"\n"


def replace_invalid_characters(text: str) -> str:
    """Replace the characters that XML 1.0 forbids, even when escaped, with U+FFFD."""
    return _INVALID_CHARACTER_PATTERN.sub("\ufffd", text)


def append_child(parent: Element, local_name: str) -> Element:
    """Append a new element in the namespace of `parent`, and return it."""
    return etree.SubElement(parent, parent.tag.removesuffix(get_local_name(parent)) + local_name)


def compute_box_attributes(polygon: Points) -> dict[str, str]:
    values = np.concatenate([polygon.min(0), np.ptp(polygon, axis=0)])
    return {name: str(round(float(value))) for name, value in zip(BOX_ATTRIBUTES, values, strict=True)}


def format_points(points: Points, separator: str) -> str:
    return " ".join(f"{x}{separator}{y}" for x, y in points.round().clip(0).astype(int).tolist())

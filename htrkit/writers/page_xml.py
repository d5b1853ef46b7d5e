"""Write predicted text into a PAGE XML tree."""

from collections.abc import Iterator, Sequence
from itertools import count

from htrkit.core.bidi import is_right_to_left
from htrkit.document.page import TextLine
from htrkit.formats.page_xml import find_primary_text_equiv, get_element_text, get_line_text
from htrkit.formats.xml_tree import Element, get_local_name
from htrkit.writers.xml_editing import append_child, format_points, replace_invalid_characters

_TAGS_AFTER_WORDS = ("TextEquiv", "TextStyle", "UserDefined", "Labels")  # in the order that the schema requires


def set_line_texts(updates: Sequence[tuple[Element, TextLine]]) -> None:
    """Store each line's text in its element, and remove the words that described the previous text.

    A region's own text is updated too if it was empty or equal to the joined text of the region's lines.
    """
    if not updates:
        return
    regions = dict.fromkeys(element.getparent() for element, _ in updates)
    derived_regions = [
        region for region in regions if get_element_text(region).split() in ([], _join_line_texts(region).split())
    ]
    used_ids = set(updates[0][0].xpath("//@id"))
    word_ids = (word_id for number in count(1) if (word_id := f"w{number}") not in used_ids)
    for element, line in updates:
        _set_line_text(element, line, word_ids)
    for region in derived_regions:
        if find_primary_text_equiv(region) is not None:
            _set_text(region, _join_line_texts(region), None)


def _set_line_text(element: Element, line: TextLine, word_ids: Iterator[str]) -> None:
    for stale_element in element.findall("{*}Word"):
        element.remove(stale_element)
    for word in line.words:
        word_element = append_child(element, "Word")
        word_element.set("id", next(word_ids))
        append_child(word_element, "Coords").set("points", format_points(word.polygon, ","))
        _set_text(word_element, word.text, word.confidence)
    _set_text(element, line.text or "", line.confidence)
    if is_right_to_left(line.text or ""):
        element.set("readingDirection", "right-to-left")
    element.extend([child for tag in _TAGS_AFTER_WORDS for child in element if get_local_name(child) == tag])


def _join_line_texts(region: Element) -> str:
    return "\n".join(map(get_line_text, region.iterfind("{*}TextLine")))


def _set_text(element: Element, text: str, confidence: float | None) -> None:
    if (text_equiv := find_primary_text_equiv(element)) is None:
        text_equiv = append_child(element, "TextEquiv")
    text_equiv[:] = []
    append_child(text_equiv, "Unicode").text = replace_invalid_characters(text)
    if confidence is not None:
        text_equiv.set("conf", f"{confidence:.3f}")

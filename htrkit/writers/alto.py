"""Write predicted text into an ALTO tree."""

from collections.abc import Sequence

from htrkit.document.page import TextLine, Word
from htrkit.formats.alto import BOX_ATTRIBUTES
from htrkit.formats.xml_tree import Element
from htrkit.writers.xml_editing import append_child, compute_box_attributes, replace_invalid_characters


def set_line_texts(updates: Sequence[tuple[Element, TextLine]]) -> None:
    """Store each line's text in its element, and remove the words and glyphs that described the previous text."""
    for element, line in updates:
        if line.words:
            _set_words(element, line.words, line.confidence)
        else:
            _set_single_string(element, line)


def _set_single_string(element: Element, line: TextLine) -> None:
    strings = element.findall("{*}String")
    string = strings[0] if strings else append_child(element, "String")
    if len(strings) != 1:
        string.attrib.update({name: element.get(name) for name in BOX_ATTRIBUTES if name in element.attrib})
        string[:] = []
    for stale_element in [
        *strings[1:],
        *element.findall("{*}SP"),
        *element.findall("{*}HYP"),
        *string.findall("{*}Glyph"),
        *string.findall("{*}ALTERNATIVE"),
    ]:
        stale_element.getparent().remove(stale_element)
    for name in ("CC", "CS", "SUBS_TYPE", "SUBS_CONTENT"):
        string.attrib.pop(name, None)
    _set_content(string, line.text or "", line.confidence)


def _set_words(element: Element, words: Sequence[Word], line_confidence: float | None) -> None:
    for stale_element in list(element.iterchildren("{*}String", "{*}SP", "{*}HYP")):
        element.remove(stale_element)
    for index, word in enumerate(words):
        if index:
            append_child(element, "SP")
        string = append_child(element, "String")
        string.attrib.update(compute_box_attributes(word.polygon))
        _set_content(string, word.text, line_confidence if word.confidence is None else word.confidence)


def _set_content(string: Element, text: str, confidence: float | None) -> None:
    string.set("CONTENT", replace_invalid_characters(text))
    if confidence is not None:
        string.set("WC", f"{confidence:.3f}")

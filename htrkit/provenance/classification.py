"""Decide the `text_source` of each line of a page."""

from dataclasses import replace

from htrkit.document.page import Page, TextLine, TextSource
from htrkit.formats.page_xml import find_alternative_only_lines
from htrkit.formats.xml_tree import Element, find_line_elements
from htrkit.provenance.markup import (
    compute_digest,
    find_recognizer,
    has_checked_status,
    has_confidence,
    read_line_digests,
)
from htrkit.provenance.matching import match_lines


def classify_lines(page: Page, root: Element) -> Page:
    """Combine the markup of `root`, from which `page` was read, with the record in the working directory."""
    page = replace(page, recognizer=find_recognizer(root))
    if not any(line.text for line in page.lines):
        return page
    digests, matches, is_checked = read_line_digests(root), match_lines(page), has_checked_status(root)
    elements = find_line_elements(root)
    confident_indices = {index for index, element in enumerate(elements) if has_confidence(element)}
    alternative_indices = find_alternative_only_lines(elements)
    # A recognizer that writes confidences writes them on each of its lines.
    is_page_recognized = bool(page.recognizer) and not any(
        line.source_index in confident_indices and line.source_index not in digests and index not in matches.edited
        for index, line in enumerate(page.lines)
    )

    def get_text_source(index: int, line: TextLine) -> TextSource:
        if index in matches.unchanged["checked"]:
            return "checked"
        if compute_digest(line.text or "") in digests.get(line.source_index or 0, ()):
            return "checked" if is_checked else "htrkit"
        if index in matches.unchanged["person"]:  # also if a model later predicted the same text
            return "person"
        if index in matches.unchanged["htrkit"]:
            return "checked" if is_checked else "htrkit"
        # Editors keep the confidence of a line that a person corrects.
        is_corrected = index in matches.edited or (line.source_index in digests and not page.recognizer)
        is_recognized = is_page_recognized or line.source_index in confident_indices
        if not is_corrected and (is_recognized or line.source_index in alternative_indices):
            return "checked" if is_checked else "other_model"
        return "person"

    return page.replace_lines(
        [
            replace(line, text_source=get_text_source(index, line)) if line.text else line
            for index, line in enumerate(page.lines)
        ]
    )

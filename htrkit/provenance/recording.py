"""Record predictions, labels and checked pages."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from htrkit.document.page import Page
from htrkit.formats import alto, page_xml
from htrkit.formats.xml_tree import Element, get_local_name
from htrkit.provenance.markup import compute_digest, reset_checked_status, write_line_digests
from htrkit.provenance.matching import create_page_key, create_stored_line
from htrkit.provenance.store import add_lines
from htrkit.text.normalization import normalize_text


def record_predictions(
    root: Element, elements: Sequence[Element], source_page: Page, page: Page, model_name: str
) -> None:
    """Mark the lines of `page` that have a confidence as model-labelled, in `root` and in the working directory.

    Call this after the texts are in `root` and before it is saved. `elements` are its TextLine elements, and
    `source_page` is the page before recognition; both are parallel to `page.lines`.
    """
    xml_format = alto if get_local_name(root) == alto.ROOT_TAG else page_xml
    is_converted = source_page.source_format != xml_format.FORMAT_NAME
    digests, stored_lines = {}, []
    for element, source_line, line in zip(elements, source_page.lines, page.lines, strict=True):
        text = normalize_text(xml_format.get_line_text(element))
        if not text or (text == source_line.text and not source_line.is_model_labeled):
            continue
        if line.confidence is not None or (is_converted and source_line.text_source == "htrkit"):
            digests[element] = compute_digest(text)
            stored_lines.append(create_stored_line(line, "htrkit", text))
        elif is_converted and source_line.text_source == "other_model":  # the new file lacks that tool's metadata
            for child in (*element.iterfind("{*}String"), *element.iterfind("{*}TextEquiv")):
                child.set("WC" if xml_format is alto else "conf", "0")
    record_labels(source_page)
    add_lines(create_page_key(page), stored_lines)
    if digests:
        reset_checked_status(root)
        write_line_digests(root, digests, "_".join(Path(model_name).parts[-2:]))


def record_labels(page: Page) -> None:
    """Store the lines that a person wrote or checked, so that they stay labels if a model predicts the same text."""
    labels = [line for line in page.lines if line.text and not line.is_model_labeled]
    if labels:
        add_lines(
            create_page_key(page), (create_stored_line(line, line.text_source, line.text or "") for line in labels)
        )


def mark_as_checked(page: Page) -> Page:
    """Return `page` with its model-labelled lines as labels. `record_labels` makes this permanent."""
    return page.replace_lines(
        [replace(line, text_source="checked") if line.is_model_labeled else line for line in page.lines]
    )

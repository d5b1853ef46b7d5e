"""Read predictions from filled ALTO or PAGE files. Their images are not required."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from htrkit.core.console import log_message
from htrkit.core.errors import InvalidInputError, UserError
from htrkit.document.page import Page
from htrkit.formats import alto, page_xml
from htrkit.formats.xml_tree import get_local_name, parse_xml
from htrkit.readers.file_index import FileIndex
from htrkit.readers.naming import make_unique_names
from htrkit.readers.pages import PageFile, read_page
from htrkit.readers.predictions import Prediction

_XML_FORMATS = {xml_format.ROOT_TAG: xml_format for xml_format in (alto, page_xml)}


def is_page_source(path: Path) -> bool:
    """Return whether `path` is an XML file, or a directory or zip archive that has one."""
    return path.exists() and bool(FileIndex(path).find_by_suffix(".xml"))


def has_page_text(path: Path) -> bool:
    return any(line.text for page in _read_pages(path) for line in page.lines)


def read_page_predictions(path: Path, ids: Sequence[str], origins: Sequence[str]) -> dict[int, Prediction | None]:
    """Map positions in `ids` to the text of the line with that id or origin, or to None if it is absent or empty.

    If the files mark any text as a model's, the positions of people's lines are omitted: they are not predictions.
    """
    pages = list(_read_pages(path))
    has_marked_lines = any(line.text and line.is_model_labeled for page in pages for line in page.lines)
    names = make_unique_names([page.source_path or path for page in pages], [page.name for page in pages])
    lines_by_id = {f"{name}_{line.id}": line for name, page in zip(names, pages, strict=True) for line in page.lines}
    lines_by_origin = {
        f"{(page.source_path or path).name}#{line.id}": line
        for name, page in zip(names, pages, strict=True)
        for line in page.lines
        if name == page.name
    }
    predictions: dict[int, Prediction | None] = {}
    for position, (line_id, origin) in enumerate(zip(ids, origins, strict=True)):
        line = lines_by_id.get(line_id) or lines_by_origin.get(origin)
        if not (line and line.text):
            predictions[position] = None
        elif line.is_model_labeled or not has_marked_lines:
            predictions[position] = (line.text, line.confidence)
    if not predictions:
        raise UserError(
            f"{path}: people wrote all of its lines that have a reference, so there is no prediction to score; "
            "evaluate the run instead, or transcribe with --overwrite"
        )
    if len(predictions) < len(ids):
        log_message(f"{path}: people wrote {len(ids) - len(predictions):,} of the lines, which are not scored")
    return predictions


def _read_pages(source: Path) -> Iterator[Page]:
    for path in FileIndex(source).find_by_suffix(".xml"):
        try:
            root = parse_xml(path)
        except InvalidInputError as error:
            log_message(f"Skipped {path}: {error}")
            continue
        if (xml_format := _XML_FORMATS.get(get_local_name(root))) and root.find(".//{*}Page") is not None:
            image_path = path.with_name(PureWindowsPath(xml_format.get_image_name(root).strip()).name or path.name)
            yield read_page(PageFile(path, xml_format, image_path, image_path.stem, 0))

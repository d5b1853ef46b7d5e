"""The content of the per-page output files of `transcribe`."""

import io
from pathlib import Path

from PIL import Image

from htrkit.core.array_types import Pixels
from htrkit.document.line_group import LineGroup
from htrkit.provenance.recording import record_predictions
from htrkit.writers.pages import create_document, update_source_document
from htrkit.writers.plain_text import format_regions
from htrkit.writers.xml_editing import serialize_xml


def format_xml_page(format_name: str, model_name: str, before: LineGroup, after: LineGroup, image_name: str) -> bytes:
    """Return the page's XML, and record its predictions so that they never become labels."""
    assert before.page and after.page and after.image_size
    if after.page.source_format == format_name:
        root, elements = update_source_document(after.page)
    else:
        root, elements = create_document(after.page, format_name, image_name, after.image_size)
    record_predictions(root, elements, before.page, after.page, model_name)
    return serialize_xml(root)


def format_text_page(before: LineGroup, after: LineGroup, image_name: str) -> bytes:
    assert after.page
    return format_regions(after.page).encode()


def encode_extracted_image(frame_paths: set[Path], path: Path, frame_index: int, pixels: Pixels) -> bytes:
    """Return a PNG if `path` is one of `frame_paths`, the PDFs and multi-page TIFFs, or else nothing."""
    if path not in frame_paths:
        return b""
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()

"""The searchable PDF: each scan with an invisible text layer. The pages of a source PDF are copied, not re-encoded."""

import json
import shutil
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, cast

import pikepdf
from pikepdf import Dictionary, Matrix, Name

from htrkit.core.archives import get_file_signature, open_file
from htrkit.core.array_types import Pixels
from htrkit.core.errors import InvalidInputError
from htrkit.core.version import __version__
from htrkit.document.line_group import LineGroup
from htrkit.imaging.pdf_pages import count_pdf_pages
from htrkit.writers.fragments import StoredFragment
from htrkit.writers.pdf_images import encode_image_page
from htrkit.writers.pdf_text_layer import create_font, create_font_descriptor, format_text_layer

_LAYER_NAME = Name("/HtrkitText")
# By the page's /Rotate: from the displayed unit square, whose y axis points down, to that of the unrotated page.
_DISPLAY_MATRICES = {
    0: Matrix(1, 0, 0, -1, 0, 1),
    90: Matrix(0, 1, 1, 0, 0, 0),
    180: Matrix(-1, 0, 0, 1, 1, 0),
    270: Matrix(0, -1, -1, 0, 1, 1),
}


def encode_page_image(path: Path, frame_index: int, pixels: Pixels) -> bytes:
    """Return the page as a one-page PDF, or nothing if `assemble` can copy it from `path`."""
    return b"" if _can_copy_pages(path) else encode_image_page(path, frame_index, pixels)


def _can_copy_pages(path: Path) -> bool:
    return path.suffix.lower() == ".pdf" and _have_equal_page_counts(path, get_file_signature(path))


@lru_cache(maxsize=64)
def _have_equal_page_counts(path: Path, cache_key: tuple[int, int]) -> bool:
    """The renderer and the copier are different libraries, which can repair a corrupt file differently."""
    try:
        with open_file(path) as file, pikepdf.open(cast(BinaryIO, file)) as pdf:
            return len(pdf.pages) == count_pdf_pages(path)
    except (pikepdf.PdfError, pikepdf.PasswordError, InvalidInputError):
        return False


def format_fragment(group: LineGroup) -> str:
    content, characters = format_text_layer(group.lines)
    return json.dumps({"size": group.page_size, "content": content, "characters": characters})


def assemble(fragments: Sequence[StoredFragment], path: Path, note: str) -> None:
    """qpdf streams the images from their files, so memory does not grow with them."""
    pages = [(fragment, location) for fragment in fragments if (location := _locate_page(fragment))]
    page_ranges = [
        {
            "file": str(_extract_if_archived(file, fragments[0].temporary_directory / f"{number}.pdf").absolute()),
            "range": ",".join(str(index + 1) for _, index in locations),
        }
        for number, (file, locations) in enumerate(groupby((location for _, location in pages), itemgetter(0)))
    ]
    # As the primary input, a single source keeps its bookmarks and metadata.
    primary_input = {"inputFile": page_ranges[0]["file"]} if len(page_ranges) == 1 else {"empty": ""}
    job = pikepdf.Job(json.dumps({**primary_input, "pages": page_ranges, "outputFile": str(path), "noWarn": ""}))
    with job.create_pdf() as pdf:
        font_descriptor = create_font_descriptor(pdf)
        for page, (fragment, _) in zip(pdf.pages, pages, strict=True):
            if (layer := json.loads(fragment.read_text()))["content"]:
                font = create_font(pdf, font_descriptor, layer["characters"])
                _add_text_layer(pdf, page, layer["content"], font, *layer["size"])
        pdf.docinfo.Producer = f"htrkit {__version__}"
        pdf.docinfo.Transcription = note
        job.write_pdf(pdf)


def _locate_page(fragment: StoredFragment) -> tuple[Path, int] | None:
    """Return a PDF and a page index, or None for an unreadable image. An unreadable page of a PDF is still copied."""
    if fragment.image_path:
        return fragment.image_path, 0
    path = fragment.source_path
    return (path, fragment.frame_index) if path and _can_copy_pages(path) else None


def _extract_if_archived(path: Path, temporary_path: Path) -> Path:
    if path.is_file():
        return path
    with open_file(path) as source, temporary_path.open("wb") as target:
        shutil.copyfileobj(source, target)
    return temporary_path


def _add_text_layer(
    pdf: pikepdf.Pdf, page: pikepdf.Page, content: str, font: pikepdf.Object, width: float, height: float
) -> None:
    """Add the layer, whose coordinates span `width` × `height`, or replace the one that an earlier call added."""
    media_box, crop_box = pikepdf.Rectangle(page.mediabox), pikepdf.Rectangle(page.cropbox)
    visible_box = media_box & crop_box
    box = visible_box if visible_box.width > 0 and visible_box.height > 0 else media_box
    rotation = int(page.obj.get(Name.Rotate, 0)) // 90 % 4 * 90
    matrix = Matrix(1 / width, 0, 0, 1 / height, 0, 0) @ _DISPLAY_MATRICES[rotation]
    matrix @= Matrix(box.width, 0, 0, box.height, box.llx, box.lly)
    layer = pdf.make_stream(
        zlib.compress(content.encode()),
        Filter=Name.FlateDecode,
        Type=Name.XObject,
        Subtype=Name.Form,
        BBox=[0, 0, width, height],
        Matrix=matrix.as_array(),
        Resources=Dictionary(Font=Dictionary(F=font)),
    )
    resources = page.obj.get(Name.Resources, Dictionary())
    forms = dict(resources.get(Name.XObject, Dictionary()).items())
    # Pages can share their resources, so this one gets a copy.
    page.Resources = Dictionary({**dict(resources.items()), "/XObject": Dictionary({**forms, str(_LAYER_NAME): layer})})
    if str(_LAYER_NAME) not in forms:
        page.contents_add(b"q\n", prepend=True)
        page.contents_add(b"\nQ %s Do\n" % _LAYER_NAME.unparse())

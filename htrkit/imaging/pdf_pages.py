"""Render the pages of a PDF in grayscale, at the resolution of their scans."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pypdfium2 as pdfium

from htrkit.core.archives import open_file
from htrkit.core.array_types import Pixels
from htrkit.core.errors import InvalidInputError
from htrkit.imaging.decoding import MAX_PAGE_PIXELS

_DEFAULT_SCALE = 300 / 72  # pixels per point, for a page without a scan
_MAX_DEFAULT_PIXELS = 25_000_000
_MIN_SCAN_FRACTION = 0.25  # of the page's area, which an image must cover to determine the resolution
_MIN_SCAN_SIDE = 500  # pixels; a smaller image that is stretched over the page is a background
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even across documents


@contextmanager
def _open_pdf(path: Path) -> Iterator[pdfium.PdfDocument]:
    try:
        with open_file(path) as file, _PDFIUM_LOCK, closing(pdfium.PdfDocument(file)) as document:
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise InvalidInputError("is an encrypted PDF; save a copy without the password") from None
        raise InvalidInputError(f"is a corrupt PDF ({error}); download or export it again") from None
    except OSError as error:
        raise InvalidInputError(f"cannot be read ({error})") from None


def count_pdf_pages(path: Path) -> int:
    with _open_pdf(path) as document:
        return len(document)


def render_pdf_page(path: Path, page_index: int) -> Pixels:
    """Render the page as a viewer shows it, with its rotation and crop box applied."""
    with _open_pdf(path) as document:
        page = document[page_index]
        width, height = page.get_size()
        scale = _measure_scan_scale(page) or min(_DEFAULT_SCALE, math.sqrt(_MAX_DEFAULT_PIXELS / (width * height)))
        _require_pixel_limit(round(width * scale), round(height * scale))
        # The size is rounded up: without the margin, a rounding error would add a pixel and resample the scan.
        return np.array(page.render(scale=scale * (1 - 1e-5), grayscale=True).to_pil().convert("L"))


def _measure_scan_scale(page: pdfium.PdfPage) -> float | None:
    """Return the highest resolution, in pixels per point, of the images that cover much of the page."""
    scales = []
    for image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
        width, height = image.get_px_size()
        _require_pixel_limit(width, height)
        area, placed_object = 1.0, image
        while placed_object is not None:  # an image inside a form is also transformed by the form's matrix
            matrix = placed_object.get_matrix()
            area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
            placed_object = placed_object.container
        if area >= _MIN_SCAN_FRACTION * math.prod(page.get_size()):
            scales.append(math.sqrt(width * height / area))
    scale = max(scales, default=0)
    return scale if scale * max(page.get_size()) >= _MIN_SCAN_SIDE else None


def _require_pixel_limit(width: int, height: int) -> None:
    if width * height > MAX_PAGE_PIXELS:
        raise InvalidInputError(
            f"{width} × {height} exceeds the limit of {MAX_PAGE_PIXELS:,} pixels; export it at a lower resolution"
        )

"""Segment one page and write its files. This runs in a worker process."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from PIL import Image

from htrkit.core.errors import InvalidInputError
from htrkit.core.filesystem import write_atomically
from htrkit.layout.overlay import draw_overlay
from htrkit.layout.segmentation import load_segmenter, segment_page
from htrkit.models.line_detector import LineDetector
from htrkit.readers.page_images import PageImage, read_page_pixels
from htrkit.runtime.allocator import configure_allocator
from htrkit.writers.xml_documents import build_document
from htrkit.writers.xml_editing import serialize_xml

_SIGNATURE_PATTERN = re.compile(rb"htrkit segment: format \w+, detector \w+, source \w+")
_HEADER_BYTES = 4096


@dataclass(frozen=True)
class SegmenterOptions:
    format_name: str
    model: Path | None
    model_fingerprint: str
    device: torch.device
    is_worker_process: bool = False


@dataclass(frozen=True)
class PageJob:
    page: PageImage
    xml_path: Path
    image_path: Path | None  # for a page that has no image file of its own
    overlay_path: Path | None
    signature: str  # stored in the XML, so that a later run recognizes the file as complete

    @property
    def output_paths(self) -> list[Path]:
        return [path for path in (self.xml_path, self.image_path, self.overlay_path) if path]


@dataclass(frozen=True)
class PageOutcome:
    page: PageImage
    line_count: int = 0
    orientation: int = 0
    failure_reason: str | None = None


def format_signature(options: SegmenterOptions, source_fingerprint: str) -> str:
    settings = f"format {options.format_name}, detector {options.model_fingerprint}"
    return f"htrkit segment: {settings}, source {source_fingerprint}"


def read_signature(xml_path: Path) -> str | None:
    """Return None if `segment` did not write the file."""
    with xml_path.open("rb") as file:
        match = _SIGNATURE_PATTERN.search(file.read(_HEADER_BYTES))
    return match[0].decode() if match else None


@lru_cache(maxsize=1)
def _load_cached_segmenter(options: SegmenterOptions) -> LineDetector:
    if options.is_worker_process:
        torch.set_num_threads(1)
        configure_allocator()
    return load_segmenter(options.model, options.device)


def run_page_job(options: SegmenterOptions, job: PageJob) -> PageOutcome:
    """Write those of the job's files that are missing, the XML last."""
    try:
        pixels = read_page_pixels(job.page)
    except InvalidInputError as error:
        return PageOutcome(job.page, failure_reason=str(error))
    page = segment_page(_load_cached_segmenter(options), pixels, job.page.name, job.image_path or job.page.path)
    if job.image_path and not job.image_path.exists():
        with write_atomically(job.image_path) as temporary_path:
            Image.fromarray(pixels).save(temporary_path, "PNG", compress_level=1)
    if job.overlay_path and not job.overlay_path.exists():
        with write_atomically(job.overlay_path) as temporary_path:
            draw_overlay(page, pixels).save(temporary_path, "JPEG", quality=85)
    if not job.xml_path.exists():
        with write_atomically(job.xml_path) as temporary_path:
            document = build_document(page, options.format_name, page.image_path.name, job.signature)
            temporary_path.write_bytes(serialize_xml(document))
    return PageOutcome(job.page, len(page.lines), page.orientation)

"""`htrkit segment`: find the lines of scans and PDFs, and write one ALTO or PAGE file per page."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from htrkit.core.archives import compute_checksum, is_file
from htrkit.core.concurrency import map_in_processes, resolve_worker_count
from htrkit.core.console import log_message, track_progress
from htrkit.core.errors import SettingsMismatchError, SkippedItem, UserError, make_no_usable_input_error, require_choice
from htrkit.core.filesystem import StrPath, lock_directory, write_text
from htrkit.core.formatting import format_count
from htrkit.core.output_ledger import OutputState, get_output_state, require_replaceable
from htrkit.core.paths import Paths, to_paths
from htrkit.layout.page_files import PageJob, SegmenterOptions, format_signature, read_signature, run_page_job
from htrkit.models.detector_weights import read_detector
from htrkit.readers.file_index import TRANSCRIBED_MARKER_FILE, FileIndex
from htrkit.readers.page_images import PAGE_SUFFIXES, PageImage, find_page_images
from htrkit.readers.records import ScanResult
from htrkit.runtime.context import create_execution_context

_DEFAULT_OUTPUT_DIRECTORY = Path("segmented")
_OVERLAY_DIRECTORY = "overlays"
_EXTRACTED_SUFFIX = ".png"
_PAGES_PER_WORKER = 10  # fewer do not repay a process's import of torch
_MAX_GPU_WORKERS = 8  # each has its own CUDA context


@dataclass
class SegmentResult:
    path: Path
    pages: int = 0  # number of pages that have an XML file, including `resumed`
    resumed: int = 0  # number of pages that an earlier call completed; the fields below do not cover them
    lines: int = 0
    rotated: int = 0  # number of pages that are sideways or upside down
    blank: list[SkippedItem] = field(default_factory=list)  # pages whose XML has no lines
    skipped: list[SkippedItem] = field(default_factory=list)


def segment(
    sources: Paths,
    *,
    model: StrPath | None = None,
    format: str = "alto",
    overlay: bool = False,
    workers: int | None = None,
    device: str = "auto",
    output: StrPath | None = None,
    force: bool = False,
) -> SegmentResult:
    """Segment images, multi-page TIFFs and PDFs, or directories and zips of them. Calling it again resumes.

    `model` is a run of `train_detector`; by default the built-in detector is used. `overlay` also writes an image
    of each page with its segmentation.
    """
    require_choice("format", format, ("alto", "page"))
    roots, worker_count = to_paths(sources), resolve_worker_count(workers)
    if not roots:
        raise UserError("nothing to segment; specify images, PDFs, or directories or zips of them")
    context = create_execution_context(device, "fp32", "torch").require_single_process("segment")
    options = SegmenterOptions(format, Path(model) if model else None, read_detector(model).fingerprint, context.device)
    result, scan = SegmentResult(Path(output or _DEFAULT_OUTPUT_DIRECTORY)), ScanResult()

    pages = _find_pages(roots, result.path, scan)
    with ExitStack() as stack:
        stack.enter_context(lock_directory(result.path))
        jobs = _plan_jobs(pages, options, result, overlay, force, scan)
        log_message(
            f"Segmenting {format_count(len(jobs), 'page')}" + f"; {result.resumed:,} done" * bool(result.resumed)
        )
        if workers is None:
            worker_count = min(worker_count, len(jobs) // _PAGES_PER_WORKER)
            worker_count = min(worker_count, _MAX_GPU_WORKERS) if context.device.type == "cuda" else worker_count
        worker_count = max(1, min(worker_count, len(jobs)))
        log_message(f"  on {context.device}, in {format_count(worker_count, 'process', 'processes')}")
        if overlay and jobs:  # the marker keeps the overlays out of later scans of the directory
            write_text(result.path / _OVERLAY_DIRECTORY / TRANSCRIBED_MARKER_FILE, "")
        run_job = partial(run_page_job, replace(options, is_worker_process=worker_count > 1))
        update_progress = stack.enter_context(track_progress("segment"))
        for completed_count, outcome in enumerate(map_in_processes(run_job, jobs, worker_count), 1):
            if outcome.failure_reason:
                scan.add_skipped(outcome.page.description, outcome.failure_reason)
            else:
                result.pages += 1
                result.lines += outcome.line_count
                result.rotated += outcome.orientation != 0
                if not outcome.line_count:
                    result.blank.append(SkippedItem(outcome.page.description, "no text lines found"))
            update_progress(
                completed_count / len(jobs),
                f"{format_count(completed_count, 'page')}, {format_count(result.lines, 'line')}",
            )
        result.blank, result.skipped = (
            sorted(items, key=lambda item: item.source) for items in (result.blank, scan.skipped)
        )
        if not result.pages:
            raise make_no_usable_input_error(f"{roots[0]}: no page to segment; expected images or PDFs", result.skipped)
    return result


def _find_pages(sources: Sequence[Path], output_directory: Path, scan: ScanResult) -> list[PageImage]:
    """Return the pages of `sources`, without the images that an earlier call extracted to `output_directory`."""
    for source in sources:
        if is_file(source) and source.suffix.lower() not in PAGE_SUFFIXES:
            scan.add_skipped(source, f"unsupported file type; expected one of {' '.join(PAGE_SUFFIXES)}")
    real_output_directory = output_directory.resolve()

    def is_extracted_image(path: Path) -> bool:
        if path.suffix != _EXTRACTED_SUFFIX or not path.resolve().is_relative_to(real_output_directory):
            return False
        return get_output_state(path) is not OutputState.UNRECORDED

    return find_page_images((path for path in FileIndex(*sources).files if not is_extracted_image(path)), scan)


def _plan_jobs(
    pages: Sequence[PageImage],
    options: SegmenterOptions,
    result: SegmentResult,
    overlay: bool,
    force: bool,
    scan: ScanResult,
) -> list[PageJob]:
    """Count the completed pages in `result`, and return a job for each other page. With `force`, delete old output."""
    jobs = []
    stale_paths: list[Path] = []
    for page in pages:
        stem = os.fspath(page.directory / page.stem)
        xml_path = result.path / f"{stem}.xml"
        image_path = None if page.frame_index is None else result.path / f"{stem}{_EXTRACTED_SUFFIX}"
        overlay_path = result.path / _OVERLAY_DIRECTORY / f"{stem}.overlay.jpg" if overlay else None
        try:
            signature = format_signature(options, f"{compute_checksum(page.path):08x}")
        except OSError as error:
            scan.add_skipped(page.description, f"cannot be read ({error.strerror})")
            continue
        job = PageJob(page, xml_path, image_path, overlay_path, signature)
        stored_signature = read_signature(xml_path) if xml_path.exists() else None
        if stored_signature not in (None, signature) and not force:
            raise SettingsMismatchError(
                f"{xml_path}: was created with different settings or from another image:\n  stored {stored_signature}\n"
                f"  requested {signature}\nSpecify another -o, or pass --force to overwrite it."
            )
        is_resumed = stored_signature is not None and not force
        if is_resumed and all(path.exists() for path in job.output_paths):
            result.resumed += 1
            continue
        try:
            if not is_resumed:
                require_replaceable([xml_path], force)
                require_replaceable(job.output_paths[1:], force=True)  # an interrupted call can leave these
                stale_paths += job.output_paths
            jobs.append(job)
        except UserError as error:
            scan.add_skipped(page.description, str(error))
    result.pages = result.resumed
    for path in stale_paths:
        path.unlink(missing_ok=True)
    return jobs

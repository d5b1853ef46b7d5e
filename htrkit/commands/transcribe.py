"""`htrkit transcribe`: recognize scans, PDFs, segmented pages, line images and datasets."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TextIO

from htrkit.core.archives import is_file
from htrkit.core.concurrency import map_with_prefetch
from htrkit.core.console import log_message, track_progress
from htrkit.core.errors import SkippedItem, UserError, make_no_usable_input_error, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.core.formatting import format_count
from htrkit.core.paths import Paths, to_paths, to_unique_list
from htrkit.core.version import __version__
from htrkit.document.line_group import LineGroup
from htrkit.inference.destinations import (
    CallbackDestination,
    Destination,
    DirectoryDestination,
    FileDestination,
    OutputOptions,
    list_earlier_outputs,
)
from htrkit.inference.inputs import InputGroup, TranscriptionInputs, find_inputs, has_inputs
from htrkit.inference.loading import GroupLoader
from htrkit.inference.model import load
from htrkit.inference.page_output import encode_extracted_image, format_text_page, format_xml_page
from htrkit.inference.progress_store import GroupSummary, compute_digest, summarize_group
from htrkit.inference.recognition import recognize_group
from htrkit.inference.reliability import describe_reliability, estimate_builtin_cer
from htrkit.layout.segmentation import load_segmenter
from htrkit.models.detector_weights import read_detector
from htrkit.models.serialization import read_weights
from htrkit.pretrained import BUILTIN_NAME, BUILTIN_WEIGHTS_PATH, resolve_run_path
from htrkit.readers.file_index import FileIndex, make_no_usable_lines_error
from htrkit.readers.records import ScanResult
from htrkit.storage.run_directory import RECORD_FILE, WEIGHTS_FILE
from htrkit.writers.plain_text import Transcription, format_rows_with_heading
from htrkit.writers.registry import FORMATS, FileWriter

_FORMATS_BY_SUFFIX = {".pdf": "pdf", ".html": "html", ".htm": "html"}


@dataclass
class TranscribeResult:
    path: Path | None
    lines: int = 0  # recognized by the model
    kept: int = 0  # lines whose existing text was preserved
    pages: int = 0
    skipped: list[SkippedItem] = field(default_factory=list)
    results: list[Transcription] = field(default_factory=list)  # empty if written to `output` or `stream`
    model: str = ""
    resumed: int = 0  # pages and chunks of lines that an earlier call completed; the other fields include them
    confidence: float | None = None  # the geometric mean over the recognized characters
    expected_cer: tuple[int, int] | None = None  # a likely range, estimated from `confidence` for the built-in model


def transcribe(
    run: StrPath | None = None,
    sources: Paths = None,
    *,
    format: str | None = None,
    images: StrPath | None = None,
    overwrite: bool = False,
    words: bool = False,
    regions: str | Iterable[str] | None = None,
    headings: bool | None = None,
    detector: StrPath | None = None,
    device: str = "auto",
    precision: str = "fp32",
    kernels: str = "auto",
    output: StrPath | None = None,
    stream: TextIO | None = None,
    force: bool = False,
) -> TranscribeResult:
    """Write to `output` (a file or a directory), or else to `stream`, or else return the lines.

    `run` defaults to the built-in model, and `transcribe(source)` is short for `transcribe(sources=source)`. The tsv
    format has a prediction for every line. The others fill the empty lines and refresh htrkit's earlier predictions;
    they preserve any other text unless `overwrite` is set. `words` adds word boxes to alto and page, `regions` selects
    region types, and `headings` adds page names and region breaks to txt (by default, if there are unsegmented pages).
    """
    if sources is None:
        run, sources = split_arguments(to_paths(run))
    format = format or _FORMATS_BY_SUFFIX.get(Path(output or "").suffix.lower(), "tsv")
    require_choice("format", format, FORMATS)
    output_format, source_paths, region_types = FORMATS[format], to_paths(sources), to_unique_list(regions)
    if not source_paths:
        raise UserError("nothing to transcribe; specify scans, PDFs, ALTO or PAGE files, line images or a dataset")
    if words and not output_format.requires_pages:
        raise UserError(f"--words: --format {format} has no word boxes; use --format alto, page or pdf")
    if headings and format != "txt":
        raise UserError(f"--headings: applies to --format txt, not {format}")
    run_path = BUILTIN_WEIGHTS_PATH if run is None else resolve_run_path(run)
    model = load(run_path, device=device, precision=precision, kernels=kernels)
    model.require_head()

    scan = ScanResult()
    output_path = Path(output) if output else output_format.default_output
    earlier_outputs = list_earlier_outputs(output_path) if output_path and not output_format.file_writer else set()
    inputs = find_inputs(
        source_paths, None if images is None else FileIndex(Path(images)), format, earlier_outputs, scan
    )
    has_text_pages = format == "txt" and output is not None and _is_directory_argument(output)
    page_option = f"--format {format}" if output_format.requires_pages else "-o DIRECTORY" if has_text_pages else ""
    groups = _select_groups(inputs, "--region" if region_types else page_option, scan)
    if not groups:
        raise make_no_usable_lines_error(source_paths[0], scan.skipped)
    inputs.input_paths |= {path.resolve() for path in (*source_paths, run_path, run_path / WEIGHTS_FILE)}

    result = TranscribeResult(output_path, pages=len(inputs.pages))
    result.model = BUILTIN_NAME if run_path == BUILTIN_WEIGHTS_PATH else str(run)
    writer, has_scans = output_format.file_writer, inputs.has_unsegmented_pages
    headings = format == "txt" and (has_scans if headings is None else headings)
    if writer and headings:
        writer = replace(writer, format_fragment=format_rows_with_heading)
    overwrite = overwrite or not output_format.preserves_existing_text
    loader = GroupLoader(
        load_segmenter(detector, model.context.device) if has_scans else None,
        loads_every_line=overwrite or output_format.shows_every_line,
        region_types=region_types,
        drops_other_regions=writer is not None,
        encode_page_image=writer.encode_page_image if writer else partial(encode_extracted_image, inputs.frame_paths),
    )
    destination: Destination
    if output_path:
        model_digest = compute_digest(read_weights(run_path).metadata)  # it includes a checksum of the tensors
        command_digest = compute_digest(run_path.resolve(), format, overwrite, words, region_types, headings)
        detector_fingerprint = read_detector(detector).fingerprint if has_scans else ""
        settings_digest = compute_digest(command_digest, model_digest, detector_fingerprint, precision, __version__)
        options = OutputOptions(output_path, force, inputs.input_paths, command_digest, settings_digest)
        if has_text_pages:
            destination = DirectoryDestination(groups, ".txt", format_text_page, options)
        elif writer:
            destination = FileDestination(groups, writer, options)
        else:
            format_page = partial(format_xml_page, format, f"{Path(result.model).resolve().name}-{model_digest[:8]}")
            destination = DirectoryDestination(groups, ".xml", format_page, options)
    else:
        assert writer
        destination = CallbackDestination(partial(_emit_lines, writer, format, stream, result.results))

    with destination.lock():
        counts = [(result.pages, "page"), (inputs.standalone_line_count, "standalone line")]
        description = " and ".join(format_count(count, noun) for count, noun in counts if count)
        log_message(f"Transcribing {description} with {result.model}")
        model.context.log_summary()
        recognize = partial(
            recognize_group, model, overwrite=overwrite, with_words=words or output_format.shows_every_line
        )
        summaries = _process_groups(groups, loader, recognize, destination, result)
        _add_totals(result, scan.skipped, summaries)
        _require_output(result, summaries, source_paths[0], region_types)
        destination.finish(
            f"Model-labelled by htrkit {__version__}. {describe_reliability(result.confidence, result.expected_cer)}"
        )
    return result


def split_arguments(paths: Sequence[Path]) -> tuple[Path | None, list[Path]]:
    """Split `[RUN] SOURCE…`. A first path that could be a mistyped RUN is an error, never a source."""
    if not paths:
        return None, []
    first, *others = paths
    if misplaced := next(filter(_is_run, others), None):
        raise UserError(f"{misplaced}: is a model, not a source; specify one RUN, as the first argument")
    if _is_run(first):
        return first, others
    if not (first.exists() or is_file(first)):
        raise UserError(f"{first}: no such run, file or directory; check the path")
    if first.is_dir() and (run := next(filter(_is_run, sorted(first.iterdir())), None)) and others:
        raise UserError(f"{first}: is not a run, but contains one; specify it, such as {run}")
    if others and not has_inputs(first):
        raise UserError(f"{first}: is neither a run nor a source of images; check the path, or omit it")
    return None, list(paths)


def _is_run(path: Path) -> bool:
    path = resolve_run_path(path)
    return path.suffix == Path(WEIGHTS_FILE).suffix or (path / RECORD_FILE).is_file() or (path / WEIGHTS_FILE).is_file()


def _is_directory_argument(output: StrPath) -> bool:
    return os.fspath(output).endswith(("/", os.sep)) or Path(output).is_dir()


def _select_groups(inputs: TranscriptionInputs, page_option: str, scan: ScanResult) -> list[InputGroup]:
    """`page_option` names the option, if any, that excludes standalone lines."""
    if page_option and inputs.line_chunks:
        if not inputs.pages:
            raise UserError(
                f"{page_option} requires pages, but the input has only standalone lines; "
                "omit it, or use --format tsv, txt or html"
            )
        for path in dict.fromkeys(path for chunk in inputs.line_chunks for path in chunk.paths):
            scan.add_skipped(path, f"is not a whole page, which {page_option} requires")
        inputs.line_chunks, inputs.standalone_line_count = [], 0
    return [*inputs.pages, *inputs.line_chunks]


def _emit_lines(
    writer: FileWriter, format: str, stream: TextIO | None, results: list[Transcription], group: LineGroup
) -> None:
    if stream:
        stream.write(writer.format_fragment(group))
        return
    results += [
        Transcription(line_id, line.text or "", line.confidence)
        for line_id, line in zip(group.ids, group.lines, strict=True)
        if line.confidence is not None or format == "txt"
    ]


def _process_groups(
    groups: Sequence[InputGroup],
    loader: GroupLoader,
    recognize: Callable[[LineGroup], LineGroup],
    destination: Destination,
    result: TranscribeResult,
) -> list[GroupSummary]:
    summaries = {group.name: summary for group in groups if (summary := destination.get_completed(group))}
    pending = [group for group in groups if group.name not in summaries]
    result.resumed = sum(summary.has_page_image or summary.recognized_count > 0 for summary in summaries.values())
    if result.resumed:
        log_message(f"  {result.resumed:,} of {len(groups):,} are done already")
    with track_progress("transcribe") as update_progress:
        line_count = 0
        for count, (group, before) in enumerate(
            zip(pending, map_with_prefetch(loader.load_group, pending), strict=True), 1
        ):
            after = recognize(before)
            summaries[group.name] = summary = summarize_group(after)
            destination.write_group(group, before, after, summary)
            line_count += summary.recognized_count
            update_progress(count / len(pending), format_count(line_count, "line"))
    return [summaries[group.name] for group in groups]


def _add_totals(result: TranscribeResult, skipped: list[SkippedItem], summaries: Sequence[GroupSummary]) -> None:
    result.lines = sum(summary.recognized_count for summary in summaries)
    result.kept = sum(summary.preserved_count for summary in summaries)
    result.skipped = [*skipped, *(item for summary in summaries for item in summary.skipped)]
    if character_count := sum(summary.character_count for summary in summaries):
        result.confidence = math.exp(sum(summary.log_probability for summary in summaries) / character_count)
        result.expected_cer = estimate_builtin_cer(result.confidence) if result.model == BUILTIN_NAME else None


def _require_output(
    result: TranscribeResult, summaries: Sequence[GroupSummary], source: Path, region_types: Sequence[str]
) -> None:
    if result.lines + result.kept:
        return
    if region_types and any(summary.has_page_image for summary in summaries):
        present_types = sorted({name for summary in summaries for name in summary.region_types})
        raise UserError(
            f"--region {', '.join(region_types)}: selects no line; the pages' region types are: "
            f"{', '.join(present_types) or 'none'}"
        )
    if result.skipped:
        raise make_no_usable_input_error(f"{source}: no usable line", result.skipped)

"""`htrkit import`: create a dataset from pages, line images or a benchmark corpus."""

import hashlib
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from htrkit.core.archives import get_file_signature
from htrkit.core.concurrency import map_with_prefetch
from htrkit.core.console import log_message, track_progress
from htrkit.core.errors import SettingsMismatchError, UserError
from htrkit.core.filesystem import StrPath, create_staging_directory, lock_directory, move_output
from htrkit.core.formatting import format_count
from htrkit.core.paths import DATA_ROOT, Paths, make_file_name, to_paths, to_unique_list
from htrkit.data.dataset import Dataset, DatasetSummary
from htrkit.data.line import SPLITS, Line
from htrkit.data.manifest import (
    Manifest,
    clear_dataset,
    find_manifests,
    list_manifests,
    read_manifest,
    validate_output_directory,
)
from htrkit.data.shard import GRAY_CODEC, write_shard
from htrkit.document.page import MODEL_SOURCES, Page
from htrkit.imaging.decoding import is_blank
from htrkit.provenance.recording import record_labels
from htrkit.readers.discovery import name_line_images, scan_sources
from htrkit.readers.file_index import FileIndex, make_no_usable_lines_error
from htrkit.readers.line_images import batch_records, read_line_images
from htrkit.readers.parquet import load_embedded_images
from htrkit.readers.records import MAX_LINE_CHARACTERS, LineRecord, ScanResult
from htrkit.readers.splits import assign_splits_by_page

_LINES_PER_SHARD = 4096
_TEXT_SOURCE_LABELS = {
    "person": "written by people",
    "checked": "checked",
    "htrkit": "model-labelled by htrkit",
    "other_model": "model-labelled by other tools",
    "": "without text",
}


def import_lines(
    sources: Paths,
    *,
    images: StrPath | None = None,
    splits: StrPath | None = None,
    encoding: str = "utf-8",
    language: str = "",
    checked: str | Iterable[str] = (),
    output: StrPath | None = None,
    force: bool = False,
    update: bool = False,
) -> DatasetSummary:
    """Store the lines in `sources` (directories, zip archives or files). Invalid items are listed in `skipped`.

    Model-labelled lines get no label, except on the pages whose names match `checked`, now or in an earlier call.
    With `update` or `checked`, a dataset that was imported from the same paths is replaced if they have changed.
    """
    source_paths, patterns = to_paths(sources), to_unique_list(checked)
    if not source_paths:
        raise UserError("nothing to import; specify a directory or a zip archive")
    output_directory = Path(output or DATA_ROOT / _derive_dataset_name(source_paths))
    input_paths = [*source_paths, *to_paths(images), *to_paths(splits)]
    image_index, split_directory = FileIndex(Path(images)) if images else None, Path(splits) if splits else None
    scan = scan_sources(source_paths, image_index, split_directory, encoding, patterns)
    has_hash_splits = not any(record.split for record in scan.records)
    records = name_line_images(_filter_records(assign_splits_by_page(scan.records), scan))
    settings = {"source files": _compute_fingerprint(records), "language": language}
    source_key = _compute_source_key(input_paths, language)

    with lock_directory(output_directory, input_paths):
        is_update = (update or bool(patterns)) and _read_source_key(output_directory) == source_key
        validate_output_directory(output_directory, settings, force or is_update)
        _record_labels(scan.pages, is_required=bool(patterns))
        if not force and _is_current_dataset(output_directory, settings):
            log_message(f"{output_directory}: already imported")
        else:
            with create_staging_directory(output_directory) as staging_directory:
                shard_names = _write_shards(_load_lines(records, language, scan), staging_directory)
                if not shard_names:
                    raise make_no_usable_lines_error(source_paths[0], scan.skipped)
                clear_dataset(output_directory)
                manifest = Manifest(settings, shard_names, scan.skipped, (1, 1), source_key, has_hash_splits)
                manifest.write(output_directory)
                for name in shard_names:
                    move_output(staging_directory / name, output_directory / name)
    _log_text_sources(records)
    return Dataset(output_directory).summarize()


def open_or_import_datasets(
    sources: list[Path], force: bool = False, checked: str | Iterable[str] = ()
) -> list[Dataset]:
    """Open the datasets among `sources`, and import the remaining sources into one additional dataset.

    That dataset is updated when its sources change. One of the same name from other sources is kept, unless `force`.
    """
    if not sources:
        raise UserError("no lines given; specify a dataset, or a directory or zip archive of pages or line images")
    import_paths = [source for source in sources if not find_manifests(source)]
    dataset_paths, patterns = [source for source in sources if source not in import_paths], to_unique_list(checked)
    if patterns and not import_paths:
        raise UserError(f"--checked {patterns[0]}: {sources[0]} is a dataset; pass the ALTO or PAGE export instead")
    if import_paths:
        source_key, name = _compute_source_key(import_paths, ""), _derive_dataset_name(import_paths)
        directory = DATA_ROOT / name
        try:
            summary = import_lines(import_paths, checked=patterns, output=directory, force=force, update=True)
        except SettingsMismatchError:
            directory = DATA_ROOT / f"{name}-{source_key[:8]}"
            summary = import_lines(import_paths, checked=patterns, output=directory, update=True)
        log_message(f"Imported {format_count(summary.lines, 'line')} into {summary.path}")
        if summary.skipped:
            log_message(f"  Skipped {len(summary.skipped):,}; `htrkit inspect {summary.path}` lists them")
        dataset_paths.append(summary.path)
    return list(map(Dataset, dataset_paths))


def _write_shards(lines: Iterator[Line], directory: Path) -> list[str]:
    shard_names: list[str] = []
    for first_line in lines:
        shard_names.append(f"shard-{len(shard_names):06}.h5")
        write_shard(directory / shard_names[-1], chain([first_line], islice(lines, _LINES_PER_SHARD - 1)), GRAY_CODEC)
    return shard_names


def _record_labels(pages: list[Page], is_required: bool) -> None:
    """A read-only working directory does not prevent an import, unless `--checked` must be remembered."""
    try:
        for page in pages:
            record_labels(page)
    except UserError:
        if is_required:
            raise


def _log_text_sources(records: list[LineRecord]) -> None:
    counts = Counter(
        record.text_source if record.text or record.text_source in MODEL_SOURCES else "" for record in records
    )
    if counts.keys() <= {"person", ""}:
        return
    log_message("  " + ", ".join(f"{counts[source]:,} {label}" for source, label in _TEXT_SOURCE_LABELS.items()))
    if page_name := next((record.page for record in records if record.text_source in MODEL_SOURCES), None):
        log_message(
            "  Model-labelled lines are not labels or references, even where they are right. Once you have checked "
            f"a whole page, add --checked PAGE, such as --checked {shlex.quote(page_name)}; it is remembered."
        )


def _compute_source_key(input_paths: list[Path], language: str) -> str:
    """The paths are relative, so that the working directory can be moved."""
    names = []
    for path in input_paths:
        try:
            names.append(os.path.relpath(path))
        except ValueError:  # on another drive
            names.append(str(path.resolve()))
    return hashlib.sha256(ascii((names, language)).encode()).hexdigest()[:16]


def _read_source_key(directory: Path) -> str | None:
    try:
        return next((read_manifest(path).source_key for path in find_manifests(directory)), None)
    except UserError:
        return None


def _derive_dataset_name(source_paths: list[Path]) -> str:
    """Join the names of the source directories and archives. Any other file contributes its directory's name."""
    containers = (path.parent if path.is_file() and path.suffix.lower() != ".zip" else path for path in source_paths)
    return make_file_name("+".join(dict.fromkeys(path.resolve().name.removesuffix(".zip") for path in containers)))


def _is_current_dataset(directory: Path, settings: dict[str, str]) -> bool:
    try:
        Dataset(directory)
    except UserError:
        return False
    return all(read_manifest(path).settings == settings for path in list_manifests(directory))


def _filter_records(records: list[LineRecord], scan: ScanResult) -> list[LineRecord]:
    """Drop overlong texts and duplicates. A line listed in two splits stays in the held-out one, to prevent leakage."""
    accepted: dict[tuple[str, bytes], LineRecord] = {}
    for record in sorted(records, key=lambda record: -SPLITS.index(record.split)):
        if len(record.text or "") > MAX_LINE_CHARACTERS:
            scan.add_skipped(record.description, f"the text exceeds the limit of {MAX_LINE_CHARACTERS:,} characters")
            continue
        first_record = accepted.setdefault((os.path.realpath(record.image_path), _encode_geometry(record)), record)
        if first_record is not record:
            scan.add_skipped(record.description, f"listed again in {record.split}; kept in {first_record.split}")
    return sorted(accepted.values(), key=lambda record: SPLITS.index(record.split))


def _encode_geometry(record: LineRecord) -> bytes:
    """Return a key that identifies the line within its image file."""
    frame = b"" if record.frame_index is None else b"%d " % record.frame_index
    if not record.geometry:
        return frame
    return frame + (record.geometry.polygon.tobytes() + record.geometry.baseline.tobytes() or record.id.encode())


def _compute_fingerprint(records: list[LineRecord]) -> str:
    digest = hashlib.sha256()
    for record in records:
        try:
            size_and_mtime = "{} {}".format(*get_file_signature(record.image_path))
        except OSError:
            size_and_mtime = "missing"
        digest.update(repr((record.origin, record.text, record.split, size_and_mtime)).encode())
        digest.update(_encode_geometry(record))
        if record.text_source != "person":
            digest.update(record.text_source.encode())
    return digest.hexdigest()[:16]


def _load_lines(records: list[LineRecord], language: str, scan: ScanResult) -> Iterator[Line]:
    used_ids: set[str] = set()
    with track_progress("import") as update_progress:
        for decoded, skipped in map_with_prefetch(read_line_images, batch_records(load_embedded_images(records))):
            scan.skipped += skipped
            update_progress(len(used_ids) / len(records), format_count(len(used_ids), "line"))
            for record, pixels in decoded:
                if record.geometry and record.text and is_blank(pixels):
                    scan.add_skipped(record.description, "has a text, but its polygon is blank; check the page's image")
                    continue
                line_id = record.id if record.id not in used_ids else f"{record.id}~{len(used_ids)}"
                used_ids.add(line_id)
                yield Line(
                    line_id,
                    pixels,
                    record.text,
                    record.split,
                    language,
                    record.page,
                    record.origin,
                    record.line_number,
                    record.text_source,
                )

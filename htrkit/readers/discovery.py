"""Detect the kind of data in an input source, and list its lines."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from htrkit.core.archives import is_file, read_bytes
from htrkit.core.console import log_message
from htrkit.core.formatting import format_count
from htrkit.document.page import Page
from htrkit.readers.benchmark_corpora import BenchmarkCorpus, CorpusFiles, read_benchmark_corpus
from htrkit.readers.checked_pages import mark_checked_pages
from htrkit.readers.file_index import FileIndex, normalize_name
from htrkit.readers.naming import make_unique_names
from htrkit.readers.pages import PageFile, build_line_records, disambiguate_page_names, find_page_files, read_page
from htrkit.readers.parquet import read_parquet
from htrkit.readers.records import LineRecord, ScanResult, read_text
from htrkit.readers.splits import apply_split_lists, parse_page_name, parse_split_name, remove_variant_suffix
from htrkit.readers.tables import has_image_names, read_table
from htrkit.text.normalization import normalize_text

NO_SEGMENTATION_REASON = "no usable ALTO or PAGE file refers to it"

_TEXT_SUFFIXES = (".txt", ".gt.txt")  # in order of increasing precedence


def scan_sources(
    sources: list[Path], image_index: FileIndex | None, split_directory: Path | None, encoding: str, checked: list[str]
) -> ScanResult:
    """List the lines of `sources`. The model-labelled lines of the pages that match `checked` become labels."""
    file_indexes, scan = [FileIndex(source) for source in sources], ScanResult()
    corpora = [read_benchmark_corpus(CorpusFiles(index, image_index or index, encoding)) for index in file_indexes]
    page_scans = [
        ([], False) if corpus else find_page_files(index, image_index, scan, make_names_unique=False)
        for index, corpus in zip(file_indexes, corpora, strict=True)
    ]
    page_files = disambiguate_page_names([file for files, _ in page_scans for file in files])
    scan.pages = mark_checked_pages(list(map(read_page, page_files)), checked)
    remaining_pages = iter(scan.pages)
    for source, file_index, corpus, (files, has_segmentation) in zip(
        sources, file_indexes, corpora, page_scans, strict=True
    ):
        contents = _SourceContents(
            source, file_index, corpus, list(islice(remaining_pages, len(files))), has_segmentation
        )
        scan.extend(_scan_source(contents, image_index, split_directory, encoding, len(sources) > 1))
    return scan


def name_line_images(records: list[LineRecord]) -> list[LineRecord]:
    """Make the ids of line images unique, as `transcribe` does. Splits are assigned first, from the plain names."""
    paths = list(dict.fromkeys(record.image_path for record in records if _is_line_image(record)))
    names = dict(zip(paths, make_unique_names(paths), strict=True))
    return [replace(record, id=names[record.image_path]) if _is_line_image(record) else record for record in records]


def _is_line_image(record: LineRecord) -> bool:
    return record.geometry is None and record.frame_index is None and record.id == record.image_path.stem


@dataclass(frozen=True)
class _SourceContents:
    path: Path
    file_index: FileIndex
    corpus: BenchmarkCorpus | None
    pages: list[Page]
    has_segmentation: bool  # also if no ALTO or PAGE file is usable


def _scan_source(
    contents: _SourceContents,
    image_index: FileIndex | None,
    split_directory: Path | None,
    encoding: str,
    split_by_root_name: bool,
) -> ScanResult:
    """Read a source as a benchmark corpus, or else as a collection of pages, tables and line images.

    A directory named train, val or test assigns that split to all files under it. The name of the source itself
    counts only if `split_by_root_name` is set.
    """
    source, file_index = contents.path, contents.file_index
    if corpus := contents.corpus:
        description, scan, split_directory = corpus.name, corpus.scan, split_directory or corpus.split_directory
        if not split_directory and not any(record.split for record in scan.records):
            description += ", without its split lists (see --splits)"
    else:
        scan, file_counts = ScanResult(), Counter[str]()
        base_directory = file_index.root.parent if split_by_root_name else file_index.root
        for kind, path, records in _scan_files(contents, image_index, encoding, scan):
            directory_names = reversed(path.parent.relative_to(base_directory).parts)
            split = next(filter(None, map(parse_split_name, directory_names)), "")
            scan.records += [replace(record, split=record.split or split) for record in records]
            file_counts[kind] += 1
        description = " and ".join(format_count(count, kind) for kind, count in file_counts.items())
    if split_directory:
        scan = apply_split_lists(scan, split_directory, encoding)
        description += f", split by the lists in {split_directory.name}"
    if scan.records:
        log_message(f"{source.name or source}: {format_count(len(scan.records), 'line')} from {description}")
    return scan


def find_standalone_images(file_index: FileIndex, page_files: Sequence[PageFile | Page]) -> list[Path]:
    """Return the indexed images that none of `page_files` refers to."""
    page_images = {os.path.realpath(file.image_path) for file in page_files}
    return [path for path in file_index.images if not page_images or os.path.realpath(path) not in page_images]


def _scan_files(
    contents: _SourceContents, image_index: FileIndex | None, encoding: str, scan: ScanResult
) -> Iterator[tuple[str, Path, list[LineRecord]]]:
    """Yield (kind, path, records) for each file that contributes lines. Add unusable files to `scan.skipped`."""
    file_index, pages, has_segmentation = contents.file_index, contents.pages, contents.has_segmentation
    for page in pages:
        yield "segmented page", page.source_path or page.image_path, build_line_records(page)

    page_images, table_images = {os.path.realpath(page.image_path) for page in pages}, set[str]()
    for path in file_index.find_by_suffix(".parquet"):
        parquet_scan = read_parquet(path)
        scan.skipped += parquet_scan.skipped
        if parquet_scan.records:
            yield "Parquet file", path, parquet_scan.records

    table_paths = _select_tables(file_index, has_segmentation, scan)
    for table_path in table_paths:
        table_scan = read_table(table_path, image_index.root if image_index else None, encoding)
        records = [
            record
            for record in table_scan.records
            if not page_images or os.path.realpath(record.image_path) not in page_images
        ]
        if records:
            scan.skipped += table_scan.skipped
            table_images |= {os.path.realpath(record.image_path) for record in records}
            yield "table", table_path, records
        else:
            scan.add_skipped(table_path, table_scan.skipped[0].reason if table_scan.skipped else "lists no line image")

    for record in _scan_line_images(file_index, pages, table_images, has_segmentation, encoding, scan):
        yield "line image", record.image_path, [record]
    reported_paths = {item.source for item in scan.skipped} | set(map(str, table_paths))
    for path in _find_label_files(file_index, find_standalone_images(file_index, pages)):
        if str(path) not in reported_paths:
            scan.add_skipped(path, "looks like labels, but is not used; save it as a TSV of image file name and text")


def _find_label_files(file_index: FileIndex, images: list[Path]) -> Iterator[Path]:
    """Yield the files, other than sidecar texts and split lists, whose first 64 KiB name several of `images`."""
    if not images:
        return
    yield from file_index.find_by_suffix(".xlsx", ".xls", ".ods")
    names, stems = {path.name for path in images}, {path.stem for path in images}
    for path in [*file_index.find_by_suffix(".tsv", ".csv", ".json", ".jsonl"), *_find_other_texts(file_index)]:
        with suppress(OSError):
            prefix = read_bytes(path, 1 << 16).replace(b"\0", b"").decode(errors="replace")
            keys = re.findall(r'(?m)(?:^|")([^\s",;|]+)(?:"|[ \t,;|]+\S)', prefix)
            mentions = names.intersection(re.split(r'[\s",;|/\\]+', prefix)) if keys else set()
            if len(mentions | stems.intersection(keys)) >= min(2, len(stems)):
                yield path


def _find_other_texts(file_index: FileIndex) -> list[Path]:
    """Return the text files that are not named after an image."""
    names = {
        normalize_name(name) for path in file_index.images for name in (path.name, remove_variant_suffix(path.stem))
    }
    paths = file_index.find_by_suffix(".txt")
    return [path for path in paths if normalize_name(path.stem) not in names and not path.stem.endswith(".gt")]


def _scan_line_images(
    file_index: FileIndex,
    pages: list[Page],
    table_images: set[str],
    has_segmentation: bool,
    encoding: str,
    scan: ScanResult,
) -> Iterator[LineRecord]:
    """Yield a record for each standalone image outside `table_images`, with the text of its sidecar file, if any."""
    text_paths = {
        normalize_name(str(path)[: -len(suffix)]): path
        for suffix in _TEXT_SUFFIXES
        for path in file_index.find_by_suffix(suffix)
    }
    unused_text_paths = set(file_index.find_by_suffix(_TEXT_SUFFIXES[-1]))
    unlisted_count = 0
    image_paths = find_standalone_images(file_index, pages)
    variants = {  # the last image of a line wins, so a grayscale image is preferred to a binarized one
        path.with_name(remove_variant_suffix(path.stem)): path
        for path in sorted(image_paths, key=lambda path: not path.stem.endswith(".bin"))
    }
    for image_path in image_paths:
        stem_path, line_path = image_path.with_suffix(""), image_path.with_name(remove_variant_suffix(image_path.stem))
        candidates = (stem_path, image_path, line_path)
        base_path = next((path for path in candidates if normalize_name(str(path)) in text_paths), None)
        text_path = text_paths[normalize_name(str(base_path))] if base_path else None
        unused_text_paths.discard(text_path)
        if table_images and (not text_path or os.path.realpath(image_path) in table_images):
            unlisted_count += os.path.realpath(image_path) not in table_images
        elif has_segmentation and not text_path:
            scan.add_skipped(image_path, NO_SEGMENTATION_REASON)
        elif variants[line_path] != image_path and (
            base_path == line_path or (not text_path and line_path != stem_path)
        ):
            scan.add_skipped(image_path, f"another image of the line {variants[line_path].name}, which is used instead")
        elif text_path and not is_file(text_path):
            scan.add_skipped(text_path, "cannot be read")
        else:
            text = normalize_text(read_text(text_path, encoding)) if text_path else ""
            origin = image_path.relative_to(file_index.root).as_posix()
            page_name = parse_page_name(line_path.name)
            yield LineRecord(image_path.stem, image_path, text or None, origin, page=page_name)
    if unlisted_count:
        scan.add_skipped(
            file_index.root,
            f"{format_count(unlisted_count, 'image')} not listed in any table; import the directory "
            "to add unlabeled images",
        )
    for path in sorted(unused_text_paths):
        scan.add_skipped(path, "no image with a matching name")


def _select_tables(file_index: FileIndex, has_segmentation: bool, scan: ScanResult) -> list[Path]:
    """Prefer tables named after splits. In an export of segmented pages, any other table is metadata."""
    tables = file_index.find_by_suffix(".tsv", ".csv")
    tables += [
        path
        for path in (*file_index.find_by_suffix(".jsonl"), *_find_other_texts(file_index))
        if len(file_index.files) == 1 or has_image_names(path, b'"' if path.suffix == ".jsonl" else rb"(?:\t| +\S)")
    ]
    split_tables = [path for path in tables if parse_split_name(path.stem) and has_image_names(path)]
    for path in tables if split_tables else []:
        if path not in split_tables and has_image_names(path):
            scan.add_skipped(path, "the tables named after splits take precedence; import it as a separate source")
    return split_tables or ([] if has_segmentation else tables)

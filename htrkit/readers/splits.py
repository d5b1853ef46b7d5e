"""Assign lines to splits, from split lists or from a hash of the page name."""

import hashlib
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from htrkit.core.archives import list_directory
from htrkit.core.errors import UserError
from htrkit.imaging.decoding import IMAGE_SUFFIXES
from htrkit.readers.file_index import normalize_name
from htrkit.readers.records import LineRecord, ScanResult, read_text

_SPLIT_NAME_PATTERN = re.compile(
    r"(?:(train)(?:ing)?|(val)(?:id|idation)?|(dev)|(test)(?:ing)?)[-_]?(?:set|lines)?\d?", re.IGNORECASE
)
_LIST_SUFFIXES = (".txt", ".lst", ".uttlist")
_NUMBERED_LINE_PATTERN = re.compile(r"(.+)[-_.]l?\d+")
_MAX_LINES_PER_PAGE = 300  # a prefix with more line images, as in line_0001, is not a page name
_SPLIT_BY_HASH_BUCKET = ("test", "val", *["train"] * 8)


def parse_split_name(name: str) -> str:
    """Return the split that a file or directory name such as `validationset1` denotes, or ""."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name)
    return match[match.lastindex or 0].lower().replace("dev", "val") if match else ""


def parse_page_name(line_name: str) -> str:
    """Return the prefix before the line number (`p012` for `p012_003`), or ""."""
    return match[1] if (match := _NUMBERED_LINE_PATTERN.fullmatch(line_name)) else ""


def remove_variant_suffix(stem: str) -> str:
    """Return the line's name for `x.bin` or `x.nrm`, the stems of a line's binarized and grayscale images."""
    return re.sub(r"\.(?:bin|nrm|raw)$", "", stem)


def is_split_list(path: Path) -> bool:
    return path.suffix.lower() in _LIST_SUFFIXES and bool(parse_split_name(path.stem))


def apply_split_lists(scan: ScanResult, directory: Path, encoding: str) -> ScanResult:
    """Assign splits from the lists of line ids, page ids or file names in `directory`. Skip unlisted lines."""
    list_paths = [directory / name for name in list_directory(directory)[1] if is_split_list(Path(name))]
    if not list_paths:
        raise UserError(
            f"{directory}: contains no split lists; pass --splits a directory with train.txt, val.txt and test.txt"
        )
    split_by_name = {}
    # Held-out lists are applied last, so they take precedence.
    for path in sorted(list_paths, key=lambda path: -_SPLIT_BY_HASH_BUCKET.index(parse_split_name(path.stem))):
        for row in filter(None, map(str.strip, read_text(path, encoding).split("\n"))):
            listed_path = PureWindowsPath(row)
            has_known_suffix = listed_path.suffix.lower() in (".xml", *IMAGE_SUFFIXES)
            names = [listed_path.name, listed_path.stem] if has_known_suffix else [listed_path.name]
            split_by_name.update(dict.fromkeys(map(normalize_name, names), parse_split_name(path.stem)))
    result = ScanResult(skipped=scan.skipped, pages=scan.pages)
    for record in scan.records:
        if split := split_by_name.get(normalize_name(record.id)) or split_by_name.get(normalize_name(record.page)):
            result.records.append(replace(record, split=split))
        else:
            result.add_skipped(record.id, f"not in any split list in {directory.name}")
    return result


def assign_splits_by_page(records: list[LineRecord]) -> list[LineRecord]:
    """Split the unassigned records 80/10/10 by a hash of their page, which is stable when pages are added.

    If that leaves the train split without transcriptions, all unassigned records go to the train split.
    """
    line_counts = Counter(record.page for record in records)

    def hash_to_split(record: LineRecord) -> str:
        has_page = record.page and line_counts[record.page] <= _MAX_LINES_PER_PAGE
        key = record.page if has_page else remove_variant_suffix(record.id)
        if record.geometry:
            key = record.image_path.stem + (f"_{record.frame_index + 1:04}" if record.frame_index is not None else "")
        digest = hashlib.sha256(os.fsencode(normalize_name(key))).digest()
        return _SPLIT_BY_HASH_BUCKET[int.from_bytes(digest[:8]) % len(_SPLIT_BY_HASH_BUCKET)]

    splits = [record.split or hash_to_split(record) for record in records]
    if not any(record.text and split == "train" for record, split in zip(records, splits, strict=True)):
        splits = [record.split or "train" for record in records]
    return [replace(record, split=split) for record, split in zip(records, splits, strict=True)]

"""Read a TSV, CSV, space-separated or JSON Lines table in which each row has an image path and a transcription."""

import json
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

from htrkit.core.archives import is_file, read_bytes
from htrkit.core.errors import UserError
from htrkit.imaging.decoding import IMAGE_SUFFIXES
from htrkit.readers.records import LineRecord, ScanResult, read_text
from htrkit.readers.splits import parse_page_name, parse_split_name
from htrkit.readers.table_rows import split_rows
from htrkit.text.normalization import normalize_text

_TEXT_COLUMN_NAMES = ("text", "transcription", "transcript", "label", "sentence", "gt", "ground_truth", "caption")
_METADATA_COLUMN_NAMES = ("id", "page", "split", "language")
_IMAGE_SUFFIX_REGEX = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_DELIMITER_AFTER_IMAGE = re.compile(rf'{_IMAGE_SUFFIX_REGEX}"? *([,;])', re.IGNORECASE)
_DELIMITER_BEFORE_IMAGE = re.compile(rf'([,;])[^,;\t\n]*{_IMAGE_SUFFIX_REGEX}"? *$', re.IGNORECASE | re.MULTILINE)
_SPACE_SEPARATED_ROW = re.compile(rf"^([^\t\n]*?{_IMAGE_SUFFIX_REGEX}) +(?![ ,;])(.*)$", re.IGNORECASE | re.MULTILINE)


def read_table(table_path: Path, image_directory: Path | None, encoding: str) -> ScanResult:
    """Read one record per row. The split comes from a `split` column, or else from the file name."""
    rows, scan = _read_rows(table_path, encoding), ScanResult()
    first_data_index = next((index for index, (_, cells) in enumerate(rows) if any(map(_is_image_name, cells))), 0)
    header = [cell.strip(' "').lower() for cell in rows[first_data_index - 1][1]] if first_data_index else []
    text_columns = [column for column, name in enumerate(header) if name in _TEXT_COLUMN_NAMES]
    first_cells = rows[first_data_index][1] if rows else []
    image_column = next(
        (column for column, cell in enumerate(first_cells) if _is_image_name(cell) and column not in text_columns), 0
    )
    text_column = text_columns[0] if text_columns else int(not image_column)
    column_count = len(header) if text_columns else 2
    split_column = header.index("split") if "split" in header else None
    for index, (row_number, cells) in enumerate(rows):
        if index == first_data_index - 1 and len(header) > 1:
            continue
        source = f"{table_path}:{row_number}"
        image_name, text = (cells[column] if column < len(cells) else "" for column in (image_column, text_column))
        split_cell = "" if split_column is None else "".join(cells[split_column : split_column + 1]).strip()
        if not _is_image_name(image_name):
            scan.add_skipped(source, f"{image_name[:40]!r} is not an image file name")
        elif any(cell.strip() for cell in cells[column_count:]):
            scan.add_skipped(source, f"more than {column_count} columns; add a header with a column named 'text'")
        elif split_cell and not parse_split_name(split_cell):
            scan.add_skipped(source, f"the split {split_cell[:40]!r} is not train, val or test")
        else:
            origin = image_name.strip(' "').replace("\\", "/")
            path = _resolve_image_path(origin, table_path.parent, image_directory)
            split = parse_split_name(split_cell or table_path.stem)
            scan.records.append(
                LineRecord(path.stem, path, normalize_text(text) or None, origin, split, parse_page_name(path.stem))
            )
    return scan


def has_image_names(table_path: Path, followed_by: bytes = b"") -> bool:
    """Return whether the first 64 KiB contain an image file suffix. NUL bytes are ignored to support UTF-16."""
    prefix = read_bytes(table_path, 1 << 16).replace(b"\0", b"")
    return bool(re.search(_IMAGE_SUFFIX_REGEX.encode() + followed_by, prefix, re.IGNORECASE))


def _read_rows(table_path: Path, encoding: str) -> list[tuple[int, list[str]]]:
    """Return the non-empty rows with their 1-based row numbers."""
    content = read_text(table_path, encoding)
    delimiter_counts = Counter(_DELIMITER_AFTER_IMAGE.findall(content) or _DELIMITER_BEFORE_IMAGE.findall(content))
    if table_path.suffix.lower() == ".jsonl":
        return _read_json_rows(table_path, content)
    if len(_SPACE_SEPARATED_ROW.findall(content)) > max(delimiter_counts.total(), content.count("\t")):
        matches = ((row, _SPACE_SEPARATED_ROW.match(row)) for row in content.split("\n"))
        rows = [list(match.groups()) if match else [row] for row, match in matches]
    else:
        delimiter = delimiter_counts.most_common(1)[0][0] if delimiter_counts.total() > content.count("\t") else "\t"
        rows = split_rows(table_path, content, delimiter)
    return [(row_number, cells) for row_number, cells in enumerate(rows, 1) if "".join(cells).strip()]


def _read_json_rows(table_path: Path, content: str) -> list[tuple[int, list[str]]]:
    """Return a header, and the image name, text and split of each object."""
    objects: dict[int, dict[str, str]] = {}
    for row_number, row in enumerate(content.split("\n"), 1):
        try:
            items = json.loads(row).items() if row.strip() else ()
        except (ValueError, AttributeError, RecursionError):
            raise UserError(f"{table_path}:{row_number}: is not a JSON object; correct or remove the row") from None
        if strings := {key: str(value) for key, value in items if type(value) in (str, int)}:
            objects[row_number] = strings
    keys = list(dict.fromkeys(key for values in objects.values() for key in values))
    image_keys = (key for values in objects.values() for key in values if _is_image_name(values[key]))
    image_key = "file_name" if "file_name" in keys else next(image_keys, "")
    columns = (image_key, find_text_column(table_path, [key for key in keys if key != image_key]), "split")
    rows = [(row_number, [values.get(key, "") for key in columns]) for row_number, values in objects.items()]
    return [(0, ["file_name", "text", "split"]), *rows]


def find_text_column(path: Path, names: list[str]) -> str:
    """Return the column with a usual name for transcriptions, or else the only possible one, or "" if there is none."""
    candidates = [name for usual_name in _TEXT_COLUMN_NAMES for name in names if name.lower() == usual_name][:1]
    candidates = candidates or [name for name in names if name.lower() not in _METADATA_COLUMN_NAMES]
    if len(candidates) > 1:
        raise UserError(f"{path}: has the columns {', '.join(candidates)}; name the one with the transcriptions 'text'")
    return candidates[0] if candidates else ""


def _is_image_name(cell: str) -> bool:
    return cell.strip(' "').lower().endswith(IMAGE_SUFFIXES)


def _resolve_image_path(name: str, table_directory: Path, image_directory: Path | None) -> Path:
    """Return the first candidate path that exists. NFC and NFD are both tried, since macOS decomposes file names."""
    if image_directory is None:
        candidates = [table_directory / name, Path(os.path.normpath(table_directory / name))]  # a zip has no ".."
    else:
        candidates = [image_directory / name, image_directory / Path(name).name]
    variants = (Path(unicodedata.normalize(form, str(path))) for path in candidates for form in ("NFC", "NFD"))
    return next((path for paths in (candidates, variants) for path in paths if is_file(path)), candidates[0])

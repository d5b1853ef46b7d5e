"""Read Parquet files with an image column and a text column, as Hugging Face datasets have."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import Any

from htrkit.core.archives import open_file
from htrkit.core.errors import UserError
from htrkit.readers.records import LineRecord, ScanResult
from htrkit.readers.splits import parse_page_name, parse_split_name
from htrkit.readers.tables import find_text_column
from htrkit.text.normalization import normalize_text

_ROWS_PER_BATCH = 64


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_file(path) as file:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path}: is not a readable Parquet file ({error}); download it again") from error


def _find_image_column(schema: Any) -> tuple[str, list[str]]:
    """Return the name and the field names of the column of encoded images, preferring `image`; or ("", [])."""
    for column in sorted(schema, key=lambda column: column.name != "image"):
        field_names = [column.type.field(index).name for index in range(column.type.num_fields)]
        if "bytes" in field_names or str(column.type) in ("binary", "large_binary"):
            return column.name, field_names
    return "", []


def read_parquet(path: Path) -> ScanResult:
    """Read one record per row, without its image. The split comes from a `split` column, or else the file name."""
    scan = ScanResult()
    with _open_parquet(path) as file:
        schema = file.schema_arrow
        image_column, image_fields = _find_image_column(schema)
        if not image_column:
            scan.add_skipped(path, f"has no column of embedded images, only {', '.join(schema.names)}")
            return scan
        string_columns = [
            column.name for column in schema if "string" in str(column.type) and not column.type.num_fields
        ]
        text_column = find_text_column(path, string_columns)
        columns = [name for name in (text_column, "id", "page", "split") if name in schema.names]
        columns += [f"{image_column}.path"] * ("path" in image_fields)
        rows = file.read(columns, use_threads=False).to_pylist() if columns else [{}] * file.metadata.num_rows
    for index, row in enumerate(rows):
        image_stem = PureWindowsPath((row.get(image_column) or {}).get("path") or "").stem
        line_id = next(
            str(name) for name in (row.get("id"), image_stem, f"{path.stem}_{index}") if name not in (None, "")
        )
        page = parse_page_name(image_stem) if row.get("page") is None else str(row["page"])
        text, origin = normalize_text(row.get(text_column) or ""), f"{path.name}#{index}"
        if row.get("split") and not parse_split_name(str(row["split"])):
            scan.add_skipped(origin, f"the split {str(row['split'])[:40]!r} is not train, val or test")
            continue
        split = parse_split_name(row.get("split") or path.stem.partition("-")[0])
        scan.records.append(LineRecord(line_id, path, text or None, origin, split, page, frame_index=index))
    return scan


def load_embedded_images(records: Iterable[LineRecord]) -> Iterator[LineRecord]:
    """Set `image_bytes` in the records from Parquet files. Within a file and split, rows must be in ascending order."""
    for (path, _), group in groupby(records, lambda record: (record.image_path, record.split)):
        if path.suffix.lower() != ".parquet":
            yield from group
            continue
        with _open_parquet(path) as file:
            batches = file.iter_batches(
                _ROWS_PER_BATCH, columns=[_find_image_column(file.schema_arrow)[0]], use_threads=False
            )
            cells = enumerate(cell for batch in batches for cell in batch.column(0).to_pylist())
            for record in group:
                cell = next(cell for index, cell in cells if index == record.frame_index)
                yield replace(record, image_bytes=(cell["bytes"] if isinstance(cell, dict) else cell) or b"")

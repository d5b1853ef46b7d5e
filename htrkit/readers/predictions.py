"""Read any tool's predictions from a table of line id or image name, text and optional confidence."""

import math
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from htrkit.core.errors import UserError
from htrkit.imaging.decoding import IMAGE_SUFFIXES
from htrkit.readers.records import read_text
from htrkit.readers.table_rows import split_rows
from htrkit.text.normalization import normalize_text

Prediction = tuple[str, float | None]  # (text, confidence)

_DUPLICATE_SUFFIX_PATTERN = re.compile(r"~\d+$")  # `import` appends this to make a duplicate id unique


def read_predictions(path: Path, ids: Sequence[str], origins: Sequence[str], encoding: str) -> list[Prediction | None]:
    """Return the prediction for each line, matched by origin or id, or None where the table has no matching row."""
    rows = _read_rows(path, encoding)
    columns = _find_columns(rows[0] if rows else [])
    cells_by_key: dict[str, list[tuple[str, str]]] = {}
    for row in rows:
        name, text, confidence = (row[column] if column < len(row) else "" for column in columns)
        image_path = PureWindowsPath(name.strip())
        for key in {image_path.as_posix(), image_path.stem} if image_path.suffix.lower() in IMAGE_SUFFIXES else {name}:
            cells_by_key.setdefault(normalize_text(key), []).append((normalize_text(text), confidence.strip()))

    predictions: list[Prediction | None] = []
    for line_id, origin in zip(map(normalize_text, ids), map(normalize_text, origins), strict=True):
        base_id = _DUPLICATE_SUFFIX_PATTERN.sub("", line_id)
        candidates = cells_by_key.get(origin) or cells_by_key.get(line_id) or cells_by_key.get(base_id) or []
        if len({text for text, _ in candidates}) > 1:
            raise UserError(f"{path}: has different texts for the line {line_id}; keep one row per line")
        try:
            predictions.append((candidates[0][0], _parse_confidence(candidates[0][1])) if candidates else None)
        except ValueError:
            raise UserError(
                f"{path}: the row for {line_id} has {candidates[0][1][:40]!r} in the confidence column; "
                "save it as a TSV of id and text, or add a header that names the column to score 'prediction'"
            ) from None
    return predictions


def _read_rows(path: Path, encoding: str) -> list[list[str]]:
    content = read_text(path, encoding)
    match = re.search("\t" if "\t" in content else "[,;]", content)
    return [row for row in split_rows(path, content, match[0] if match else ",") if "".join(row).strip()]


def _find_columns(first_row: list[str]) -> tuple[int, int, int]:
    """Return the column indices of the id, the text and the confidence: (0, 1, 2) unless `first_row` is a header."""
    header = [cell.strip().lower() for cell in first_row]

    def find_column(names: Sequence[str], default: int) -> int:
        return next((header.index(name) for name in names if name in header), default)

    if (text_column := find_column(("prediction", "pred", "hypothesis", "hyp", "text"), -1)) < 0:
        return 0, 1, 2
    confidence_column = find_column(("confidence", "conf"), len(header))
    default_id_column = next(
        (column for column, name in enumerate(header) if name and column not in (text_column, confidence_column)), 0
    )
    return find_column(("id",), default_id_column), text_column, confidence_column


def _parse_confidence(cell: str) -> float | None:
    value = float(cell.replace(",", ".") or "nan")
    return value if math.isfinite(value) else None

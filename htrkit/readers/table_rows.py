"""Split the text of a table into cells."""

import csv
import io
import re
from pathlib import Path

from htrkit.core.errors import UserError
from htrkit.core.table_cells import unescape_cell

_QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*+"')
_MAJORITY_RATIO = 10


def split_rows(path: Path, content: str, delimiter: str) -> list[list[str]]:
    """Remove CSV quoting, which a TSV has only if a spreadsheet saved it, and undo `escape_cell`."""
    rows = [row.split(delimiter) for row in content.split("\n")]
    if delimiter != "\t" or ('"' in content and _has_csv_quoting(path, rows)):
        try:
            rows = list(csv.reader(io.StringIO(content), delimiter=delimiter, strict=True))
        except csv.Error as error:
            raise UserError(f"{path}: has unmatched quotes ({error}); save it as a TSV without quoting") from error
    return [list(map(unescape_cell, row)) for row in rows]


def _has_csv_quoting(path: Path, rows: list[list[str]]) -> bool:
    rows = [row for row in rows if len(row) > 1]
    if 2 * sum(
        all(not cell or _QUOTED_CELL_PATTERN.fullmatch(cell) for cell in row[:2]) and bool(row[0]) for row in rows
    ) > len(rows):
        return True  # the names are quoted too
    cells = [cell for row in rows for cell in row]
    enclosed = [cell for cell in cells if _QUOTED_CELL_PATTERN.fullmatch(cell)]
    doubled = [cell for cell in enclosed if '""' in cell[1:-1]]
    literal_count = sum('"' in cell for cell in cells) - len(enclosed)
    if doubled:
        if not literal_count or literal_count >= _MAJORITY_RATIO * len(doubled):
            return not literal_count
    # Some spreadsheets also quote every cell that has a comma.
    elif literal_count or not enclosed or any(("," in cell) != cell.startswith('"') for cell in cells):
        return False
    raise UserError(
        f"{path}: the outer quotation marks of {(doubled or enclosed)[0][:60]} can be text or a spreadsheet's quoting; "
        "save the table as CSV, where quoting is unambiguous"
    )

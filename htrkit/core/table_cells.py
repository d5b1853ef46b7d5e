"""Lossless escaping of text for table cells, so that neither a spreadsheet nor a terminal interprets it.

`unescape_cell` reverses only what `escape_cell` can produce, so it is safe to apply to other programs' tables.
"""

import re
from collections.abc import Iterable

_HEX_ESCAPE_BODY = r"x(?:[0189][0-9a-f]|7f|3d|5c)|u(?:202[89a-e]|206[6-9]|d[89a-f][0-9a-f]{2})"
_HEX_ESCAPE = re.compile(rf"\\({_HEX_ESCAPE_BODY})")
_UNSAFE_CHARACTER = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    rf"|\\(?={_HEX_ESCAPE_BODY})"  # a backslash that would be read as an escape
    r'|(?<=[,;])=|(?<=[,;]")='  # a formula, if the spreadsheet also splits cells at commas and semicolons
)
# A leading double quote would start a quoted cell, whose content can be a formula or span rows.
_FORMULA_PREFIX = re.compile(r"""'*\s*[=+\-@"＝＋－＠]""")


def escape_cell(text: str) -> str:
    """Write control characters as hexadecimal escapes, and prefix an apostrophe to a possible formula."""
    cell = _UNSAFE_CHARACTER.sub(_format_hex_escape, text)
    return f"'{cell}" if _FORMULA_PREFIX.match(cell) else cell


def unescape_cell(cell: str) -> str:
    """Return the text that `escape_cell` turned into `cell`."""
    if _FORMULA_PREFIX.match(cell):
        cell = cell.removeprefix("'")
    return _HEX_ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), cell)


def format_table_row(cells: Iterable[str]) -> str:
    """Return one TSV row of escaped `cells`, without a line terminator."""
    return "\t".join(map(escape_cell, cells))


def _format_hex_escape(match: re.Match[str]) -> str:
    code_point = ord(match[0])
    return f"\\x{code_point:02x}" if code_point < 0x100 else f"\\u{code_point:04x}"

"""Format tables as lines of plain text, at most 80 columns wide."""

import io
import textwrap

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable

from htrkit.core.console import escape_control_characters
from htrkit.reporting.report_builder import Report
from htrkit.reporting.table import Table

_LINE_WIDTH = 80
_MIN_NAME_WIDTH = 26  # a longer first column may be wrapped
_COLUMN_GAP = 2
_RANK_PREFIXES = ("", "[1] ", "[2] ")


def format_report(report: Report) -> list[str]:
    table_lines = [line for table in report.tables for line in (*format_table(table), "")]
    diagnostic_lines = [line for message in report.diagnostics for line in wrap_text(f"! {message}")]
    return table_lines + diagnostic_lines if diagnostic_lines else table_lines[:-1]


def wrap_text(text: str) -> list[str]:
    return textwrap.wrap(escape_control_characters(text), _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def format_table(table: Table) -> list[str]:
    """A table that is too wide is split into subtables that repeat its first column."""
    text_rows = [table.header]
    for heading, cells in table.iterate_rows():
        text_rows += [[heading, *[""] * (len(cells) - 1)]] if heading else []
        name, *values = (_RANK_PREFIXES[rank] + text for text, rank in cells)
        text_rows.append(["  " * bool(table.groups) + name, *values])
    name_column, *value_columns = (
        list(map(escape_control_characters, column)) for column in zip(*text_rows, strict=True)
    )
    console = Console(
        file=io.StringIO(), width=_LINE_WIDTH, color_system=None, markup=False, emoji=False, highlight=False
    )
    with console.capture() as capture:
        for column_group in _split_columns(value_columns, min(_MIN_NAME_WIDTH, max(map(cell_len, name_column)))):
            header, *rows = zip(name_column, *column_group, strict=True)
            columns = [Column(header[0], overflow="fold")]
            columns += [Column(title, justify="right", overflow="fold") for title in header[1:]]
            subtable = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for row in rows:
                subtable.add_row(*row)
            console.print(subtable)
    body = [line.rstrip() for line in capture.get().splitlines()]
    notes = [*table.notes, *["[1] The lowest CER. [2] The second lowest."] * table.has_ranks]
    return [*wrap_text(table.title), *body, *(line for note in notes for line in wrap_text(note))]


def _split_columns(columns: list[list[str]], name_width: int) -> list[list[list[str]]]:
    groups: list[list[list[str]]] = []
    free_width = 0
    for column in columns:
        width = max(map(cell_len, column)) + _COLUMN_GAP
        if width > free_width:
            groups.append([])
            free_width = _LINE_WIDTH - name_width
        groups[-1].append(column)
        free_width -= width
    return groups

"""The TSV and TXT output formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from htrkit.core.console import format_tsv_row
from htrkit.core.table_cells import format_table_row
from htrkit.document.line_group import LineGroup
from htrkit.document.page import Page, TextLine
from htrkit.writers.fragments import StoredFragment, write_strings


@dataclass(frozen=True)
class Transcription:
    id: str
    text: str
    confidence: float | None  # None if `text` is the line's existing transcription


def format_table(group: LineGroup) -> str:
    """Return a row of id, text and confidence for each recognized line."""
    return "".join(
        format_table_row([line_id, line.text or "", f"{line.confidence:.3f}"]) + "\n"
        for line_id, line in zip(group.ids, group.lines, strict=True)
        if line.confidence is not None
    )


def format_rows(group: LineGroup) -> str:
    """Return a row for every line, also for an unreadable one, and an empty row after a page."""
    return _format_lines(group.lines) + "\n" * (group.page is not None)


def format_rows_with_heading(group: LineGroup) -> str:
    if group.page is None:
        return format_rows(group)
    return f"=== {format_tsv_row([group.page.name])} ===\n{format_regions(group.page)}\n"


def format_regions(page: Page) -> str:
    """Return the lines in reading order, with an empty row between regions."""
    return "\n".join(_format_lines(region.lines) for region in page.regions)


def assemble(fragments: Sequence[StoredFragment], path: Path, note: str) -> None:
    write_strings(path, (fragment.read_text() for fragment in fragments))


def _format_lines(lines: Sequence[TextLine]) -> str:
    return "".join(format_tsv_row([line.text or ""]) + "\n" for line in lines)

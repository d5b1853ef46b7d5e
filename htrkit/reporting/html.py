"""Write a report as one self-contained HTML page, without external files or scripts."""

import base64
import io
import tempfile
from collections.abc import Iterator
from html import escape
from pathlib import Path

from PIL import Image

from htrkit.core.console import escape_control_characters
from htrkit.core.filesystem import write_text
from htrkit.core.formatting import format_count
from htrkit.reporting.csv_export import build_sources_table
from htrkit.reporting.line_samples import load_worst_lines
from htrkit.reporting.report_builder import Report
from htrkit.reporting.report_figures import write_report_figures
from htrkit.reporting.table import RANK_NOTE, Table, group_by

_PAGE_HEADER = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,"><title>htrkit report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; color: #222; }
h2 { margin-top: 3rem; border-bottom: 1px solid #ccc; } h3 { font-size: 1rem; margin: 2rem 0 .4rem; }
nav a { margin-right: 1rem; } img { max-width: 100%; } figure { margin: 2rem 0; } .scroll { overflow-x: auto; }
table { border-collapse: collapse; border-block: 2px solid #222; font-variant-numeric: tabular-nums; }
th { border-bottom: 1px solid #222; } tr:nth-child(odd) td { background: #f5f5f5; }
th, td { padding: .15rem .7rem; text-align: right; white-space: nowrap; } tr > :first-child { text-align: left; }
.note, figcaption { color: #555; font-size: .9rem; margin: .3rem 0; } pre { margin: 0 0 1rem; white-space: pre-wrap; }
pre, h3, p { overflow-wrap: anywhere; }
.group th { border: 0; font: italic 1em system-ui, sans-serif; padding-top: .5rem; }
</style>
<h1>htrkit report</h1>"""
_RANK_MARKUP = ("{}", "<b>{}</b>", "<u>{}</u>")
_MIME_SUBTYPES = {".svg": "svg+xml", ".png": "png"}


def write_html(path: Path, report: Report) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        figures = [
            f"<figure>{_render_image(figure.path.read_bytes(), figure.path.suffix, figure.caption)}"
            f"<figcaption>{_escape_html(figure.caption)}</figcaption></figure>"
            for figure in write_report_figures(report, Path(temporary_directory), ".svg")
        ]
    sections = {
        "Cautions": [f"<p>{_escape_html(message)}</p>" for message in report.diagnostics],
        "Tables": list(map(_render_table, report.tables)),
        "Figures": figures,
        "Mistakes": list(_render_worst_lines(report)),
        "Sources": [_render_table(build_sources_table(report))] if report.results else [],
    }
    links = "".join(f'<a href="#{name}">{name}</a>' for name, elements in sections.items() if elements)
    body = ["\n".join([f'<h2 id="{name}">{name}</h2>', *elements]) for name, elements in sections.items() if elements]
    write_text(path, "\n".join([_PAGE_HEADER, f"<nav>{links}</nav>", *body, "</html>\n"]))


def _escape_html(text: str) -> str:
    return escape(escape_control_characters(text))


def _render_image(data: bytes, suffix: str, alt_text: str) -> str:
    data_url = f"data:image/{_MIME_SUBTYPES[suffix]};base64,{base64.b64encode(data).decode()}"
    return f'<img alt="{_escape_html(alt_text)}" src="{data_url}">'


def _render_table(table: Table) -> str:
    rows = ["<tr>" + "".join(f"<th>{_escape_html(title)}</th>" for title in table.header) + "</tr>"]
    for heading, cells in table.iterate_rows():
        if heading:
            rows.append(f'<tr class="group"><th colspan="{len(cells)}">{_escape_html(heading)}</th></tr>')
        row = "".join(f"<td>{_RANK_MARKUP[rank].format(_escape_html(text))}</td>" for text, rank in cells)
        rows.append(f"<tr>{row}</tr>")
    notes = "".join(
        f'<p class="note">{_escape_html(note)}</p>' for note in [*table.notes, *[RANK_NOTE] * table.has_ranks]
    )
    content = "\n".join(rows)
    return f'<h3>{_escape_html(table.title)}</h3><div class="scroll"><table>{content}</table></div>{notes}'


def _render_worst_lines(report: Report) -> Iterator[str]:
    """Yield the HTML elements for the worst lines of the best model on each dataset."""
    for records in group_by(report.results, lambda record: (record.data_fingerprint, record.score.split)).values():
        best_record = min(records, key=lambda record: record.cer)
        title = (
            f"{best_record.dataset}: the worst lines of {best_record.run} "
            f"({best_record.score.head}, CER {best_record.cer:.1f})"
        )
        yield f"<h3>{_escape_html(title)}</h3>"
        for line, pixels in load_worst_lines(best_record):
            if pixels is not None:
                Image.fromarray(pixels).save(png_buffer := io.BytesIO(), "PNG")
                yield _render_image(png_buffer.getvalue(), ".png", line.id)
            comparison = f"{line.id}: {format_count(line.edits, 'edit')}\nis    {line.reference}\nread  {line.text}"
            yield f"<pre>{_escape_html(comparison)}</pre>"

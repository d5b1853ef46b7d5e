"""Write a report as a LaTeX document for pdflatex, with its figures in a sibling directory."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from htrkit.core.console import escape_control_characters
from htrkit.core.filesystem import write_text
from htrkit.core.output_ledger import require_replaceable
from htrkit.reporting.csv_export import build_sources_table
from htrkit.reporting.report_builder import Report
from htrkit.reporting.report_figures import write_report_figures
from htrkit.reporting.table import RANK_NOTE, Table

_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{lmodern,booktabs,graphicx}
\setlength{\parindent}{0pt}
\newcommand{\fittowidth}[1]{\sbox0{#1}\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi}
\begin{document}
\section*{htrkit report}"""
_ESCAPE_SEQUENCES = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: "{" + character + "}" for character in "[]*-`'<>,"},  # prevents ligatures and optional arguments
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "\n": " ",
    "–": "--",
    "†": r"\dag{}",
    "→": r"$\to$",
    "ρ": r"$\rho$",
    "Δ": r"$\Delta$",
    "…": r"\dots{}",
}
_RANK_COMMANDS = ("", r"\textbf", r"\underline")
_MAX_ROWS_PER_TABULAR = 40  # a tabular cannot break across pages


def write_latex(path: Path, report: Report, force: bool) -> None:
    is_safe_stem = re.fullmatch(r"[A-Za-z0-9_-]+", path.stem)
    figure_directory = path.with_name(f"{path.stem if is_safe_stem else zlib.crc32(ascii(path.stem).encode())}-figures")
    require_replaceable(figure_directory.glob("*.pdf"), force)
    figure_directory.mkdir(parents=True, exist_ok=True)
    blocks = [_PREAMBLE, *map(_escape_latex, report.diagnostics), *map(_render_table, report.tables)]
    for figure in write_report_figures(report, figure_directory, ".pdf"):
        relative_path = f"{figure_directory.name}/{figure.path.name}"
        image = rf"\includegraphics[width=\linewidth,height=.4\textheight,keepaspectratio]{{{relative_path}}}"
        blocks.append(_render_minipage(rf"\centering{image}\par {_escape_latex(figure.caption)}"))
    write_text(path, "\n\n".join([*blocks, _render_table(build_sources_table(report)), "\\end{document}\n"]))


def _escape_latex(text: str) -> str:
    """Escape special characters. Characters outside Latin-1 become U+XXXX, since pdflatex may not support them."""
    return "".join(
        _ESCAPE_SEQUENCES.get(character, character if ord(character) < 0x100 else f"U+{ord(character):04X}")
        for character in escape_control_characters(text)
    )


def _render_minipage(content: str) -> str:
    return f"\\bigskip\\begin{{minipage}}{{\\linewidth}}\n{content}\n\\end{{minipage}}"


def _render_table(table: Table) -> str:
    def render_row(cells: Iterable[tuple[str, int]]) -> str:
        return " & ".join(_RANK_COMMANDS[rank] + f"{{{_escape_latex(text)}}}" for text, rank in cells) + r" \\"

    rows = []
    for heading, cells in table.iterate_rows():
        rows += [rf"\multicolumn{{{len(cells)}}}{{l}}{{\textit{{{_escape_latex(heading)}}}}} \\"] if heading else []
        rows.append(render_row(cells))
    notes = [*table.notes, *[RANK_NOTE] * table.has_ranks]
    minipages = []
    for start in range(0, len(rows), _MAX_ROWS_PER_TABULAR):
        lines = [
            rf"\textbf{{{_escape_latex(table.title)}}}\par\smallskip",
            rf"\fittowidth{{\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}\toprule",
            render_row((title, 0) for title in table.header) + r" \midrule",
            *rows[start : start + _MAX_ROWS_PER_TABULAR],
            r"\bottomrule\end{tabular}}\par\smallskip",
            rf"\small {_escape_latex(' '.join(notes))}",
        ]
        minipages.append(_render_minipage("\n".join(lines)))
    return "\n\n".join(minipages)

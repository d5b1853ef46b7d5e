from pathlib import Path
from typing import Annotated

import typer

import htrkit
from htrkit.cli.output import ForceOption, JsonOption, print_result


def report(
    runs: Annotated[
        list[Path] | None, typer.Argument(help="Run directories, or their parent directories. [default: runs/]")
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write one self-contained page, with the figures.")] = None,
    latex: Annotated[Path | None, typer.Option(help="Write a .tex file and a directory of figures.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write one row per score, PCA probe and R²-gap.")] = None,
    figure: Annotated[Path | None, typer.Option(help="Plot CER against R²-gap, as .png, .pdf or .svg.")] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare runs: method by dataset, synthetic against real, label budgets and pixel PCA."""
    from htrkit.reporting.terminal import format_report

    result = htrkit.report(runs, html=html, latex=latex, csv=csv, figure=figure, force=force)
    output_messages = [f"Wrote {path}" for path in (html, latex, csv, figure) if path]
    print_result(result, as_json, format_report(result) + output_messages)

from pathlib import Path
from typing import Annotated

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.output import ForceOption, JsonOption, format_command, print_result
from htrkit.core.console import log_message
from htrkit.core.table_cells import format_table_row


def suggest(
    run: Annotated[Path, typer.Argument(help="The run of a recognizer.")],
    data: Annotated[Path, typer.Argument(help="A dataset, an export or scans, with untranscribed lines.")],
    lines: Annotated[int, typer.Option(help="Number of lines to suggest.")] = 50,
    check: Annotated[
        bool, typer.Option("--check", help="List the model-labelled lines with the most expected errors.")
    ] = False,
    sheet: Annotated[Path, typer.Option(help="Path of the PNG contact sheet.")] = Path("suggested.png"),
    device: options.Device = "auto",
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """List the lines to transcribe or check next: page, line id, predicted text, and line number on the page."""
    result = htrkit.suggest(run, data, lines=lines, check=check, sheet=sheet, device=device, force=force)
    if not as_json:
        for line in result.results:
            print(format_table_row((line.page, line.id, line.text, str(line.line_number or ""))))
    log_message(f"Wrote {sheet}")
    print_result(result, as_json, [], f"correct them, export again, and run {format_command('train', 'EXPORT')}")

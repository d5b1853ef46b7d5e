from pathlib import Path
from typing import Annotated, Any

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.import_lines import CheckedOption
from htrkit.cli.output import format_command


@options.add_training_options
def train(
    sources: Annotated[list[Path], typer.Argument(help="Datasets, exports (directories and zips), and scans.")],
    checked: CheckedOption = None,
    labels: Annotated[
        str | None, typer.Option(help="The label budget, including validation lines, such as 200. [default: all]")
    ] = None,
    text: Annotated[list[Path] | None, typer.Option(help="In-domain text: a file or directory. Repeatable.")] = None,
    fonts: Annotated[list[Path] | None, typer.Option(help="Fonts to render with. [default: the starter fonts]")] = None,
    encoder: Annotated[
        str | None,
        typer.Option(help="Start from this run, or crnn for random weights. [default: builtin for Latin script]"),
    ] = None,
    split: options.Split = "test",
    **training: Any,
) -> options.CommandOutput:
    """Train a recogniser on transcribed and untranscribed lines, or its next round after corrections."""
    result = htrkit.train(
        sources, checked=checked, labels=labels, text=text, fonts=fonts, encoder=encoder, split=split, **training
    )
    return result, format_command("transcribe", result.path, *sources)

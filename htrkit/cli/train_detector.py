from pathlib import Path
from typing import Annotated, Any

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.output import format_command


@options.add_training_options
def train_detector(
    pages: Annotated[list[Path], typer.Argument(help="Directories or zips of ALTO or PAGE files with baselines.")],
    init: Annotated[
        str | None, typer.Option(help="A detector's run, or random. [default: the built-in detector]")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="With --init random: tiny, small or base. [default: base on a GPU, else small]")
    ] = None,
    images: Annotated[Path | None, typer.Option(help="The directory of the page images.")] = None,
    **training: Any,
) -> options.CommandOutput:
    """Fine-tune the line detector on corrected pages. Run it again to resume."""
    result = htrkit.train_detector(pages, init=init, size=size, images=images, **training)
    return result, format_command("segment", "SCANS", "--model", result.path)

from pathlib import Path
from typing import Annotated, Any

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.output import format_command


@options.add_training_options
def pca(
    data: Annotated[Path, typer.Argument(help="A dataset. The sweep is skipped if it has no transcriptions.")],
    variance: Annotated[
        list[float] | None, typer.Option(help="A fraction of the variance. Repeatable. [default: the paper's seven]")
    ] = None,
    basis: Annotated[str, typer.Option(help="line, or strip as the control.")] = "line",
    encoder: Annotated[
        list[str] | None, typer.Option(help="An encoder, as for probe, whose R²-gap to measure. Repeatable.")
    ] = None,
    split: options.Split = "test",
    **training: Any,
) -> options.CommandOutput:
    """Test whether the signal is in the high-variance pixel directions.

    --steps and --minutes apply to each probe of the sweep.
    """
    result = htrkit.pca(data, variance=variance, basis=basis, encoders=encoder, split=split, **training)
    return result, format_command("report", *([result.path] if training["output"] else []))

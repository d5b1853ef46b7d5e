from pathlib import Path
from typing import Annotated

import typer

import htrkit
from htrkit.cli.output import ForceOption, JsonOption, print_result
from htrkit.core.formatting import format_count


def export(
    data: Annotated[Path, typer.Argument(help="A dataset.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The output directory.")],
    format: Annotated[str, typer.Option(help="png: images with a TSV per split. parquet: a file per split.")] = "png",
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a dataset as PNGs with train.tsv, val.tsv and test.tsv, or as Parquet."""
    result = htrkit.export(data, output, format=format, force=force)
    layout = "images with train.tsv, val.tsv and test.tsv" if format == "png" else "a Parquet file per split"
    print_result(result, as_json, [f"{result.path}: {format_count(result.lines, 'line')}, as {layout}"])

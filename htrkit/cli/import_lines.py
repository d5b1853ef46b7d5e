from pathlib import Path
from typing import Annotated

import typer

import htrkit
from htrkit.cli.output import ForceOption, JsonOption, describe_dataset, format_command, print_result

CheckedOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PAGE", help="A page whose model-labelled lines you have checked: a name or pattern. Repeatable."
    ),
]


def import_lines(
    sources: Annotated[list[Path], typer.Argument(help="Directories, zip archives or files.")],
    images: Annotated[Path | None, typer.Option(help="Image directory. [default: near the XML or table]")] = None,
    splits: Annotated[Path | None, typer.Option(help="Directory of id lists: train.txt, val.txt, test.txt.")] = None,
    encoding: Annotated[str, typer.Option(help="Text encoding of tables and text files.")] = "utf-8",
    language: Annotated[str, typer.Option("--lang", help="Language tag to store with each line.")] = "",
    checked: CheckedOption = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="[default: data/<source>]")] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Create a dataset from ALTO or PAGE files, line images, tables or a benchmark corpus."""
    summary = htrkit.import_lines(
        sources,
        images=images,
        splits=splits,
        encoding=encoding,
        language=language,
        checked=checked or (),
        output=output,
        force=force,
    )
    next_arguments = ("train",) if summary.labelled else ("pretrain", "mae")
    print_result(summary, as_json, describe_dataset(summary), format_command(*next_arguments, summary.path))

"""Argument parsing and output for `htrkit render`."""

from pathlib import Path
from typing import Annotated

import typer

import htrkit
from htrkit.cli.output import ForceOption, JsonOption, SeedOption, describe_dataset, format_command, print_result


def render(
    lang: Annotated[list[str], typer.Option(help="en, fr, de, es, it or all; any other code with --text. Repeatable.")],
    lines: Annotated[int, typer.Option(help="Total line count, divided equally among the languages.")] = 10_000,
    characters: Annotated[int, typer.Option(help="Typical line length, in characters.")] = 42,
    text: Annotated[
        list[Path] | None, typer.Option(help="A text file or directory. Default: the starter text.")
    ] = None,
    fonts: Annotated[
        list[Path] | None, typer.Option(help="A font file or directory. Default: starter and fetched fonts.")
    ] = None,
    family: Annotated[
        list[str] | None, typer.Option(help="Use only this font family, as named by `fonts list`. Repeatable.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Worker processes. Default: one per CPU core.")] = None,
    part: Annotated[str, typer.Option(metavar="I/N", help="Render only part I of N of the dataset.")] = "1/1",
    seed: SeedOption = 0,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Output dataset directory. Default: data/synthetic-LANG.")
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Render synthetic handwriting from fonts and text."""
    summary = htrkit.render(
        lang,
        lines=lines,
        characters=characters,
        text=text,
        fonts=fonts,
        family=family,
        workers=workers,
        part=part,
        seed=seed,
        output=output,
        force=force,
    )
    print_result(summary, as_json, describe_dataset(summary), format_command("pretrain", "mae", summary.path))

"""Argument parsing and output for `htrkit fonts`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import htrkit
from htrkit.cli.output import ForceOption, JsonOption, format_command, print_result
from htrkit.core.errors import SkippedItem
from htrkit.core.formatting import format_count

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List, check and fetch fonts to render with.")

FontPathsArgument = Annotated[
    list[Path] | None, typer.Argument(help="Font files or directories. Default: starter and fetched fonts.")
]


@app.command("list")
def list_fonts(paths: FontPathsArgument = None, as_json: JsonOption = False) -> None:
    """List the families that render would use."""
    report = htrkit.list_fonts(paths)
    file_counts = Counter(font.family for font in report.fonts)
    text_lines = [family + (f" ({count} files)" if count > 1 else "") for family, count in file_counts.items()]
    text_lines.append(f"Families: {len(file_counts):,}; files: {len(report.fonts):,}; skipped: {len(report.skipped):,}")
    print_result(report, as_json, text_lines, format_command("fonts", "check", *paths or [], "--sheet", "fonts.png"))


@app.command("check")
def check_fonts(
    paths: FontPathsArgument = None,
    sheet: Annotated[Path | None, typer.Option(help="Write a specimen of each usable font to this PNG.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the characters that each font renders correctly, and the reason for each skipped font."""
    report = htrkit.check_fonts(paths, sheet=sheet)
    text_lines = [
        f"{font.path}: renders {format_count(len(font.characters), 'character')}"
        + (font.lacks and f"; lacks {font.lacks}")
        for font in report.fonts
    ]
    text_lines += _describe_skipped_fonts(report.skipped) + ([f"Wrote {report.sheet}"] if report.sheet else [])
    print_result(report, as_json, text_lines, _format_render_command(paths or []) if report.fonts else "")


@app.command("fetch")
def fetch_fonts(
    source: Annotated[
        str | None, typer.Option("--from", metavar="URL", help="A git clone of google/fonts. Default: GitHub.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Output directory. Default: fonts/google.")
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Download the handwriting families of Google Fonts, with their licenses."""
    result = htrkit.fetch_fonts(source, output=output, force=force)
    text_lines = [
        f"{result.path}: {format_count(len(result.families), 'family', 'families')}",
        *_describe_skipped_fonts(result.skipped),
    ]
    print_result(result, as_json, text_lines, _format_render_command([output] if output else []))


def _describe_skipped_fonts(skipped: Sequence[SkippedItem]) -> list[str]:
    return [f"{item.source}: skipped: {item.reason}" for item in skipped]


def _format_render_command(paths: Sequence[Path]) -> str:
    return format_command(
        "render", "--lang", "fr", *(argument for path in paths for argument in ("--fonts", str(path)))
    )

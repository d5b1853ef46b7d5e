from pathlib import Path
from typing import Annotated

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.output import ForceOption, JsonOption, describe_skipped, format_command, print_result
from htrkit.core.formatting import format_count

_MAX_BLANK_PAGES_SHOWN = 20


def segment(
    sources: Annotated[list[Path], typer.Argument(help="Images, TIFFs, PDFs, or directories or zips of them.")],
    model: Annotated[
        Path | None, typer.Option(help="A run of `htrkit train-detector`. [default: the built-in detector]")
    ] = None,
    format: Annotated[str, typer.Option(help="alto or page.")] = "alto",
    overlay: Annotated[bool, typer.Option("--overlay", help="Also draw each page's segmentation over it.")] = False,
    workers: Annotated[int | None, typer.Option(help="Number of processes. [default: one per core]")] = None,
    device: options.Device = "auto",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The output directory. [default: segmented]")
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Find the lines of scans and PDFs, and write one ALTO or PAGE file per page. Run it again to resume."""
    result = htrkit.segment(
        sources, model=model, format=format, overlay=overlay, workers=workers, device=device, output=output, force=force
    )
    counts = [f"{result.path}: {format_count(result.pages, 'page')}"]
    counts += [f"{result.resumed:,} already done"] * (result.resumed > 0)
    counts += [f"{format_count(result.lines, 'line')} found"] * (result.resumed < result.pages)
    counts += [f"{format_count(result.rotated, 'page')} sideways or upside down"] * (result.rotated > 0)
    counts += [f"{format_count(len(result.blank), 'page')} without text"] * bool(result.blank)
    blank_lines = [f"  {item.source}: {item.reason}" for item in result.blank[:_MAX_BLANK_PAGES_SHOWN]]
    image_sources = [source if source.is_dir() or source.suffix == ".zip" else source.parent for source in sources]
    next_command = format_command("transcribe", "RUN", result.path, "--images", image_sources[0])
    print_result(result, as_json, [", ".join(counts), *blank_lines, *describe_skipped(result.skipped)], next_command)

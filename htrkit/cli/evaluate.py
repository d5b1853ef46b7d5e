from pathlib import Path
from typing import Annotated

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.evaluate_segmentation import is_segmentation, print_segmentation_scores
from htrkit.cli.import_lines import CheckedOption
from htrkit.cli.output import ForceOption, JsonOption, format_command, print_result


def evaluate(
    source: Annotated[Path, typer.Argument(help="A run, filled ALTO or PAGE files, or a TSV of id and text.")],
    data: Annotated[Path, typer.Argument(help="A dataset with transcriptions, or a directory or zip to import.")],
    split: Annotated[str | None, typer.Option(help="test, val, train or all. [default: held-out lines]")] = None,
    checked: CheckedOption = None,
    segmentation: Annotated[
        bool, typer.Option("--segmentation", help="Score the lines of ALTO or PAGE files instead of their text.")
    ] = False,
    sheet: Annotated[
        Path | None, typer.Option(help="Write a PNG contact sheet of the lines with the most errors.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="Text encoding of the TSV.")] = "utf-8",
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    kernels: options.Kernels = "auto",
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Score a recognizer or any tool's predictions, and analyze the errors.

    For a segmentation, SOURCE is `detector`, a detector's run, or ALTO or PAGE files without text, and DATA the
    reference pages.
    """
    from htrkit.readers.page_predictions import has_page_text

    if segmentation or (is_segmentation(source) and not (source.exists() and has_page_text(source))):
        print_segmentation_scores(source, data, split, device, as_json)
        return
    from htrkit.reporting.run_summary import format_evaluation_summary

    result = htrkit.evaluate(
        source,
        data,
        split=split,
        checked=checked,
        sheet=sheet,
        encoding=encoding,
        device=device,
        precision=precision,
        kernels=kernels,
        force=force,
    )
    text_lines = format_evaluation_summary(result) + ([f"Wrote {sheet}"] if sheet else [])
    next_command = format_command(
        "evaluate", source, data, *(("--split", split) if split else ()), "--sheet", "worst.png"
    )
    print_result(result, as_json, text_lines, "" if sheet else next_command)

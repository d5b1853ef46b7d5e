from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import htrkit
from htrkit.cli.output import ForceOption, JsonOption, describe_dataset, print_result

if TYPE_CHECKING:
    from htrkit.commands.weights_summary import WeightsSummary

_NGRAM_DESCRIPTIONS = {
    "embedded": "Contains n-grams, from which its training text can be recovered.",
    "separate": "Contains no n-grams. Those beside it disclose their text, so share this file alone.",
    "none": "Contains no n-grams.",
}


def inspect(
    path: Annotated[Path, typer.Argument(help="A dataset, a run or a weights file.")],
    sheet: Annotated[
        Path | None, typer.Option(help="Write a PNG contact sheet of its lines or reconstructions.")
    ] = None,
    augment: Annotated[bool, typer.Option("--augment", help="Show each line with augmented views of it.")] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Summarize a dataset, a run or a weights file."""
    from htrkit.commands.weights_summary import WeightsSummary
    from htrkit.data.dataset import DatasetSummary
    from htrkit.reporting.run_summary import format_run_summary

    result = htrkit.inspect(path, sheet=sheet, augment=augment, force=force)
    if isinstance(result, WeightsSummary):
        text_lines = _describe_weights(result)
    else:
        text_lines = describe_dataset(result) if isinstance(result, DatasetSummary) else format_run_summary(result)
    print_result(result, as_json, text_lines + ([f"Wrote {sheet}"] if sheet else []))


def _describe_weights(summary: "WeightsSummary") -> list[str]:
    origin = summary.origin
    details = [f"{key} {origin[key]}" for key in ("method", "size", "recipe", "steps", "labels") if key in origin]
    label_usage = [f"{count:,} for {purpose}" for purpose, count in origin.get("labels_used", {}).items()]
    text_lines = [f"{summary.path}: {summary.kind}, {summary.values / 1e6:.2f}M values, {summary.bytes / 1e6:,.1f} MB"]
    text_lines += [f"Training: {', '.join(details)}"] if details else []
    text_lines += [f"Labels used: {', '.join(label_usage)}"] if label_usage else []
    if summary.charset:
        text_lines += [f"Charset ({len(summary.charset):,}): {summary.charset}", _NGRAM_DESCRIPTIONS[summary.ngrams]]
    return text_lines

"""Options and output formatting shared by all commands."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from htrkit.core.console import escape_control_characters, is_main_process, log_message
from htrkit.core.errors import SkippedItem

if TYPE_CHECKING:
    from htrkit.data.dataset import DatasetSummary

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Overwrite output that htrkit wrote and that is unchanged since.")
]
SeedOption = Annotated[int, typer.Option(help="Random seed.")]

_MAX_SKIPPED_SHOWN = 20


def format_command(*arguments: str | Path) -> str:
    """Return a shell-quoted htrkit command line."""
    return shlex.join(["htrkit", *map(str, arguments)])


def print_result(result: Any, as_json: bool, text_lines: Sequence[str], next_command: str = "") -> None:
    """Print the dataclass `result` as JSON, or else `text_lines`, to stdout. Then log `next_command` to stderr."""
    if is_main_process() and (as_json or text_lines):
        output = (
            json.dumps(asdict(result), default=str) if as_json else escape_control_characters("\n".join(text_lines))
        )
        print(output, flush=True)
    if next_command:
        log_message(f"Next: {next_command}")


def describe_dataset(summary: "DatasetSummary") -> list[str]:
    splits = ", ".join(f"{count:,} {name}" for name, count in summary.splits.items())
    headline = (
        f"{summary.path}: {summary.lines:,} {'synthetic ' if summary.synthetic else ''}lines ({splits}), "
        f"{summary.labelled:,} labelled, "
        + (f"{summary.model_labelled:,} model-labelled, " if summary.model_labelled else "")
        + f"{summary.bytes / 1e6:,.1f} MB"
    )
    return [headline, *describe_skipped(summary.skipped)]


def describe_skipped(skipped: Sequence[SkippedItem]) -> list[str]:
    text_lines = [f"Skipped {len(skipped):,}:"] if skipped else []
    text_lines += [f"  {item.source}: {item.reason}" for item in skipped[:_MAX_SKIPPED_SHOWN]]
    if len(skipped) > _MAX_SKIPPED_SHOWN:
        text_lines.append(f"  and {len(skipped) - _MAX_SKIPPED_SHOWN:,} more; --json lists them all")
    return text_lines

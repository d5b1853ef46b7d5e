from pathlib import Path
from typing import Annotated, Any

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.output import format_command


@options.add_training_options
def probe(
    encoder: Annotated[str, typer.Argument(help="A run, `random`, a Hugging Face or timm name, or module:factory.")],
    data: Annotated[Path, typer.Argument(help="A dataset with transcriptions.")],
    head: Annotated[list[str] | None, typer.Option(help="linear or bilstm. Repeatable. [default: both]")] = None,
    labels: Annotated[
        list[str] | None, typer.Option(help="A label budget, such as 500 or 10%. Repeatable. [default: all]")
    ] = None,
    size: options.Size = None,
    split: options.Split = "test",
    **training: Any,
) -> options.CommandOutput:
    """Train CTC heads on a frozen encoder, and evaluate them.

    --steps and --minutes apply to each head and label budget.
    """
    result = htrkit.probe(encoder, data, heads=head, labels=labels, size=size, split=split, **training)
    return result, format_command("report", *([result.path] if training["output"] else []))

from pathlib import Path
from typing import Annotated, Any

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.output import format_command


@options.add_training_options
def finetune(
    model: Annotated[str, typer.Argument(help="crnn, a pretrained encoder's run, a recogniser's run, or random.")],
    data: Annotated[list[Path], typer.Argument(help="Datasets with transcriptions.")],
    labels: options.Labels = None,
    size: options.Size = None,
    split: options.Split = "test",
    **training: Any,
) -> options.CommandOutput:
    """Train a recogniser end to end, and evaluate it. Run it again to resume."""
    result = htrkit.finetune(model, data, labels=labels, size=size, split=split, **training)
    return result, format_command("transcribe", result.path, "DIRECTORY")

from pathlib import Path
from typing import Annotated, Any

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.output import format_command

app = typer.Typer(no_args_is_help=True, help="The vision–language model, stage by stage, and its baselines.")


def _format_inherited_flags(training: dict[str, Any], **extra_options: str | None) -> list[str]:
    """Format the non-default options that the next stage of the same experiment must repeat."""
    defaults = {"recipe": "default", "seed": 0, "labels": None, "split": "test"}
    values = training | extra_options
    return [f"--{name}={value}" for name, value in values.items() if value != defaults.get(name, value)]


@app.command()
@options.add_training_options
def lm(
    text: Annotated[
        list[Path], typer.Option(help="Books or plain text, optionally compressed, or directories. Repeatable.")
    ],
    size: options.Size = None,
    **training: Any,
) -> options.CommandOutput:
    """Train a tokenizer and a causal language model."""
    result = htrkit.vlm_lm(text, size=size, **training)
    return result, format_command(
        "vlm", "align", "ENCODER", "--lm", result.path, "DATA", *_format_inherited_flags(training)
    )


@app.command()
@options.add_training_options
def align(
    encoder: Annotated[str, typer.Argument(help="A pretrained run, or `random` for the no-pretraining control.")],
    data: Annotated[list[Path], typer.Argument(help="Rendered lines.")],
    lm: Annotated[Path, typer.Option(help="A run of `htrkit vlm lm`.")],
    size: options.Size = None,
    **training: Any,
) -> options.CommandOutput:
    """Stage 1: train the projector between an encoder and a language model."""
    result = htrkit.vlm_align(encoder, data, lm=lm, size=size, **training)
    return result, format_command("vlm", "tune", result.path, "DATA", *_format_inherited_flags(training))


@app.command()
@options.add_training_options
def tune(
    run: Annotated[Path, typer.Argument(help="A run of `htrkit vlm align`, or with --unfreeze, of `vlm tune`.")],
    data: Annotated[Path, typer.Argument(help="A dataset with transcriptions.")],
    unfreeze: Annotated[bool, typer.Option("--unfreeze", help="Stage 3: train the encoder too.")] = False,
    labels: options.Labels = None,
    split: options.Split = "test",
    **training: Any,
) -> options.CommandOutput:
    """Stage 2: train the projector and the language model on real lines, and evaluate them."""
    result = htrkit.vlm_tune(run, data, unfreeze=unfreeze, labels=labels, split=split, **training)
    if unfreeze:
        return result, format_command("transcribe", result.path, "DIRECTORY")
    return result, format_command(
        "vlm", "tune", result.path, data, "--unfreeze", *_format_inherited_flags(training, labels=labels, split=split)
    )


@app.command()
@options.add_training_options
def baseline(
    model: Annotated[str, typer.Argument(help="dtrocr, trocr or crnn.")],
    data: Annotated[
        list[Path], typer.Argument(help="Datasets. Training uses the rendered ones first, then the real ones.")
    ],
    size: options.Size = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="TrOCR's hub name or directory. [default: microsoft/trocr-base-stage1]")
    ] = None,
    lm: Annotated[Path | None, typer.Option(help="Use this language model's tokenizer for DTrOCR.")] = None,
    init: Annotated[Path | None, typer.Option(help="Initialize from this run of the same baseline.")] = None,
    labels: options.Labels = None,
    split: options.Split = "test",
    **training: Any,
) -> options.CommandOutput:
    """Train a supervised baseline, and evaluate it."""
    result = htrkit.vlm_baseline(
        model, data, size=size, checkpoint=checkpoint, lm=lm, init=init, labels=labels, split=split, **training
    )
    return result, format_command("transcribe", result.path, "DIRECTORY")

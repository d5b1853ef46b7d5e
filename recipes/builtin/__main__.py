"""`python -m recipes.builtin`: the steps of `make builtin`."""

from pathlib import Path

import torch
import typer

from htrkit.training.schedule import Budget
from recipes.builtin.datasets import prepare_datasets
from recipes.builtin.packaging import install_weights
from recipes.builtin.train import train_phase

app = typer.Typer(add_completion=False)


@app.command()
def train(
    data: Path,
    output: Path,
    steps: int | None = None,
    minutes: float | None = None,
    exclude: str = "",
    init: Path | None = None,
    batch: int = 32,
) -> None:
    """Train on the datasets in DATA, except the comma-separated collections in --exclude."""
    torch.set_flush_denormal(True)
    train_phase(data, output, Budget(steps, minutes), exclude.split(","), init, batch)


app.command("prepare")(prepare_datasets)
app.command("install")(install_weights)

app()

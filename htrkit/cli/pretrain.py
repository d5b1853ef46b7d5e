from pathlib import Path
from typing import Annotated, Any

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.output import format_command
from htrkit.core.console import is_main_process


@options.add_training_options
def pretrain(
    method: Annotated[
        str, typer.Argument(help="mae, simmim, ijepa, vjepa2, siglip, moco, or your own as module:Class.")
    ],
    data: Annotated[list[Path] | None, typer.Argument(help="Datasets. [default: all under data/]")] = None,
    size: options.Size = None,
    init: Annotated[Path | None, typer.Option(help="Initialize from this run's weights.")] = None,
    probe_data: Annotated[
        Path | None, typer.Option(help="The inline probe's dataset. [default: the first real one with labels]")
    ] = None,
    accumulate: Annotated[int, typer.Option(help="Gradient accumulation steps per batch, to reduce memory use.")] = 1,
    milestones: Annotated[int, typer.Option(help="Also save the weights at this many evenly spaced steps.")] = 0,
    **training: Any,
) -> options.CommandOutput:
    """Pretrain an encoder without labels. Run it again to resume."""
    from htrkit.storage.run_directory import RunDirectory

    result = htrkit.pretrain(
        method,
        data,
        size=size,
        init=init,
        probe_data=probe_data,
        accumulate=accumulate,
        milestones=milestones,
        **training,
    )
    if not is_main_process():
        return result, ""
    dataset_directory = probe_data or RunDirectory(result.path).read_record()["inputs"]["data"][0]
    return result, format_command("probe", result.path, dataset_directory)

"""Command-line options of the training commands, generated from `TrainingOptions`."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from htrkit.cli.output import JsonOption, print_result
from htrkit.core.errors import UserError
from htrkit.tasks.options import TrainingOptions

CommandOutput = tuple[Any, str]  # the result dataclass and the suggested next command

_FIELDS = {field.name: field for field in fields(TrainingOptions)}


def _build_option(field_name: str) -> Any:
    metadata = _FIELDS[field_name].metadata
    return typer.Option(*metadata["flags"], help=metadata["help"], metavar=metadata["metavar"])


Size = Annotated[str | None, typer.Option(help="tiny, small, base or large. [default: base on a GPU, tiny on a CPU]")]
Split = Annotated[str, typer.Option(help="The split to evaluate on: test, or val for hyperparameter tuning.")]
Labels = Annotated[str | None, typer.Option(help="The label budget, such as 500 or 10%. [default: all]")]
Device = Annotated[str, _build_option("device")]
Precision = Annotated[str, _build_option("precision")]
Kernels = Annotated[str, _build_option("kernels")]


def add_training_options(command: Callable[..., CommandOutput]) -> Callable[..., None]:
    """Replace the `**training` parameter of `command` with the training options and --json, and print its result."""

    @wraps(command)
    def run_command(settings: list[str] | None, as_json: bool, **arguments: Any) -> None:
        from htrkit.reporting.run_summary import format_run_summary

        result, next_command = command(settings=_parse_settings(settings or []), **arguments)
        print_result(result, as_json, format_run_summary(result), next_command)

    parameters = list(signature(command).parameters.values())[:-1]
    for name, field in _FIELDS.items():
        cli_type = field.metadata["cli_type"] or field.type
        annotation: Any = Annotated[cli_type, _build_option(name)]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation))
    parameters.append(Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=JsonOption))
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def _parse_settings(assignments: list[str]) -> dict[str, str]:
    for assignment in assignments:
        if "=" not in assignment:
            raise UserError(f"--set {assignment}: missing value; expected --set KEY=VALUE")
    return {key.strip(): value for key, _, value in (assignment.partition("=") for assignment in assignments)}

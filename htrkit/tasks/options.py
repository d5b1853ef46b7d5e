"""Options common to all training commands. The CLI imports this module, so it must not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from htrkit.core.errors import UserError, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.core.paths import RUNS_ROOT, make_file_name
from htrkit.settings import Overrides, read_config
from htrkit.training.schedule import Budget, resolve_budget

RECIPES = ("default", "paper")


def _define_option(default: Any, help_text: str, *flags: str, cli_type: Any = None, metavar: str | None = None) -> Any:
    """Create a dataclass field with CLI metadata. `flags` and `cli_type` default to the field's name and type."""
    metadata = {"help": help_text, "flags": flags, "cli_type": cli_type, "metavar": metavar}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class TrainingOptions:
    steps: int | None = _define_option(None, "Train for this many steps.")
    minutes: float | None = _define_option(None, "Train for this many minutes; the schedule is scaled to the duration.")
    recipe: str = _define_option("default", "default, or paper for the paper's exact settings.")
    config: StrPath | None = _define_option(None, "A TOML file of settings.", cli_type=Path | None)  # noqa: RUF009
    settings: Overrides | None = _define_option(  # noqa: RUF009
        None, "Override one setting. Repeatable.", "--set", cli_type=list[str] | None, metavar="KEY=VALUE"
    )
    seed: int = _define_option(0, "Seed of all random number generators.")
    device: str = _define_option("auto", "auto, cpu, cuda or cuda:N.")
    precision: str = _define_option("auto", "auto, bf16 or fp32.")
    kernels: str = _define_option("auto", "auto, triton or torch. On a CPU, triton uses its slow interpreter.")
    output: StrPath | None = _define_option(  # noqa: RUF009
        None, "The run directory. [default: under runs/]", "--output", "-o", cli_type=Path | None
    )
    force: bool = _define_option(False, "Overwrite output that htrkit wrote and that is unchanged since.", "--force")

    def __post_init__(self) -> None:
        require_choice("recipe", self.recipe, RECIPES)
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed is {self.seed}; expected an integer from 0 to {2**32 - 1}")
        self.resolve_budget(1)  # validates steps and minutes

    def resolve_budget(self, default_steps: int) -> Budget:
        return resolve_budget(self.steps, self.minutes, default_steps)

    def read_overrides(self) -> tuple[Overrides, Overrides]:
        """Return the settings overrides in order of increasing precedence: `config`, then `settings`."""
        return read_config(self.config), self.settings or {}

    def resolve_run_directory(self, *name_parts: str) -> Path:
        """Return `output`, or a default path built from `name_parts` and any non-default recipe and seed."""
        suffixes = "" if self.recipe == "default" else self.recipe, f"seed{self.seed}" if self.seed else ""
        return Path(self.output or RUNS_ROOT / make_file_name(*name_parts, *suffixes))


class TrainingKeywords(TypedDict, total=False):
    """The fields of `TrainingOptions`, for `Unpack`, which accepts only a TypedDict. A test compares the two."""

    steps: int | None
    minutes: float | None
    recipe: str
    config: StrPath | None
    settings: Overrides | None
    seed: int
    device: str
    precision: str
    kernels: str
    output: StrPath | None
    force: bool

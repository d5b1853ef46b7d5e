"""Settings and best-checkpoint tracking that all supervised training shares."""

import math
from dataclasses import dataclass

from torch import nn

from htrkit.settings import setting
from htrkit.training.checkpointing import TrainingState
from htrkit.training.schedule import OptimizerSettings


@dataclass(frozen=True)
class SupervisedSettings:
    """The defaults are the paper's for its probes, except `commonest`."""

    optimiser: OptimizerSettings = OptimizerSettings(  # noqa: RUF009 (frozen)
        batch=64, lr=1e-3, warmup=0.0, final_lr=1.0, beta2=0.999, weight_decay=0.0, clip=1.0
    )
    epochs: int = setting(100, 1)  # used without --steps or --minutes
    least_steps: int = setting(1, 1)
    most_steps: int = setting(1_000_000, 1)
    checks: int = setting(100, 1, 100)  # number of validation passes
    ascii: bool = True  # fold the training text onto 94 symbols
    commonest: bool = False  # with `ascii`: the 94 commonest of the training text, instead of printable ASCII
    line_mean: bool = True  # report, and select the checkpoint by, the per-line mean CER

    def count_steps(self, label_count: int) -> int:
        steps_per_epoch = -(-label_count // self.optimiser.batch)
        return min(self.most_steps, max(self.least_steps, self.epochs * steps_per_epoch))


def is_validation_due(state: TrainingState, validation_count: int) -> bool:
    """Return true once for each of `validation_count` equal intervals of the budget."""
    completed_count = state.notes.get("check", 0)
    state.notes["check"] = int(state.share * validation_count + 1e-9)
    return state.notes["check"] > completed_count


def update_best_cer(state: TrainingState, cer: float) -> bool:
    """Keep the lowest CER in `state.notes["val_cer"]`, and return whether `cer` equals it."""
    state.notes["val_cer"] = min(cer, state.notes.get("val_cer", math.inf))
    return state.notes["val_cer"] == cer


def count_parameters(**modules: nn.Module) -> dict[str, int]:
    return {name: sum(parameter.numel() for parameter in module.parameters()) for name, module in modules.items()}

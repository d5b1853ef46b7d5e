"""The training budget, the optimizer settings, and the learning-rate schedule as a function of the budget."""

import math
from dataclasses import dataclass

from htrkit.core.errors import UserError
from htrkit.core.formatting import format_count, format_minutes
from htrkit.settings import setting


@dataclass(frozen=True)
class Budget:
    """The length of a run: exactly one of `steps` and wall-clock `minutes`."""

    steps: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.minutes is not None:
            raise UserError("--steps and --minutes both set the run's length; give one of them")
        if not 0 < (self.steps or self.minutes or 0) < math.inf:
            raise UserError("--steps and --minutes must be above 0")

    def compute_progress(self, steps: float, seconds: float) -> float:
        """Return the fraction of the budget that `steps` and `seconds` have consumed."""
        return min(1.0, steps / self.steps if self.steps else seconds / (60 * (self.minutes or 0)))

    def scale(self, fraction: float) -> "Budget":
        return Budget(self.steps and max(1, round(self.steps * fraction)), self.minutes and self.minutes * fraction)

    def __str__(self) -> str:
        return format_count(self.steps, "step") if self.steps else format_minutes(self.minutes or 0)


def resolve_budget(steps: int | None, minutes: float | None, default_steps: int) -> Budget:
    return Budget(default_steps) if steps is None and minutes is None else Budget(steps, minutes)


@dataclass(frozen=True)
class OptimizerSettings:
    """The defaults are the paper's for pretraining."""

    batch: int = setting(32, 1, 4096)  # lines per step, over all ranks
    lr: float = setting(3e-4)
    warmup: float = setting(0.01, 0, 1)  # fraction of the run
    final_lr: float = setting(0.0, 0, 1)  # end of the cosine decay, as a fraction of lr
    beta1: float = setting(0.9, 0, 0.9999)
    beta2: float = setting(0.95, 0, 0.9999)
    weight_decay: float = setting(0.1)
    clip: float = setting(5.0, 1e-6)  # maximum gradient norm
    momentum: float = setting(0.0, 0, 1)  # of the teacher's EMA; 0 derives it from the budget


@dataclass(frozen=True)
class ScheduleValues:
    lr: float
    warmup: float  # warm-up progress, from 0 to 1
    momentum: float


def compute_schedule(settings: OptimizerSettings, budget: Budget, step: int, seconds: float) -> ScheduleValues:
    """Return linear warm-up and cosine decay values for the step after `step` steps and `seconds` of training."""
    progress = budget.compute_progress(step + 0.5, seconds)
    warmup = min(1.0, progress / settings.warmup) if settings.warmup else 1.0
    decay_progress = max(0.0, progress - settings.warmup) / max(1e-9, 1 - settings.warmup)
    decay_factor = settings.final_lr + (1 - settings.final_lr) * (1 + math.cos(math.pi * decay_progress)) / 2
    total_steps = budget.steps or (step + 1) / max(progress, 1e-9)
    derived_momentum = 1 - 1 / min(10_000, max(2, total_steps / 15))  # a time constant of 1/15 of the run
    return ScheduleValues(settings.lr * warmup * decay_factor, warmup, settings.momentum or derived_momentum)

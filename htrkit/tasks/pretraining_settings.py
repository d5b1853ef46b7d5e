"""Pretraining settings for the default and paper recipes."""

from dataclasses import dataclass
from typing import Any

from htrkit.models.encoder import SIZES, EncoderSettings
from htrkit.objectives.objective import Objective
from htrkit.settings import Overrides, apply_overrides, setting
from htrkit.training.schedule import OptimizerSettings

PAPER_STEPS = 1_000_000
DEFAULT_STEPS = {"tiny": 3000, "small": 20_000, "base": 200_000, "large": 200_000}


@dataclass(frozen=True)
class InlineProbeSettings:
    every: int = setting(10_000)  # minimum steps between probes; 0 disables them and selects the last checkpoint
    most: int = setting(100, 1)  # maximum probes per run
    labels: int = setting(2000, 1)  # maximum training lines
    lines: int = setting(1000, 1)  # maximum validation lines
    probe_steps: int = setting(1000, 1)
    margin: float = setting(0.0)  # a later checkpoint is selected if it is within this many CER points of the best


@dataclass(frozen=True)
class PretrainSettings:
    encoder: EncoderSettings
    objective: Any
    optimiser: OptimizerSettings
    inline: InlineProbeSettings
    augmentation: float = setting(1.0, 0, 3)


_DEFAULT_OVERRIDES: Overrides = {"canvas": False, "contrast": True, "warmup": 0.05, "margin": 2.0}
_SMALL_PROBE_OVERRIDES = {"every": 500, "most": 4, "labels": 256, "lines": 128, "probe_steps": 500}
_DEFAULT_OVERRIDES_BY_SIZE: dict[str, Overrides] = {
    "tiny": {
        "batch": 8,
        "lr": 2e-3,
        "encoder.layer_scale": 1.0,
        "encoder.window": 8,
        "encoder.mlp_ratio": 2,
        "augmentation": 0,
        "inline": _SMALL_PROBE_OVERRIDES,
    },
    "small": {"batch": 16, "lr": 1e-3, "encoder.layer_scale": 0.5, "inline": _SMALL_PROBE_OVERRIDES},
    "base": {},
    "large": {"batch": 64},
}


def get_default_pretraining_steps(recipe: str, size: str) -> int:
    return PAPER_STEPS if recipe == "paper" else DEFAULT_STEPS[size]


def resolve_pretraining_settings(
    objective_class: type[Objective], recipe: str, size: str, synthetic: bool, *overrides: Overrides
) -> PretrainSettings:
    """Return the settings of `recipe` for an objective and encoder size, with `overrides` applied in order."""
    settings = PretrainSettings(SIZES[size], objective_class.Settings(), OptimizerSettings(), InlineProbeSettings())
    if recipe == "paper":
        settings = apply_overrides(settings, {"batch": 64 if size == "large" else 32})
    else:
        settings = apply_overrides(settings, _DEFAULT_OVERRIDES, _DEFAULT_OVERRIDES_BY_SIZE[size])
    if synthetic:
        settings = apply_overrides(settings, {"augmentation": 0})

    # The objective sizes its modules for the overridden encoder. `overrides` also take precedence over its values.
    encoder_settings = apply_overrides(settings, *overrides).encoder
    settings = apply_overrides(settings, objective_class.recipe(recipe, encoder_settings, synthetic))
    return apply_overrides(settings, *overrides)

"""Expand a study's methods into one pretraining per combination of size and settings."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from htrkit.core.errors import UserError, require_choice
from htrkit.core.serialization import flatten_mapping
from htrkit.models.encoder import SIZES, EncoderSettings
from htrkit.objectives import resolve_objective
from htrkit.studies.config import MethodConfig, StudyConfig, TrainingConfig
from htrkit.tasks.pretraining_settings import resolve_pretraining_settings

_MAX_VARIANTS_PER_METHOD = 256


@dataclass(frozen=True)
class PretrainingVariant:
    method: str
    size: str
    training_config: TrainingConfig
    encoder_settings: EncoderSettings


def expand_methods(config: StudyConfig) -> list[PretrainingVariant]:
    variants = []
    for entry in config.methods:
        method_config = MethodConfig(method=entry) if isinstance(entry, str) else entry
        try:
            variants += _expand_method(method_config, config)
        except UserError as error:
            raise UserError(f"in pretrain {method_config.method}".strip() + f": {error}") from None
    return variants


def _expand_method(method_config: MethodConfig, config: StudyConfig) -> list[PretrainingVariant]:
    objective_class, shared_config = resolve_objective(method_config.method), config.pretrain
    has_own_budget = method_config.steps is not None or method_config.minutes is not None
    budget = method_config if has_own_budget else shared_config
    settings = _merge_settings(flatten_mapping(shared_config.settings), flatten_mapping(method_config.settings))
    sizes = next(size for size in (method_config.size, shared_config.size, config.size) if size is not None)
    axes = [value if isinstance(value, list) else [value] for value in (sizes, *settings.values())]
    for key, values in zip(("size", *settings), axes, strict=True):
        if not values:
            raise UserError(f"{key} is []; expected at least one value")
    variants: list[PretrainingVariant] = []
    for size, *values in product(*axes):
        if len(variants) == _MAX_VARIANTS_PER_METHOD:
            raise UserError(f"its lists have over {_MAX_VARIANTS_PER_METHOD} combinations; shorten them")
        require_choice("size", size, SIZES)
        overrides = dict(zip(settings, values, strict=True))
        encoder_settings = resolve_pretraining_settings(objective_class, config.recipe, size, False, overrides).encoder
        training_config = TrainingConfig(budget.steps, budget.minutes, overrides)
        variants.append(PretrainingVariant(method_config.method, size, training_config, encoder_settings))
    return variants


def _merge_settings(shared_settings: dict[str, Any], own_settings: dict[str, Any]) -> dict[str, Any]:
    """`own_settings` take precedence, also where only one of the two keys has its section."""

    def is_overridden(key: str) -> bool:
        return any(f".{key}".endswith(f".{own_key}") or own_key.endswith(f".{key}") for own_key in own_settings)

    return {key: value for key, value in shared_settings.items() if not is_overridden(key)} | own_settings

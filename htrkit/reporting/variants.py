"""The seed-independent settings of a run and its ancestors, and names for the differences between such settings."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from htrkit.core.serialization import flatten_mapping
from htrkit.reporting.table import group_by
from htrkit.storage.lineage import WEIGHTS_STAGE, Stage

FlatSettings = Mapping[str, Any]  # keys are "STAGE:dotted.setting", and "stages"; a false or missing value is omitted

_STAGES_KEY = "stages"
_OMITTED_SETTINGS = ("stage", "seed", "split", "heads", "basis_key")
_DIGEST_SETTINGS = ("data", "probe_data", "text", "fonts")
_DATASET_SETTINGS = ("data", "datasets", "labels", "text")
_DERIVED_SETTINGS = ("budget.steps", "finetune.crnn.squeeze", "train.crnn.squeeze")  # by default, from the dataset
_UNSUPERVISED_STAGES = ("pretrain", "lm", WEIGHTS_STAGE)
_MAX_NAMED_SETTINGS = 3


def flatten_lineage(lineage: Sequence[Stage]) -> dict[str, Any]:
    """An earlier stage with the name of a later one, such as the --init of a pretraining, gets the prefix "init-"."""
    stages = [stage["stage"] for stage in lineage]
    settings = {_STAGES_KEY: "→".join(stage for stage in stages if stage != WEIGHTS_STAGE)}
    for index, stage in enumerate(lineage):
        prefix = "init-" * stages[index + 1 :].count(stage["stage"]) + stage["stage"]
        omitted_keys = (*_OMITTED_SETTINGS, "labels") if prefix == "probe" else _OMITTED_SETTINGS
        for key, value in flatten_mapping(stage).items():
            if key not in omitted_keys and value is not None and value is not False:
                settings[f"{prefix}:{key}"] = "+".join(map(str, value)) if isinstance(value, list) else value
    return settings


def find_differing_keys(variants: Sequence[FlatSettings]) -> list[str]:
    keys = dict.fromkeys(key for settings in variants for key in settings)
    return [key for key in keys if len({settings.get(key) for settings in variants}) > 1]


def name_variants(variants: Sequence[FlatSettings], scopes: Sequence[Hashable]) -> list[str]:
    """Return, for each of `variants`, the settings that distinguish it from the others, such as "mask_ratio=0.5".

    A setting that follows from the evaluated dataset counts only if it differs between variants of one scope, so that
    a system has the same name on every dataset. A recipe or a sequence of stages stands for the settings it implies.
    """
    structural_keys = [key for key in find_differing_keys(variants) if key == _STAGES_KEY or key.endswith(":recipe")]
    if _STAGES_KEY in structural_keys:  # a stage that some variants lack has no recipe to compare
        structural_keys = [
            key for key in structural_keys if len({settings[key] for settings in variants if key in settings}) > 1
        ]
    names = [""] * len(variants)
    groups = group_by(range(len(variants)), lambda index: tuple(map(variants[index].get, structural_keys)))
    for indices in groups.values():
        group = [variants[index] for index in indices]
        keys, is_truncated = _select_named_keys(group, [scopes[index] for index in indices])
        for index in indices:
            named_keys = [key for key in structural_keys if key in variants[index]] + keys
            parts = [_format_setting(key, variants[index], group) for key in named_keys]
            names[index] = ", ".join(parts + ["…"] * is_truncated)
    return names


def _select_named_keys(variants: Sequence[FlatSettings], scopes: Sequence[Hashable]) -> tuple[list[str], bool]:
    """Return keys that distinguish all `variants`, and whether further readable settings differ too."""
    scope_groups = group_by(zip(scopes, variants, strict=True), lambda item: item[0]).values()
    local_keys = {key for group in scope_groups for key in find_differing_keys([settings for _, settings in group])}
    keys = [key for key in find_differing_keys(variants) if key in local_keys or not _depends_on_dataset(key)]
    readable_keys = [key for key in keys if key.partition(":")[2] not in _DIGEST_SETTINGS]

    def count_distinct(selected_keys: list[str]) -> int:
        return len({tuple(map(settings.get, selected_keys)) for settings in variants})

    named_keys = list(readable_keys) if len(readable_keys) <= _MAX_NAMED_SETTINGS else []
    for key in [*readable_keys, *keys]:
        if count_distinct([*named_keys, key]) > count_distinct(named_keys):
            named_keys.append(key)
    return named_keys, not set(readable_keys) <= set(named_keys)


def _depends_on_dataset(key: str) -> bool:
    stage, _, name = key.partition(":")
    stage = stage.replace("init-", "")
    if stage in _UNSUPERVISED_STAGES:
        return False
    return name in _DATASET_SETTINGS or (name in _DERIVED_SETTINGS and stage not in ("probe", "pca"))


def _format_setting(key: str, settings: FlatSettings, variants: Sequence[FlatSettings]) -> str:
    """Use the shortest unambiguous name, as --set does. It starts with the stage, unless that is the pretraining."""
    stage, _, name = key.rpartition(":")
    *sections, short_name = name.split(".")
    all_keys = {other for variant in variants for other in variant}
    if sections and sum(other.startswith(f"{stage}:") and other.endswith(f".{short_name}") for other in all_keys) > 1:
        short_name = f"{sections[-1]}.{short_name}"
    prefix = "" if stage in ("", "pretrain", "pca", WEIGHTS_STAGE) else f"{stage} "
    value = settings.get(key, False if any(variant.get(key) is True for variant in variants) else "none")
    text = str(value).lower() if isinstance(value, bool) else f"{value:.10g}" if isinstance(value, float) else value
    return f"{prefix}{short_name}={text}"

"""The schema of a study file. Keys and types are validated before any job starts."""

from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    Discriminator,
    StrictFloat,
    StrictInt,
    StrictStr,
    Tag,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from htrkit.core.errors import UserError, require_choice
from htrkit.settings import read_config

Item = TypeVar("Item", bound=Hashable)


def _drop_duplicates(items: list[Item]) -> list[Item]:
    return list(dict.fromkeys(items))


def _validate_without_conversion(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    validate(value)
    return value


def _create_type_discriminator(expected: str) -> Discriminator:
    """Select a union member by the name of the value's type, so that an invalid value produces a single error."""
    return Discriminator(
        lambda value: type(value).__name__, custom_error_type="union_type", custom_error_message=f"expected {expected}"
    )


UniqueList = Annotated[list[Item], AfterValidator(_drop_duplicates)]
# Job directory names hash the command-line arguments, so `minutes = 4` must stay 4 and not become 4.0.
Number = Annotated[StrictFloat, WrapValidator(_validate_without_conversion)]
LabelBudget = Annotated[
    Annotated[int, Tag("int")] | Annotated[str, Tag("str")], _create_type_discriminator("an integer or a string")
]


@dataclass(frozen=True)
class _Section:
    """A TOML table that rejects unknown keys. The error carries the valid keys, for a suggestion."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            raise PydanticCustomError("table_type", "expected a table")
        valid_keys = [section_field.name for section_field in fields(cls)]
        for key in table:
            if key not in valid_keys:
                raise PydanticCustomError("unknown_key", "unknown key", {"key": key, "valid_keys": valid_keys})
        return table


@dataclass(frozen=True)
class RenderConfig(_Section):
    lang: StrictStr = "all"
    lines: StrictInt = 10_000
    characters: StrictInt | None = None
    text: StrictStr | None = None
    fonts: StrictStr | None = None
    family: UniqueList[StrictStr] = field(default_factory=list)


DatasetSource = Annotated[
    Annotated[str, Tag("str")] | Annotated[RenderConfig, Tag("dict")], _create_type_discriminator("a path or a table")
]


@dataclass(frozen=True)
class TrainingConfig(_Section):
    steps: StrictInt | None = None
    minutes: Number | None = None
    settings: dict[str, Any] = field(default_factory=dict)


Sizes = Annotated[
    Annotated[str, Tag("str")] | Annotated[UniqueList[StrictStr], Tag("list")],
    _create_type_discriminator("a size or a list of sizes"),
]


@dataclass(frozen=True)
class PretrainConfig(TrainingConfig):
    """A list in `size` or in `settings` gives one pretraining for each value."""

    size: Sizes | None = None


@dataclass(frozen=True)
class MethodConfig(PretrainConfig):
    """An entry of `methods` whose values take precedence over those of [pretrain]."""

    method: StrictStr = ""


Method = Annotated[
    Annotated[str, Tag("str")] | Annotated[MethodConfig, Tag("dict")], _create_type_discriminator("a name or a table")
]


@dataclass(frozen=True)
class ProbeConfig(TrainingConfig):
    labels: UniqueList[LabelBudget] = field(default_factory=list)  # in addition to the full training set


@dataclass(frozen=True)
class PcaConfig(TrainingConfig):
    bases: UniqueList[StrictStr] = field(default_factory=lambda: ["line"])
    variance: UniqueList[Number] = field(default_factory=list)


@dataclass(frozen=True)
class LanguageModelConfig(TrainingConfig):
    text: StrictStr | None = None


@dataclass(frozen=True)
class VlmConfig(_Section):
    lm: LanguageModelConfig = field(default_factory=LanguageModelConfig)
    align: TrainingConfig = field(default_factory=TrainingConfig)
    tune: TrainingConfig = field(default_factory=TrainingConfig)
    unfreeze: TrainingConfig = field(default_factory=TrainingConfig)


@dataclass(frozen=True)
class BaselineConfig(_Section):
    synthetic: TrainingConfig = field(default_factory=TrainingConfig)
    real: TrainingConfig = field(default_factory=TrainingConfig)


@dataclass(frozen=True)
class SlurmConfig(_Section):
    partition: StrictStr | None = None
    account: StrictStr | None = None
    gpus: StrictInt = 1  # per pretraining job; other jobs use at most one
    cpus: StrictInt = 8  # per GPU
    memory_gb: StrictInt = 64
    minutes: StrictInt = 1440  # time limit, at which a job writes a checkpoint and is requeued


@dataclass(frozen=True)
class StudyConfig(_Section):
    """A study file. An omitted `probe`, `pca`, `vlm` or `baselines` section produces no jobs."""

    datasets: dict[str, DatasetSource] = field(default_factory=dict)
    pretraining_datasets: dict[str, StrictStr] = field(default_factory=dict)  # never evaluated
    methods: list[Method] = field(default_factory=list)
    encoders: UniqueList[StrictStr] = field(default_factory=list)  # models that htrkit did not train
    regimes: UniqueList[StrictStr] = field(default_factory=lambda: ["synthetic", "real"])
    seeds: UniqueList[StrictInt] = field(default_factory=lambda: [0])
    size: StrictStr = "base"
    recipe: StrictStr = "default"
    synthetic: RenderConfig = field(default_factory=RenderConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    probe: ProbeConfig | None = None
    pca: PcaConfig | None = None
    vlm: VlmConfig | None = None
    baselines: dict[str, BaselineConfig] = field(default_factory=dict)
    slurm: SlurmConfig = field(default_factory=SlurmConfig)


def read_study_config(path: Path) -> StudyConfig:
    table = read_config(path)
    try:
        config = TypeAdapter(StudyConfig).validate_python(table)
    except ValidationError as error:
        raise UserError(f"{path}: {_format_validation_error(error.errors()[0])}") from None
    for key in ("datasets", "methods"):
        if not getattr(config, key) and not (key == "methods" and config.encoders):
            raise UserError(f"{path}: {key} is missing or empty; see studies/smoke.toml for an example")
    return config


def _format_validation_error(error: ErrorDetails) -> str:
    location = [part for part in error["loc"] if isinstance(part, str)]  # without list indices
    if location[:1] == ["datasets"]:
        del location[2:3]  # the union tag of DatasetSource
    if location[:1] == ["methods"]:
        del location[1:2]  # the union tag of Method
    dotted_key = ".".join(location)
    if error["type"] == "unknown_key":
        key_description = f"key in [{dotted_key}]" if dotted_key else "key"
        try:
            require_choice(key_description, error["ctx"]["key"], error["ctx"]["valid_keys"])
        except UserError as choice_error:
            return str(choice_error)
    expectation = error["msg"].replace("Input should be", "expected").replace("dictionary", "table")
    return f"{dotted_key} is {error['input']!r}; {expectation}"

"""Settings of the language model, the three VLM stages and the baselines, for the default and paper recipes."""

from dataclasses import asdict, dataclass, replace

from htrkit.models.language_model import LanguageModelSettings
from htrkit.models.vlm_decoder import ProjectorSettings
from htrkit.settings import Overrides, apply_overrides, setting
from htrkit.tasks.vlm import VlmSettings
from htrkit.training.schedule import OptimizerSettings

BASELINES = ("dtrocr", "trocr", "crnn")

_PAPER_SYNTHETIC_STEPS = 125 * 2000


@dataclass(frozen=True)
class LanguageTrainingSettings:
    language: LanguageModelSettings
    optimiser: OptimizerSettings
    default_steps: int = setting(100_000, 1)
    most_tokens: int = setting(1_000_000_000, 1000)  # maximum tokens read per language


@dataclass(frozen=True)
class AlignSettings(VlmSettings):
    projector: ProjectorSettings = ProjectorSettings()  # noqa: RUF009 (frozen)


@dataclass(frozen=True)
class DtrocrSettings(AlignSettings):
    language: LanguageModelSettings = LanguageModelSettings()  # noqa: RUF009 (frozen)


_BASE_LANGUAGE_SETTINGS = LanguageTrainingSettings(
    LanguageModelSettings(depth=12, width=1024, heads=16), OptimizerSettings(batch=128)
)
_LANGUAGE_SETTINGS_BY_SIZE = {
    "tiny": LanguageTrainingSettings(
        LanguageModelSettings(depth=4, width=128, heads=4, mlp_ratio=2, layer_scale=1.0, vocabulary=257),
        OptimizerSettings(batch=4, lr=4e-3, warmup=0.05, clip=1.0),
        default_steps=4000,
        most_tokens=4_000_000,
    ),
    "small": LanguageTrainingSettings(
        LanguageModelSettings(depth=6, width=256, heads=4, layer_scale=0.5, vocabulary=1024),
        OptimizerSettings(batch=16, lr=1.5e-3, warmup=0.05, clip=1.0),
        default_steps=20_000,
        most_tokens=40_000_000,
    ),
    "base": _BASE_LANGUAGE_SETTINGS,
    "large": _BASE_LANGUAGE_SETTINGS,
}

_PAPER_OVERRIDES_BY_STAGE: dict[str, Overrides] = {
    "align": {"lr": 1e-3, "warmup": 0.01, "encoder_rate": 0, "decoder_rate": 0},
    "tune": {"lr": 5e-5, "epochs": 40, "checks": 40, "encoder_rate": 0, "augmentation": 1},
    "unfreeze": {"lr": 5e-6, "epochs": 20, "checks": 20, "encoder_rate": 0.05, "decoder_rate": 0.4, "augmentation": 1},
    "synthetic": {"lr": 1e-4, "warmup": 0.01},
    "real": {"lr": 5e-5, "epochs": 40, "checks": 40, "augmentation": 1},
}
_DEFAULT_SETTINGS = VlmSettings(
    OptimizerSettings(batch=16, warmup=0.03, beta2=0.98, clip=1.0),
    epochs=20,
    least_steps=4000,
    most_steps=50_000,
    checks=4,
    ascii=False,
    line_mean=False,
    noise=0.15,
)
_DEFAULT_OVERRIDES_BY_STAGE: dict[str, Overrides] = {
    "align": {"encoder_rate": 0, "decoder_rate": 0, "epochs": 1, "checks": 1, "noise": 0},
    "tune": {"encoder_rate": 0, "dropout": 0.2},
    "unfreeze": {"epochs": 10, "augmentation": 1, "decoder_rate": 0.5},
    "synthetic": {"epochs": 1, "checks": 1},
    "real": {"augmentation": 1, "plain_epochs": 3},
}
_DEFAULT_LEARNING_RATES = {"tiny": 3e-3, "small": 1e-3, "base": 2e-4, "large": 2e-4, "trocr": 3e-5}


def resolve_language_model_settings(size: str, *overrides: Overrides) -> LanguageTrainingSettings:
    return apply_overrides(_LANGUAGE_SETTINGS_BY_SIZE[size], *overrides)


def resolve_stage_settings(
    recipe: str, stage: str, size: str, *overrides: Overrides, control: bool = False, encoder_size: str = ""
) -> VlmSettings:
    """Return the settings of a VLM stage ("align", "tune", "unfreeze") or a baseline stage ("synthetic", "real").

    `control` selects the no-pretraining control, whose encoder is trained in every stage.
    """
    if recipe == "paper":
        optimizer_settings = OptimizerSettings(batch=16 if size == "large" else 32, warmup=0.1, clip=1.0)
        settings = apply_overrides(VlmSettings(optimizer_settings, ascii=False), _PAPER_OVERRIDES_BY_STAGE[stage])
        if stage in ("align", "synthetic"):
            settings = replace(settings, least_steps=_PAPER_SYNTHETIC_STEPS, most_steps=_PAPER_SYNTHETIC_STEPS)
        encoder_lr_scale: float = 1
    else:
        lr = _DEFAULT_LEARNING_RATES[size] / (3 if stage == "unfreeze" else 1)
        batch_size = {"tiny": 16, "small": 16, "trocr": 8}.get(size, 32)
        stage_overrides = {"lr": lr, "batch": batch_size, **_DEFAULT_OVERRIDES_BY_STAGE[stage]}
        settings = apply_overrides(_DEFAULT_SETTINGS, stage_overrides)
        # An encoder that is larger than the language model uses the lower learning rate of its own size.
        encoder_lr_scale = min(1, _DEFAULT_LEARNING_RATES.get(encoder_size, 1) / _DEFAULT_LEARNING_RATES[size])
    settings = replace(settings, encoder_rate=encoder_lr_scale * (1.0 if control else settings.encoder_rate))
    return apply_overrides(settings, *overrides)


def get_crnn_overrides(recipe: str, stage: str) -> Overrides:
    """Under the paper recipe, the CRNN baseline has the optimizer and the schedule of the other baselines."""
    if recipe != "paper":
        return {}
    settings = asdict(resolve_stage_settings(recipe, stage, "base"))
    return {key: settings[key] for key in ("optimiser", "epochs", "least_steps", "most_steps", "checks")}


def resolve_align_settings(
    recipe: str, size: str, language_width: int, *overrides: Overrides, control: bool = False, encoder_size: str = ""
) -> AlignSettings:
    """Return the settings of stage 1, including those of the projector that it creates."""
    stage_settings = resolve_stage_settings(recipe, "align", size, control=control, encoder_size=encoder_size)
    settings = AlignSettings(**vars(stage_settings), projector=_get_projector_settings(recipe, language_width))
    return apply_overrides(settings, *overrides)


def resolve_dtrocr_settings(recipe: str, stage: str, size: str, *overrides: Overrides) -> DtrocrSettings:
    language = _LANGUAGE_SETTINGS_BY_SIZE[size].language
    if size == "base":
        language = replace(language, width=768, heads=12)  # the dimensions of GPT-2, as in DTrOCR-B
    projector = ProjectorSettings(hidden=0) if recipe == "paper" else _get_projector_settings(recipe, language.width)
    stage_settings = resolve_stage_settings(recipe, stage, size)
    settings = DtrocrSettings(**vars(stage_settings), projector=projector, language=language)
    return apply_overrides(settings, *overrides)


def _get_projector_settings(recipe: str, language_width: int) -> ProjectorSettings:
    if recipe == "paper":
        return ProjectorSettings(hidden=4 * language_width)
    return ProjectorSettings(hidden=2 * language_width, reach=3, stride=0, ctc=1.0)

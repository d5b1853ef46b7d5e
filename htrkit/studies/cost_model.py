"""Estimate a job's compute and disk usage from the settings that its command will resolve.

Resolving the settings also validates them, so an invalid override is reported before any job starts.
"""

from dataclasses import dataclass

from htrkit.analysis.pca_settings import DEFAULT_VARIANCE_FRACTIONS, resolve_pca_settings
from htrkit.data.dataset import Dataset
from htrkit.data.label_selection import parse_label_budget
from htrkit.data.line_transform import CANVAS_WIDTH, count_strips
from htrkit.models.external_encoder import ExternalEncoderSettings
from htrkit.models.transformer import TransformerSettings
from htrkit.objectives import resolve_objective
from htrkit.objectives.mae import MAE
from htrkit.studies.config import RenderConfig, StudyConfig
from htrkit.studies.jobs import Job, JobInput
from htrkit.tasks.ctc import FinetuneSettings
from htrkit.tasks.finetuning import resolve_finetuning_settings
from htrkit.tasks.pretraining_settings import get_default_pretraining_steps, resolve_pretraining_settings
from htrkit.tasks.probing import ProbeSettings, resolve_probe_settings
from htrkit.tasks.vlm import VlmSettings
from htrkit.tasks.vlm_settings import (
    resolve_align_settings,
    resolve_dtrocr_settings,
    resolve_language_model_settings,
    resolve_stage_settings,
)
from htrkit.training.schedule import resolve_budget
from htrkit.training.validation import SupervisedSettings

_MISSING_DATASET_LINE_COUNT = 10_000
_TYPICAL_STRIP_COUNT, _TYPICAL_CHARACTER_COUNT = 190, 45  # per line
# The cost of a pretraining step, in forward and backward passes of the encoder.
_ENCODER_PASSES = {"mae": 0.4, "simmim": 1.0, "ijepa": 1.0, "vjepa2": 1.1, "siglip": 1.1, "moco": 2.7}
_TRAINING_TO_INFERENCE_RATIO = 3  # forward and backward, relative to forward only
_TROCR_PARAMETER_COUNT, _TROCR_MACS_PER_LINE = 385e6, 50e9
_BYTES_PER_FLOAT = 4


@dataclass(frozen=True)
class CostEstimate:
    """MACs are the multiply-accumulate operations of forward passes that are followed by a backward pass."""

    transformer_macs: float = 0
    recurrent_macs: float = 0  # LSTMs and convolutions
    line_count: int = 0  # lines rendered, exported or imported
    budget_minutes: float = 0  # replaces the MACs of training if the budget is a duration
    disk_bytes: float = 0


def count_training_lines(config: StudyConfig, dataset_inputs: dict[str, JobInput]) -> dict[str, int]:
    """Return the number of training lines for each value of `Job.dataset_name`."""
    line_counts = {
        name: len(Dataset(item.path).get_split_indices("train")) if item.path.exists() else _MISSING_DATASET_LINE_COUNT
        for name, item in dataset_inputs.items()
    }
    line_counts |= {name: source.lines for name, source in config.datasets.items() if isinstance(source, RenderConfig)}
    return line_counts | {"": sum(line_counts.values()), "synthetic": config.synthetic.lines}


def estimate_cost(job: Job, config: StudyConfig, line_count: int) -> CostEstimate:
    """Estimate the cost of `job` on a dataset of `line_count` training lines."""
    if not job.is_training:
        return CostEstimate(line_count=line_count, disk_bytes=line_count * (6e3 if job.stage == "render" else 35e3))
    recipe, size, overrides = config.recipe, config.size, job.training_config.settings
    encoder_settings = job.encoder_settings or resolve_pretraining_settings(MAE, recipe, size, False).encoder
    strip_count = count_strips(CANVAS_WIDTH) if encoder_settings.line_transform.canvas else _TYPICAL_STRIP_COUNT
    encoder_parameter_count = _estimate_parameter_count(encoder_settings)

    def estimate_training(
        batch_size: int, default_steps: int, transformer_macs: float, recurrent_macs: float, parameter_count: float
    ) -> CostEstimate:
        """`transformer_macs` and `recurrent_macs` are per sample."""
        budget = resolve_budget(job.training_config.steps, job.training_config.minutes, default_steps)
        sample_count = (budget.steps or 0) * batch_size
        return CostEstimate(
            sample_count * transformer_macs,
            sample_count * recurrent_macs,
            budget_minutes=budget.minutes or 0,
            disk_bytes=_BYTES_PER_FLOAT * parameter_count,
        )

    def estimate_supervised_training(
        settings: SupervisedSettings, transformer_macs: float, recurrent_macs: float, parameter_count: float
    ) -> CostEstimate:
        step_count = settings.count_steps(line_count)
        return estimate_training(
            settings.optimiser.batch, step_count, transformer_macs, recurrent_macs, parameter_count
        )

    def estimate_probes(
        settings: ProbeSettings, label_counts: list[int], feature_width: int, frozen_parameter_count: float
    ) -> CostEstimate:
        """One BiLSTM head is trained per entry of `label_counts`, on features that are computed once."""
        lstm_macs = strip_count * 8 * settings.hidden * (feature_width + settings.hidden)
        head_costs = [
            estimate_training(settings.optimiser.batch, settings.count_steps(label_count), 0, lstm_macs, 0)
            for label_count in label_counts
        ]
        return CostEstimate(
            frozen_parameter_count * strip_count * max(label_counts) / _TRAINING_TO_INFERENCE_RATIO,
            sum(cost.recurrent_macs for cost in head_costs),
            budget_minutes=sum(cost.budget_minutes for cost in head_costs),
            disk_bytes=_BYTES_PER_FLOAT * frozen_parameter_count + 1e6,
        )

    if job.stage == "pretrain" and job.pretraining:
        is_synthetic, size = job.dataset_name == "synthetic", job.pretraining.size
        pretraining = resolve_pretraining_settings(
            resolve_objective(job.variant), recipe, size, is_synthetic, overrides
        )
        parameter_count = _estimate_parameter_count(pretraining.encoder)
        macs = _ENCODER_PASSES.get(job.variant, 1) * parameter_count * strip_count
        step_count = get_default_pretraining_steps(recipe, size)
        return estimate_training(pretraining.optimiser.batch, step_count, macs, 0, parameter_count)
    if config.probe and job.stage in ("probe", "budgets"):
        label_counts = [line_count]
        if job.stage == "budgets":
            label_counts = [parse_label_budget(budget, line_count) for budget in config.probe.labels]
        probe_settings = resolve_probe_settings(recipe, overrides)
        return estimate_probes(probe_settings, label_counts, encoder_settings.width, encoder_parameter_count)
    if config.pca and job.stage == "pca":
        mode_count = 3 if job.variant == "line" else 2  # in the strip basis, bot+null equals bot
        probe_count = 1 + len(config.pca.variance or DEFAULT_VARIANCE_FRACTIONS) * mode_count
        sweep_cost = estimate_probes(resolve_pca_settings(recipe, overrides).probe, [line_count] * probe_count, 256, 0)
        gram_entry_count = min(line_count, 20_000) ** 2 if job.variant == "line" else 0
        return CostEstimate(
            gram_entry_count * 65_536,
            sweep_cost.recurrent_macs,
            budget_minutes=sweep_cost.budget_minutes,
            disk_bytes=_BYTES_PER_FLOAT * gram_entry_count + 2e6,
        )
    if job.stage == "gaps":
        macs = (
            (len(job.encoder_jobs) + len(job.external_encoders) + 1)
            * encoder_parameter_count
            * strip_count
            * min(line_count, 4000)
        )
        return CostEstimate(macs / _TRAINING_TO_INFERENCE_RATIO)
    if job.stage == "lm":
        lm_settings = resolve_language_model_settings(size, overrides)
        parameter_count = _estimate_parameter_count(lm_settings.language)
        macs = parameter_count * lm_settings.language.context
        return estimate_training(lm_settings.optimiser.batch, lm_settings.default_steps, macs, 0, parameter_count)

    decoder_settings = resolve_language_model_settings(size).language
    decoder_parameter_count = _estimate_parameter_count(decoder_settings)
    prefix_length = strip_count if recipe == "paper" else _TYPICAL_CHARACTER_COUNT
    decoder_macs = decoder_parameter_count * (_TYPICAL_CHARACTER_COUNT + prefix_length)
    if job.variant == "crnn":
        crnn_settings = resolve_finetuning_settings(FinetuneSettings, recipe, "crnn", overrides)
        parameter_count = 10e6 if recipe == "paper" else 0.4e6
        return estimate_supervised_training(crnn_settings, 0, parameter_count * strip_count, parameter_count)
    if job.variant == "trocr":
        trocr_settings = resolve_stage_settings(recipe, job.stage, "trocr", overrides)
        return estimate_supervised_training(trocr_settings, _TROCR_MACS_PER_LINE, 0, _TROCR_PARAMETER_COUNT)
    if job.variant == "dtrocr":
        dtrocr_settings = resolve_dtrocr_settings(recipe, job.stage, size, overrides)
        return estimate_supervised_training(dtrocr_settings, decoder_macs, 0, decoder_parameter_count)
    is_control = job.variant == "random"
    vlm_settings: VlmSettings
    if job.stage == "align":
        vlm_settings = resolve_align_settings(recipe, size, decoder_settings.width, overrides, control=is_control)
    else:
        vlm_settings = resolve_stage_settings(recipe, job.stage, size, overrides, control=is_control)
    encoder_macs = encoder_parameter_count * strip_count
    if not vlm_settings.encoder_rate:  # a frozen encoder has no backward pass
        encoder_macs /= _TRAINING_TO_INFERENCE_RATIO
    parameter_count = encoder_parameter_count + decoder_parameter_count
    return estimate_supervised_training(vlm_settings, decoder_macs + encoder_macs, 0, parameter_count)


def _estimate_parameter_count(settings: TransformerSettings | ExternalEncoderSettings) -> float:
    """Count the attention and SwiGLU weights, which is also the number of MACs per token."""
    if isinstance(settings, ExternalEncoderSettings):
        return settings.parameter_count
    return settings.depth * settings.width**2 * (4 + 3 * settings.mlp_ratio)

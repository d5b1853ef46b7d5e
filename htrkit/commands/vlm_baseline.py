"""`htrkit vlm baseline`: the paper's supervised baselines, trained on synthetic lines and then on real lines."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from tokenizers import Tokenizer

from htrkit.commands.finetune import run_finetuning
from htrkit.core.errors import UserError, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.core.paths import Paths, to_paths
from htrkit.data.dataset import Dataset
from htrkit.data.label_selection import LabeledSplits, select_labels
from htrkit.data.tokenization import sample_texts, train_tokenizer
from htrkit.models.encoder import SIZES, Encoder, EncoderSettings
from htrkit.models.language_model import LanguageModel
from htrkit.models.serialization import ImageEncoder, read_weights
from htrkit.models.trocr import DEFAULT_CHECKPOINT, TrocrDecoder, fetch_trocr
from htrkit.models.vlm_decoder import VlmDecoder
from htrkit.runtime.seeding import seed_torch
from htrkit.storage.results import ScoredResult
from htrkit.tasks.initialization import create_random_weight_source, load_weight_source, require_same_architecture
from htrkit.tasks.options import TrainingKeywords, TrainingOptions
from htrkit.tasks.run_lifecycle import create_context
from htrkit.tasks.vlm import Vlm, VlmSettings
from htrkit.tasks.vlm_settings import (
    BASELINES,
    DtrocrSettings,
    get_crnn_overrides,
    resolve_dtrocr_settings,
    resolve_stage_settings,
)
from htrkit.tasks.vlm_training import run_vlm_training
from htrkit.training.schedule import Budget

_SYNTHETIC_BUDGET_FRACTION = 0.2  # of --steps or --minutes


def vlm_baseline(
    model: str,
    data: Paths,
    *,
    size: str | None = None,
    checkpoint: StrPath | None = None,
    lm: StrPath | None = None,
    init: StrPath | None = None,
    labels: int | str | None = None,
    split: str = "test",
    **training: Unpack[TrainingKeywords],
) -> ScoredResult:
    """Train and evaluate "dtrocr", "trocr" or "crnn". Calling it again resumes.

    If `data` has both synthetic and real datasets, a separate run first uses 20% of the budget on the synthetic ones.
    """
    require_choice("baseline", model, BASELINES)
    options, datasets = TrainingOptions(**training), list(map(Dataset, to_paths(data)))
    model_specific_options = ("size", size, "dtrocr"), ("lm", lm, "dtrocr"), ("checkpoint", checkpoint, "trocr")
    for option_name, value, required_model in model_specific_options:
        if value is not None and (model != required_model or init):
            raise UserError(f"--{option_name} applies only to {required_model} without --init; omit it")
    run_stage = partial(_run_stage, model, size=size, checkpoint=checkpoint, lm=lm)
    real_datasets = [dataset for dataset in datasets if not dataset.synthetic]
    synthetic_datasets = [dataset for dataset in datasets if dataset.synthetic]
    if not (real_datasets and synthetic_datasets):
        return run_stage(datasets, init, labels, split, options)
    select_labels(real_datasets, labels, split, options.seed)  # validates the arguments before the first stage
    synthetic_options = replace(
        _scale_budget(options, _SYNTHETIC_BUDGET_FRACTION),
        output=options.output and Path(f"{Path(options.output).resolve()}-synthetic"),
    )
    try:  # runs on other real datasets may share this run, so `force` overwrites it only if it cannot be reused
        synthetic_result = run_stage(synthetic_datasets, init, None, "val", replace(synthetic_options, force=False))
    except UserError:
        if not options.force:
            raise
        synthetic_result = run_stage(synthetic_datasets, init, None, "val", synthetic_options)
    real_options = _scale_budget(options, 1 - _SYNTHETIC_BUDGET_FRACTION)
    return run_stage(real_datasets, synthetic_result.path, labels, split, real_options)


def _scale_budget(options: TrainingOptions, fraction: float) -> TrainingOptions:
    if options.steps is None and options.minutes is None:
        return options
    budget = Budget(options.steps, options.minutes).scale(fraction)
    return replace(options, steps=budget.steps, minutes=budget.minutes)


def _run_stage(
    baseline: str,
    datasets: list[Dataset],
    init: StrPath | None,
    labels: int | str | None,
    split: str,
    options: TrainingOptions,
    *,
    size: str | None,
    checkpoint: StrPath | None,
    lm: StrPath | None,
) -> ScoredResult:
    source, weights = load_weight_source(init) if init else (None, None)
    if source and source.origin["method"] != baseline:
        raise UserError(
            f"{init}: is not a {baseline} run; omit --init, or specify a run of `htrkit vlm baseline {baseline}`"
        )
    recipe, stage = options.recipe, "synthetic" if datasets[0].synthetic else "real"
    if baseline == "crnn":
        dataset_paths = [dataset.path for dataset in datasets]
        overrides = get_crnn_overrides(recipe, stage)
        return run_finetuning(init or baseline, dataset_paths, labels, None, split, options, overrides)
    splits = select_labels(datasets, labels, split, options.seed)
    context = create_context(options)
    size = source.origin["size"] if source else "trocr" if baseline == "trocr" else size or context.default_size
    settings: VlmSettings
    if baseline == "trocr":
        settings = resolve_stage_settings(recipe, stage, size, *options.read_overrides())
    else:
        require_choice("size", size, SIZES)
        fixed_fields = ["language", "projector"]
        architecture = (
            {name: weights.metadata[VlmDecoder.STORAGE_KEY][name] for name in fixed_fields} if weights else {}
        )
        settings = resolve_dtrocr_settings(recipe, stage, size, architecture, *options.read_overrides())
        if init:
            stored_settings = resolve_dtrocr_settings(recipe, stage, size, architecture)
            require_same_architecture(init, stored_settings, settings, fixed_fields)

    name = f"{baseline}-{size}" if baseline == "dtrocr" else baseline
    source = source or create_random_weight_source(name, baseline, size, recipe, options.seed)
    if weights:
        encoder, head = weights.load_recognizer()
    elif isinstance(settings, DtrocrSettings):
        language_weights = read_weights(Path(lm), "language") if lm else None
        tokenizer = language_weights.load_language_model().tokenizer if language_weights else None
        encoder, head = _build_dtrocr(settings, tokenizer, splits, options)
        if language_weights:
            fingerprint = f"{source.fingerprint}+{language_weights.fingerprint}"
            source = replace(source, fingerprint=fingerprint, input_paths=to_paths(lm))
    else:
        encoder, head = fetch_trocr(str(checkpoint or DEFAULT_CHECKPOINT))
        source = replace(source, fingerprint=str(checkpoint or DEFAULT_CHECKPOINT), input_paths=to_paths(checkpoint))
    assert isinstance(head, VlmDecoder | TrocrDecoder)
    source = replace(source, origin=source.origin | {"stage": stage})
    model = Vlm(encoder, head, settings, context.buckets_per_octave)
    name_suffix = f"from-{source.fingerprint}" if init else Path(checkpoint or lm or "").name
    return run_vlm_training(source, model, splits, options, context, name, name_suffix)


def _build_dtrocr(
    settings: DtrocrSettings, tokenizer: Tokenizer | None, splits: LabeledSplits, options: TrainingOptions
) -> tuple[ImageEncoder, VlmDecoder]:
    """DTrOCR is decoder-only: its encoder has depth 0 and only embeds the strips."""
    language_settings, is_paper_recipe = settings.language, options.recipe == "paper"
    width, vocabulary_size = language_settings.width, language_settings.vocabulary
    tokenizer = tokenizer or train_tokenizer(sample_texts(splits.train), vocabulary_size)
    if (token_count := tokenizer.get_vocab_size() + 1) > vocabulary_size:
        raise UserError(
            f"--lm has {token_count:,} tokens, but the vocabulary size is {vocabulary_size:,}; "
            f"add --set vocabulary={token_count}"
        )
    with seed_torch(options.seed):
        encoder = Encoder(
            EncoderSettings(0, width, language_settings.heads, canvas=is_paper_recipe, contrast=not is_paper_recipe)
        )
        return encoder, VlmDecoder(width, settings.projector, LanguageModel(language_settings, tokenizer))

"""`htrkit vlm align` and `tune`: the three training stages that connect an encoder to a language model."""

from dataclasses import replace
from typing import Unpack

from htrkit.core.console import log_message
from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath
from htrkit.core.paths import Paths, to_paths
from htrkit.data.dataset import Dataset
from htrkit.data.label_selection import select_labels
from htrkit.models.vlm_decoder import VlmDecoder
from htrkit.runtime.seeding import seed_torch
from htrkit.storage.results import ScoredResult
from htrkit.tasks.initialization import WeightSource, is_random_source, load_initial_model, load_weight_source
from htrkit.tasks.options import TrainingKeywords, TrainingOptions
from htrkit.tasks.run_lifecycle import create_context
from htrkit.tasks.vlm import Vlm
from htrkit.tasks.vlm_settings import resolve_align_settings, resolve_stage_settings
from htrkit.tasks.vlm_training import run_vlm_training


def vlm_align(
    encoder: StrPath, data: Paths, *, lm: StrPath, size: str | None = None, **training: Unpack[TrainingKeywords]
) -> ScoredResult:
    """Stage 1: train a projector from `encoder` (a run, or "random") to the language model `lm`, on rendered lines."""
    options = TrainingOptions(**training)
    recipe, seed = options.recipe, options.seed
    splits = select_labels(list(map(Dataset, to_paths(data))), None, "val", seed)
    context = create_context(options)
    if not all(subset.dataset.synthetic for subset in splits.train):
        log_message("Stage 1 is intended for rendered lines; with real lines, their labels leak into later stages")
    language_source, language_weights = load_weight_source(lm, "language")
    language_model, language_size = language_weights.load_language_model(), language_source.origin["size"]
    is_control = is_random_source(encoder)
    initial_model = load_initial_model(encoder, size or (language_size if is_control else None), recipe, seed, context)
    encoder_size = initial_model.origin["size"]
    size = "large" if (language_size, encoder_size) == ("base", "large") else language_size
    settings = resolve_align_settings(
        recipe,
        size,
        language_model.settings.width,
        *options.read_overrides(),
        control=is_control,
        encoder_size=encoder_size,
    )
    with seed_torch(seed):
        head = VlmDecoder(initial_model.encoder.settings.width, settings.projector, language_model)
    vlm_metadata = {"encoder": initial_model.name, "size": size, "control": is_control, "recipe": recipe}
    weight_source = WeightSource(
        initial_model.name,
        f"{initial_model.fingerprint}+{language_source.fingerprint}",
        initial_model.origin | {"stage": "align", "vlm": vlm_metadata},
        initial_model.input_paths + language_source.input_paths,
    )
    model = Vlm(initial_model.encoder, head, settings, context.buckets_per_octave)
    name_parts = "align", initial_model.name, language_source.name
    return run_vlm_training(weight_source, model, splits, options, context, *name_parts)


def vlm_tune(
    run: StrPath,
    data: Paths,
    *,
    unfreeze: bool = False,
    labels: int | str | None = None,
    split: str = "test",
    **training: Unpack[TrainingKeywords],
) -> ScoredResult:
    """Stage 2: train and evaluate the projector and the language model. Stage 3 (`unfreeze`) adds the encoder."""
    options = TrainingOptions(**training)
    weight_source, weights = load_weight_source(run)
    origin = weight_source.origin
    previous_stage = origin.get("stage")
    if previous_stage in ("synthetic", "real"):
        raise UserError(f"{run}: is a baseline; run `htrkit vlm baseline {origin['method']} DATA --init {run}`")
    if not previous_stage or VlmDecoder.STORAGE_KEY not in weights.metadata:
        raise UserError(f"{run}: has no projector; run `htrkit vlm align {run} --lm LM SYNTHETIC_DATA` first")
    if unfreeze and previous_stage == "align":
        raise UserError(
            f"{run}: has completed only stage 1; run `htrkit vlm tune {run} DATA` first, without --unfreeze"
        )
    splits = select_labels(list(map(Dataset, to_paths(data))), labels, split, options.seed)
    context = create_context(options)
    stage, vlm_metadata = "unfreeze" if unfreeze else "tune", origin["vlm"]
    settings = resolve_stage_settings(
        options.recipe,
        stage,
        vlm_metadata["size"],
        *options.read_overrides(),
        control=vlm_metadata["control"],
        encoder_size=origin["size"],
    )
    if vlm_metadata["recipe"] != options.recipe:
        log_message(f"{run}: was aligned with --recipe {vlm_metadata['recipe']}, and retains that recipe's projector")
    encoder, head = weights.load_recognizer()
    assert isinstance(head, VlmDecoder)
    weight_source = replace(weight_source, origin=origin | {"stage": stage})
    model = Vlm(encoder, head, settings, context.buckets_per_octave)
    name_parts = stage, vlm_metadata["encoder"], f"from-{weight_source.fingerprint}"
    return run_vlm_training(weight_source, model, splits, options, context, *name_parts)

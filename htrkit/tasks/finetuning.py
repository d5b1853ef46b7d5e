"""Construction of a CTC fine-tuning task: its settings, initial model, head and sampler."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from htrkit.core.console import log_message
from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath
from htrkit.data.charset_folding import select_folding_charset
from htrkit.data.ctc_targets import CharacterEncoder, CtcTargets, build_ctc_targets
from htrkit.data.line_transform import LineTransform
from htrkit.data.sampling import CTC_LENGTH_MULTIPLE, DatasetSubset, create_sampler
from htrkit.data.tokenization import pack_ctc_targets
from htrkit.models.crnn import CrnnEncoder
from htrkit.models.ctc_head import CtcHead
from htrkit.runtime.context import ExecutionContext
from htrkit.runtime.seeding import seed_torch
from htrkit.settings import Overrides, apply_overrides
from htrkit.tasks.batches import create_image_loader
from htrkit.tasks.ctc import CtcRecognizer, FinetuneSettings, estimate_squeeze, get_recipe_settings
from htrkit.tasks.initialization import (
    InitialModel,
    build_random_encoder,
    create_random_weight_source,
    load_initial_model,
    require_same_architecture,
)
from htrkit.tasks.options import TrainingOptions
from htrkit.tasks.supervised import SupervisedTask
from htrkit.text.charset import build_charset, count_required_frames

SettingsT = TypeVar("SettingsT", bound=FinetuneSettings)

_PRETRAINED_CONVNET_SETTINGS = {"optimiser.lr": 1e-3, "plain_epochs": 0}
_MIN_ALIGNABLE_FRACTION = 0.98  # of the lines; below it, a pretrained network's `squeeze` is reduced


def resolve_finetuning_settings(
    settings_type: type[SettingsT],
    recipe: str,
    size: str,
    *overrides: Overrides,
    initial_model: InitialModel | None = None,
) -> SettingsT:
    """Apply `overrides` to the settings of `recipe`. They must not change `initial_model`'s architecture."""
    is_recognizer = initial_model is not None and "labels" in initial_model.origin
    defaults = settings_type(**vars(get_recipe_settings(recipe, size, is_recognizer)))
    if initial_model is None:
        return apply_overrides(defaults, *overrides)
    fixed_fields = ["crnn"]
    if isinstance(initial_model.encoder, CrnnEncoder):
        defaults = replace(defaults, crnn=initial_model.encoder.settings)
    if is_recognizer and defaults.crnn.convnet and recipe != "paper":
        defaults = apply_overrides(defaults, _PRETRAINED_CONVNET_SETTINGS)
    if head := initial_model.head:
        defaults = replace(defaults, hidden=head.hidden, layers=head.layers, shortcut=head.shortcut)
        fixed_fields += ["hidden", "layers", "shortcut"]
    settings = apply_overrides(defaults, *overrides)
    require_same_architecture(initial_model.name, defaults, settings, fixed_fields)
    return settings


def initialize_finetuning(
    source: StrPath,
    size: str | None,
    options: TrainingOptions,
    context: ExecutionContext,
    settings_type: type[SettingsT],
) -> tuple[InitialModel, SettingsT]:
    """Return the initial model and the settings. `source` is "crnn", "random", a run directory or a weights file."""
    recipe, seed = options.recipe, options.seed
    if source != "crnn":
        initial_model = load_initial_model(source, size, recipe, seed, context)
        settings = resolve_finetuning_settings(
            settings_type, recipe, initial_model.origin["size"], *options.read_overrides(), initial_model=initial_model
        )
        return initial_model, settings
    if size:
        raise UserError("--size does not apply to crnn; for a larger model use --set channels=64 --set hidden=256")
    settings = resolve_finetuning_settings(settings_type, recipe, "crnn", *options.read_overrides())
    weight_source = create_random_weight_source("crnn", "crnn", "crnn", recipe, seed)
    return InitialModel(**vars(weight_source), encoder=build_random_encoder(settings.crnn, seed)), settings


def build_finetuning_task(
    initial_model: InitialModel,
    settings: FinetuneSettings,
    labeled_subsets: Sequence[DatasetSubset],
    seed: int,
    context: ExecutionContext,
    extra_charset: str = "",
    extend_sources: Callable[[list[DatasetSubset]], list[DatasetSubset]] = list,
) -> SupervisedTask:
    """Build the model and the sampler.

    `extend_sources` maps the trainable lines of `labeled_subsets` to the sampler's sources. `extra_charset` must
    contain the symbols of any lines that it adds.
    """
    encoder = initial_model.encoder
    if isinstance(encoder, CrnnEncoder) and _requires_squeeze_estimate(encoder, labeled_subsets):
        current_squeeze = encoder.settings.squeeze
        estimated_squeeze = estimate_squeeze(labeled_subsets, encoder.settings.straighten)
        if initial_model.head:
            squeeze = min(current_squeeze, estimated_squeeze)
        else:
            squeeze = current_squeeze or estimated_squeeze
        encoder.settings = replace(encoder.settings, squeeze=squeeze)
    line_transform = encoder.settings.line_transform
    folding_charset = select_folding_charset(labeled_subsets, settings.ascii, settings.commonest)
    all_targets = [_build_subset_targets(subset, line_transform, folding_charset) for subset in labeled_subsets]
    charset = build_charset([extra_charset, *(targets.character_encoder.charset for targets in all_targets)])
    head = _build_head(initial_model, charset, settings, seed)
    if initial_model.head and (new_symbols := head.charset[len(initial_model.head.charset) :]):
        log_message(f"New in the charset: {' '.join(new_symbols)}")
    character_encoder = CharacterEncoder(head.charset, folding_charset)
    subsets = [DatasetSubset(targets.dataset, targets.indices[targets.usable_positions]) for targets in all_targets]
    sampler = create_sampler(
        extend_sources(subsets),
        settings.optimiser.batch,
        seed,
        line_transform,
        context,
        lambda texts: pack_ctc_targets(character_encoder(texts)),
        length_multiple=CTC_LENGTH_MULTIPLE,
    )
    return SupervisedTask(
        "finetune",
        initial_model,
        CtcRecognizer(encoder, head, settings),
        settings,
        create_loader=lambda _: create_image_loader(sampler, settings.plain_epochs),
        skipped=[item for targets in all_targets for item in targets.skipped],
        folded_percentage=max(targets.folded_percentage for targets in all_targets),
    )


def _requires_squeeze_estimate(encoder: CrnnEncoder, subsets: Sequence[DatasetSubset]) -> bool:
    """The built-in network was trained at one horizontal scale, which it retains while CTC has enough frames."""
    if not (encoder.settings.convnet and encoder.settings.squeeze):
        return not encoder.settings.canvas
    for subset in subsets:
        indices = subset.select_evenly_spaced(1000)
        required_counts = list(map(count_required_frames, subset.dataset.read_strings("text", indices)))
        frame_counts = encoder.settings.line_transform.count_frames(subset.dataset, indices)
        if (frame_counts >= required_counts).mean() < _MIN_ALIGNABLE_FRACTION:
            return True
    return False


def _build_subset_targets(subset: DatasetSubset, line_transform: LineTransform, folding_charset: str) -> CtcTargets:
    dataset, indices = subset.dataset, subset.indices
    if dataset.synthetic:  # may be too large to decode in full, and straightening barely changes its widths
        frame_counts = line_transform.estimate_frame_counts(dataset.widths[indices])
    else:
        frame_counts = line_transform.count_frames(dataset, indices)
    return build_ctc_targets(dataset, indices, frame_counts, folding_charset)


def _build_head(initial_model: InitialModel, charset: str, settings: FinetuneSettings, seed: int) -> CtcHead:
    with seed_torch(seed):
        if initial_model.head:
            return initial_model.head.extend_charset(charset)
        width = initial_model.encoder.settings.width
        return CtcHead(width, settings.hidden, charset, settings.layers, settings.shortcut)

"""The supervised run of a VLM stage or of a decoder baseline."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from htrkit.core.errors import SkippedItem, UserError
from htrkit.data.dataset import split_into_chunks
from htrkit.data.label_selection import LabeledSplits
from htrkit.data.sampling import DatasetSubset, count_lines, create_sampler
from htrkit.inference.feature_cache import create_lazy_features
from htrkit.models.trocr import TrocrEncoder
from htrkit.models.vlm_decoder import VlmDecoder
from htrkit.runtime.context import ExecutionContext
from htrkit.storage.results import ScoredResult
from htrkit.tasks.batches import BatchLoader, create_feature_loader, create_image_loader
from htrkit.tasks.initialization import WeightSource
from htrkit.tasks.options import TrainingOptions
from htrkit.tasks.supervised import SupervisedTask, run_supervised_task
from htrkit.tasks.vlm import Vlm
from htrkit.text.charset import count_required_frames

_MAX_SYNTHETIC_EVALUATION_LINES = 200  # decoding is slow while the decoder is untrained
_MAX_CACHED_LINES = 50_000  # with --minutes, larger datasets are not expected to reach a second epoch


def run_vlm_training(
    weight_source: WeightSource,
    model: Vlm,
    splits: LabeledSplits,
    options: TrainingOptions,
    context: ExecutionContext,
    *name_parts: str,
) -> ScoredResult:
    """Train and evaluate `model`. The features of a frozen encoder are cached if they will be reused."""
    if splits.validation[0].dataset.synthetic:
        splits = replace(
            splits, validation=_subsample_lines(splits.validation), evaluation=_subsample_lines(splits.evaluation)
        )
    settings, encoder, skipped = model.settings, model.encoder, list[SkippedItem]()
    subsets = [_filter_trainable_lines(model, subset, skipped) for subset in splits.train]
    batch_size, line_transform = settings.optimiser.batch, encoder.settings.line_transform
    sampler = create_sampler(subsets, batch_size, options.seed, line_transform, context, model.pack_texts)
    line_count = count_lines(subsets)
    step_count = options.resolve_budget(settings.count_steps(line_count)).steps
    has_multiple_epochs = step_count * batch_size >= 2 * line_count if step_count else line_count <= _MAX_CACHED_LINES

    def create_loader(temporary_directory: Path) -> BatchLoader:
        features_vary = settings.encoder_rate or settings.augmentation
        if features_vary or not has_multiple_epochs or isinstance(encoder, TrocrEncoder):
            return create_image_loader(sampler, settings.plain_epochs)
        cache = create_lazy_features(encoder.to(context.device), subsets, context, temporary_directory)
        if cache.cached is None:
            return create_image_loader(sampler, settings.plain_epochs)
        if context.device.type != "cpu":  # loader processes cannot run the encoder
            cache.compute_all()
        return create_feature_loader(sampler, cache)

    task = SupervisedTask("vlm", weight_source, model, settings, create_loader, skipped)
    return run_supervised_task(task, splits, options, context, "vlm", *name_parts)


def _subsample_lines(subsets: list[DatasetSubset]) -> list[DatasetSubset]:
    return [
        DatasetSubset(subset.dataset, subset.select_evenly_spaced(_MAX_SYNTHETIC_EVALUATION_LINES))
        for subset in subsets
    ]


def _filter_trainable_lines(model: Vlm, subset: DatasetSubset, skipped: list[SkippedItem]) -> DatasetSubset:
    """Remove the lines that exceed the context length or have too few frames for CTC, appending them to `skipped`.

    A dataset can have millions of lines, so a text is read only if its byte count does not prove it within both limits.
    """
    dataset, context_length = subset.dataset, model.context_length
    byte_counts = dataset.text_byte_counts[subset.indices]
    frame_counts = model.encoder.settings.line_transform.count_frames(dataset, subset.indices)
    has_ctc_loss = isinstance(model.head, VlmDecoder) and model.head.letters is not None
    is_trainable = (byte_counts < context_length) & ((2 * byte_counts <= frame_counts) | (not has_ctc_loss))
    undecided_positions = np.flatnonzero(~is_trainable)
    for positions in split_into_chunks(undecided_positions[np.argsort(subset.indices[undecided_positions])], 4096):
        line_ids, texts = (dataset.read_strings(field, subset.indices[positions]) for field in ("id", "text"))
        for position, line_id, text in zip(positions, line_ids, texts, strict=True):
            if byte_counts[position] >= context_length and len(model.encode_texts([text])[0]) > context_length:
                skipped.append(SkippedItem(line_id, f"more than {context_length} tokens, the context"))
            elif has_ctc_loss and count_required_frames(text.encode()) > frame_counts[position]:
                skipped.append(SkippedItem(line_id, "more bytes than it has frames"))
            else:
                is_trainable[position] = True
    if not is_trainable.any():
        raise UserError(
            f"{dataset.path}: has no trainable line ({skipped[-1].source} has {skipped[-1].reason}); "
            "start from a larger --set context=N, or from --recipe paper, which does not require one frame per byte"
        )
    return DatasetSubset(dataset, subset.indices[is_trainable])

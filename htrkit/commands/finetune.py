"""`htrkit finetune`: train a recognizer end to end, from an encoder, from another recognizer, or as a new CRNN."""

from typing import Unpack

from htrkit.core.filesystem import StrPath
from htrkit.core.paths import Paths, to_paths
from htrkit.data.dataset import Dataset
from htrkit.data.label_selection import select_labels
from htrkit.settings import Overrides
from htrkit.storage.results import ScoredResult
from htrkit.tasks.ctc import FinetuneSettings
from htrkit.tasks.finetuning import build_finetuning_task, initialize_finetuning
from htrkit.tasks.options import TrainingKeywords, TrainingOptions
from htrkit.tasks.run_lifecycle import create_context
from htrkit.tasks.stored_recipe import apply_recipe_revision
from htrkit.tasks.supervised import resolve_supervised_directory, run_supervised_task


def finetune(
    model: StrPath,
    data: Paths,
    *,
    labels: int | str | None = None,
    size: str | None = None,
    split: str = "test",
    **training: Unpack[TrainingKeywords],
) -> ScoredResult:
    """Train `model` ("crnn", "random" or a run) on `data`, and evaluate it on `split`. Calling it again resumes.

    Multiple datasets are sampled round-robin. `labels` limits each real dataset; the real ones are evaluated together.
    """
    return run_finetuning(model, data, labels, size, split, TrainingOptions(**training))


def run_finetuning(
    model: StrPath,
    data: Paths,
    labels: int | str | None,
    size: str | None,
    split: str,
    options: TrainingOptions,
    recipe_overrides: Overrides | None = None,
) -> ScoredResult:
    """`recipe_overrides` take precedence over the recipe's settings, but not over those of `options`."""
    splits = select_labels(list(map(Dataset, to_paths(data))), labels, split, options.seed)
    context = create_context(options)
    initial_model, settings = initialize_finetuning(model, size, options, context, FinetuneSettings)
    name_parts = "finetune", initial_model.name
    directory = resolve_supervised_directory(splits, options, *name_parts)
    settings = apply_recipe_revision(settings, directory, options, recipe_overrides)
    task = build_finetuning_task(initial_model, settings, splits.train, options.seed, context)
    return run_supervised_task(task, splits, options, context, *name_parts)

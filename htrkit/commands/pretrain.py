"""`htrkit pretrain`: self-supervised training of an encoder."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from tokenizers import Tokenizer

from htrkit.core.console import log_message
from htrkit.core.errors import UserError, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.core.formatting import format_count
from htrkit.core.paths import DATA_ROOT, Paths, to_paths
from htrkit.core.plugins import compute_source_checksum
from htrkit.data.batch import read_batch
from htrkit.data.manifest import find_manifests
from htrkit.data.sampling import count_lines, create_sampler
from htrkit.data.tokenization import pack_texts
from htrkit.models.encoder import SIZES
from htrkit.models.serialization import Weights, read_weights
from htrkit.objectives import OBJECTIVES, resolve_objective
from htrkit.storage.results import PretrainResult
from htrkit.storage.run_directory import RECORD_FILE, RunDirectory
from htrkit.tasks.options import TrainingKeywords, TrainingOptions
from htrkit.tasks.pretraining_inputs import (
    build_objective,
    load_inline_probe_data,
    load_or_train_tokenizer,
    load_training_subsets,
)
from htrkit.tasks.pretraining_monitor import PretrainingMonitor
from htrkit.tasks.pretraining_overlap import SIGNATURES_KEY, record_pretraining_lines
from htrkit.tasks.pretraining_settings import get_default_pretraining_steps, resolve_pretraining_settings
from htrkit.tasks.run_lifecycle import RunSpec, create_context, execute_distributed_run
from htrkit.training.checkpointing import CheckpointManager
from htrkit.training.loop import TrainingSpec, run_training

_MONITORED_LINE_COUNT = 8


def pretrain(
    method: str,
    data: Paths = None,
    *,
    size: str | None = None,
    init: StrPath | None = None,
    probe_data: StrPath | None = None,
    accumulate: int = 1,
    milestones: int = 0,
    **training: Unpack[TrainingKeywords],
) -> PretrainResult:
    """Pretrain on the training splits of `data`, by default every dataset under data/. Calling it again resumes."""
    objective_class = resolve_objective(method)
    options = TrainingOptions(**training)
    recipe, seed = options.recipe, options.seed
    if not 0 <= milestones <= 100:
        raise UserError(f"--milestones is {milestones}; expected an integer from 0 to 100")
    subsets = load_training_subsets(to_paths(data) or _find_default_datasets(), objective_class.needs_text)
    datasets = [subset.dataset for subset in subsets]
    initial_weights = None if init is None else read_weights(Path(init))
    if initial_weights and initial_weights.metadata.get("crnn"):
        raise UserError(f"{init}: is a crnn, but pretraining requires a ViT; omit --init, or specify a pretrained run")
    context = create_context(options)
    distributed = context.distributed
    size = distributed.broadcast_object(size or _read_stored_size(initial_weights, options) or context.default_size)
    require_choice("size", size, SIZES)
    regimes = {"synthetic" if dataset.synthetic else "real" for dataset in datasets}
    regime = "mixed" if len(regimes) > 1 else regimes.pop()
    settings = resolve_pretraining_settings(
        objective_class, recipe, size, regime == "synthetic", *options.read_overrides()
    )
    budget = options.resolve_budget(get_default_pretraining_steps(recipe, size))
    batch_size, line_transform = settings.optimiser.batch, settings.encoder.line_transform
    if not 1 <= accumulate <= batch_size // distributed.world_size:
        raise UserError(
            f"a batch of {batch_size} lines cannot be split into {accumulate} gradient accumulation steps "
            f"on {distributed.world_size} ranks; change --accumulate"
        )
    inline_probe_data = load_inline_probe_data(probe_data, subsets, settings, seed)
    objective = build_objective(method, settings, seed, initial_weights)

    identity = {"method": method, "size": size, "recipe": recipe, "seed": seed}
    dataset_names = [dataset.name for dataset in datasets]
    origin = {**identity, "datasets": dataset_names, "regime": regime, "batch": batch_size, "budget": str(budget)}
    init_suffix = f"from-{initial_weights.fingerprint}" if initial_weights else ""
    run_spec = RunSpec(
        options.resolve_run_directory(method, size, "+".join(dataset_names), init_suffix),
        settings={
            "command": "pretrain",
            **identity,
            "data": [dataset.fingerprint for dataset in datasets],
            "probe_data": inline_probe_data and inline_probe_data.dataset.fingerprint,
            "init": initial_weights and initial_weights.fingerprint,
            "budget": asdict(budget),
            "contrastive_passes": accumulate if objective_class.contrastive else None,
            **asdict(settings),
            **({} if method in OBJECTIVES else {"code": compute_source_checksum(objective_class)}),
        },
        inputs={"data": [dataset.path for dataset in datasets], "init": to_paths(init)},
        metadata=origin,
        force=options.force,
    )
    line_count = count_lines(subsets)
    inherited_labels = initial_weights.origin.get("labels_used", {}) if initial_weights else {}
    training_labels = {f"{method} on {'+'.join(dataset_names)}": line_count} if objective_class.needs_text else {}
    initial_result = PretrainResult(
        run_spec.directory,
        parameters=objective.count_parameters(),
        kernels=context.selection.kernels,
        machine=str(context),
        labels_used=inherited_labels | training_labels,
    )

    def build_training_spec(run: RunDirectory | None) -> TrainingSpec:
        """Every rank must call this function; `run` is None except on rank 0."""
        tokenize = None
        if objective_class.needs_text:
            vocabulary_size = settings.objective.vocabulary
            tokenizer_json = load_or_train_tokenizer(run, initial_weights, subsets, vocabulary_size) if run else ""
            origin["tokenizer"] = tokenizer_json = distributed.broadcast_object(tokenizer_json)
            tokenize = partial(pack_texts, Tokenizer.from_str(tokenizer_json), buckets_per_octave=2)
        sampler = create_sampler(
            subsets, batch_size, seed, line_transform, context, tokenize, accumulation_steps=accumulate
        )
        graph_key = f"{method}{run_spec.settings.get('code', '')} on {regime} lines, {settings}"
        return TrainingSpec(f"{method} {size}", objective, sampler, graph_key=graph_key)

    def train_on_main_rank(run: RunDirectory, _: PretrainResult) -> PretrainResult:
        log_message(f"Pretraining {method}, size {size}, {recipe} recipe, for {budget} at {batch_size} lines per step")
        log_message(f"  on {format_count(line_count, 'training line')} of {', '.join(dataset_names)}")
        context.log_summary()
        if not inline_probe_data:
            log_message("  No labelled real lines to probe on, so the last checkpoint is kept (see --probe-data)")
        if objective_class.contrastive and accumulate > 1:
            log_message(
                f"  --accumulate reduces the contrastive batch from {batch_size} lines to {batch_size // accumulate}"
            )
        origin[SIGNATURES_KEY] = record_pretraining_lines(subsets, initial_weights.origin if initial_weights else {})
        spec = build_training_spec(run)
        if not run.read_result_json():
            run.write_result(asdict(initial_result))
        monitor = PretrainingMonitor(
            run,
            objective,
            context.without_distributed(),
            read_batch(datasets[0], subsets[0].select_evenly_spaced(_MONITORED_LINE_COUNT), line_transform),
            inline_probe_data,
            settings.inline,
            milestones,
            origin,
            initial_result,
        )
        spec = replace(spec, on_log=monitor.compute_metrics, on_checkpoint=monitor.update_result)
        state = run_training(spec, settings.optimiser, budget, context, CheckpointManager(run, "pretrain"))
        return monitor.update_result(state)

    def train_replica() -> None:
        run_training(build_training_spec(None), settings.optimiser, budget, context)

    return execute_distributed_run(run_spec, PretrainResult, train_on_main_rank, train_replica, distributed)


def _find_default_datasets() -> list[Path]:
    directories = [directory for directory in sorted(DATA_ROOT.glob("*")) if find_manifests(directory)]
    if not directories:
        raise UserError(f"no dataset under {DATA_ROOT}/; create one with `htrkit render --lang fr` or `htrkit import`")
    return directories


def _read_stored_size(initial_weights: Weights | None, options: TrainingOptions) -> str | None:
    """Return the size of the resumed run or of `initial_weights`, which overrides the device's default size."""
    if options.output and not options.force and (Path(options.output) / RECORD_FILE).exists():
        return RunDirectory(Path(options.output)).read_record().get("settings", {}).get("size")
    return initial_weights.origin["size"] if initial_weights else None

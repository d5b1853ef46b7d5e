"""`htrkit train`: semi-supervised training of a recognizer on labeled, rendered and unlabeled lines."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Unpack

from htrkit.commands.sources import open_sources
from htrkit.core.console import log_message
from htrkit.core.errors import SettingsMismatchError, UserError, make_no_usable_input_error
from htrkit.core.filesystem import StrPath, create_staging_directory
from htrkit.core.formatting import format_count
from htrkit.core.paths import Paths, to_paths, to_unique_list
from htrkit.core.serialization import require_same_settings
from htrkit.data.dataset import Dataset
from htrkit.data.sampling import count_lines
from htrkit.data.training_history import Origin, find_exposure
from htrkit.data.training_splits import select_training_splits
from htrkit.storage.results import TrainResult
from htrkit.storage.run_directory import RunDirectory
from htrkit.synthesis.fonts import load_fonts
from htrkit.synthesis.matched_lines import render_matched_lines
from htrkit.tasks.initialization import WeightSource, create_random_weight_source, load_initial_model
from htrkit.tasks.options import TrainingKeywords, TrainingOptions
from htrkit.tasks.pretraining_overlap import omit_signatures
from htrkit.tasks.rounds import Round, execute_round, plan_round
from htrkit.tasks.run_lifecycle import RunSpec, create_context
from htrkit.tasks.self_training import StageRunner
from htrkit.tasks.stage_sequence import StageSequence
from htrkit.tasks.starting_model import describe_starting_model, load_starting_model, select_default_encoder
from htrkit.text.external_corpora import load_external_corpora

_MIN_DEFAULT_STEPS, _MIN_DEFAULT_STEPS_FROM_RECOGNIZER = 16_000, 4000
_RENDERED_LINES_PER_MINUTE = 600  # of the training budget


def train(
    sources: Paths,
    *,
    checked: str | Iterable[str] | None = None,
    labels: int | str | None = None,
    text: Paths = None,
    fonts: Paths = None,
    encoder: StrPath | None = None,
    split: str = "test",
    **training: Unpack[TrainingKeywords],
) -> TrainResult:
    """Train on datasets, on exports, which are imported first, and on bare pages, which are segmented first.

    Calling it again resumes, or, if `sources` have changed, trains the next round from the previous round's model.
    `checked` names the pages whose model-labelled lines are correct, as in `import_lines`. `labels` limits the
    transcriptions read before the final evaluation, including those for validation. `text` is additional in-domain
    text. `encoder` provides the first round's weights: a run, or "crnn" for random weights. The default is the
    built-in recognizer for Latin script, otherwise "crnn".
    """
    options = TrainingOptions(**training)
    if options.recipe == "paper":
        raise UserError("--recipe paper does not apply to train; omit --recipe, or use `htrkit finetune`")
    datasets = open_sources(to_paths(sources), options.force, to_unique_list(checked), options.device)
    start_time, context = time.monotonic(), create_context(options).require_single_process("train")
    requested: WeightSource | None = None
    if encoder == "crnn":
        requested = create_random_weight_source("crnn", "crnn", "crnn", options.recipe, options.seed)
    elif encoder is not None:
        requested = load_initial_model(encoder, None, options.recipe, options.seed, context)
    dataset_name = "+".join(dataset.name for dataset in datasets if dataset.has_text.any())
    run_directory = options.resolve_run_directory(
        "train",
        requested.name if requested and requested.input_paths else "",
        dataset_name,
        "" if labels is None else str(_count_budgeted_labels(datasets, labels, split, options.seed)),
    )
    fingerprints = list(dict.fromkeys(dataset.fingerprint for dataset in datasets))
    training_round = plan_round(run_directory, fingerprints, dataset_name, options.force)
    stored_settings = training_round.record.get("settings", {})

    # Neither default encoder has a training history, so the splits do not depend on which is selected.
    origin = requested.origin if requested else {}
    if training_round.starting_weights:
        origin = load_starting_model(training_round, "", options, context)[0].origin
        if not training_round.is_stored:
            _require_continuation(training_round, origin, requested, datasets)
    splits = select_training_splits(datasets, labels, split, options.seed, None if training_round.is_legacy else origin)
    labeled, validation_count = splits.labeled, count_lines(splits.labeled.validation)
    transcriptions = [line for subset in labeled.train for line in subset.read_texts()]
    if encoder is None:
        encoder = "crnn" if training_round.is_stored else select_default_encoder(transcriptions, options)
    initial_model, settings = load_starting_model(training_round, encoder, options, context)
    starting_name = "" if training_round.is_legacy or not initial_model.head else describe_starting_model(initial_model)
    min_steps = _MIN_DEFAULT_STEPS_FROM_RECOGNIZER if starting_name else _MIN_DEFAULT_STEPS
    budget = options.resolve_budget(max(min_steps, settings.count_steps(labeled.label_count)))
    log_message(
        f"{labeled.name}, round {training_round.number}, from the {starting_name or f'encoder {initial_model.name}'}: "
        f"{format_count(labeled.label_count, 'label')} to train on, {validation_count:,} to validate on, "
        f"{format_count(count_lines(splits.unlabeled), 'other line')}"
    )
    corpora = [transcriptions, *load_external_corpora(transcriptions, to_paths(text))]
    usable_fonts, skipped_fonts = load_fonts(to_paths(fonts), worker_count=1)
    if not usable_fonts:
        message = "no usable font; pass other --fonts, or omit the option to use the starter fonts"
        raise make_no_usable_input_error(message, skipped_fonts)

    inherits_encoder = training_round.starting_weights and not requested
    run_spec = RunSpec(
        run_directory,
        settings={
            "command": "train",
            "encoder": stored_settings["encoder"] if inherits_encoder else (requested or initial_model).fingerprint,
            "data": stored_settings.get("data") if training_round.is_stored else "+".join(fingerprints),
            "labels": labeled.label_count + validation_count,
            "text": _compute_digest(corpora),
            "fonts": _compute_digest([font.digest for font in usable_fonts]),
            "split": labeled.split,
            "recipe": options.recipe,
            "seed": options.seed,
            "budget": asdict(budget),
            "train": asdict(settings),
        },
        inputs={
            "data": [dataset.path for dataset in datasets],
            "encoder": requested.input_paths if requested else [],
            "text": to_paths(text),
            "fonts": to_paths(fonts),
        },
        metadata={
            "encoder": omit_signatures(initial_model.origin) | {"name": initial_model.name},
            "dataset": dataset_name,
            "starting_model": starting_name,
        },
        force=options.force,
    )

    def train_and_evaluate(run: RunDirectory, result: TrainResult) -> TrainResult:
        def create_runner() -> StageRunner:
            line_count = budget.steps or int(_RENDERED_LINES_PER_MINUTE * (budget.minutes or 0))
            line_count = min(settings.levers.rendered, line_count)
            directory = stack.enter_context(create_staging_directory(run.path))
            rendered = render_matched_lines(directory, labeled.train, corpora, usable_fonts, line_count, options.seed)
            return StageRunner(splits, corpora, [rendered] if rendered else [], settings, options, context)

        result = replace(result, labels_used=initial_model.origin.get("labels_used", {}), round=training_round.number)
        with ExitStack() as stack:
            return StageSequence(run, result, initial_model, starting_name).execute(create_runner, budget, start_time)

    return execute_round(training_round, run_spec, train_and_evaluate)


def _count_budgeted_labels(datasets: list[Dataset], labels: int | str, split: str, seed: int) -> int:
    splits = select_training_splits(datasets, labels, split, seed, None).labeled
    return splits.label_count + count_lines(splits.validation)


def _require_continuation(
    training_round: Round, origin: Origin, requested: WeightSource | None, datasets: list[Dataset]
) -> None:
    """Raise unless the arguments continue the stored run, whose model has `origin`, with changed sources."""
    run_directory = training_round.run_directory
    if requested:
        stored_encoder = training_round.record["settings"]["encoder"]
        require_same_settings(run_directory, {"encoder": stored_encoder}, {"encoder": requested.fingerprint})
    if not any(dataset.synthetic or find_exposure(origin, dataset).lines.any() for dataset in datasets):
        raise SettingsMismatchError(
            f"{run_directory}: its model was trained on none of the lines in {datasets[0].path}, so this is not its "
            f"next round; specify another -o (with --encoder {run_directory} to start from it), or pass --force"
        )


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

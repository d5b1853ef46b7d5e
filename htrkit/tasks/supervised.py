"""The run of any supervised recognizer: train it, select the best checkpoint on validation lines, and evaluate it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import reduce
from operator import add
from pathlib import Path

from htrkit.core.console import log_message
from htrkit.core.errors import SkippedItem
from htrkit.core.formatting import format_count
from htrkit.data.label_selection import LabeledSplits
from htrkit.data.sampling import DatasetSubset, count_lines
from htrkit.data.training_history import record_training_lines
from htrkit.evaluation.predictions import Predictions, build_predictions
from htrkit.inference.model import Model
from htrkit.models.serialization import read_weights, save_recognizer
from htrkit.runtime.context import ExecutionContext
from htrkit.storage.results import Score, ScoredResult
from htrkit.storage.run_directory import WEIGHTS_FILE, RunDirectory
from htrkit.tasks.batches import BatchLoader, TrainingBatch
from htrkit.tasks.ctc import CtcRecognizer
from htrkit.tasks.initialization import WeightSource
from htrkit.tasks.options import TrainingOptions
from htrkit.tasks.pretraining_overlap import find_pretrained_test_ids, omit_signatures
from htrkit.tasks.run_lifecycle import RunSpec, execute_distributed_run
from htrkit.tasks.vlm import Vlm
from htrkit.training.checkpointing import CheckpointManager, TrainingState
from htrkit.training.loop import TrainingSpec, run_training
from htrkit.training.schedule import Budget
from htrkit.training.validation import SupervisedSettings, is_validation_due, update_best_cer


@dataclass(frozen=True)
class SupervisedTask:
    command: str
    weight_source: WeightSource
    model: CtcRecognizer | Vlm
    settings: SupervisedSettings
    create_loader: Callable[[Path], BatchLoader]  # the argument is a directory for temporary files
    skipped: list[SkippedItem]
    folded_percentage: float = 0.0  # of the training characters, changed by folding


def resolve_supervised_directory(splits: LabeledSplits, options: TrainingOptions, *name_parts: str) -> Path:
    label_suffix = str(splits.label_count) if splits.is_limited else ""
    return options.resolve_run_directory(*name_parts, "on", splits.name, label_suffix)


def run_supervised_task(
    task: SupervisedTask, splits: LabeledSplits, options: TrainingOptions, context: ExecutionContext, *name_parts: str
) -> ScoredResult:
    """Create or resume the run of `task`. The default name of its directory starts with `name_parts`."""
    source, dataset_name, label_count = task.weight_source, splits.name, splits.label_count
    budget = options.resolve_budget(task.settings.count_steps(count_lines(splits.train)))
    run_spec = RunSpec(
        resolve_supervised_directory(splits, options, *name_parts),
        settings={
            "command": task.command,
            "encoder": source.fingerprint,
            "data": "+".join(subset.dataset.fingerprint for subset in splits.train),
            "labels": label_count,
            "split": splits.split,
            "recipe": options.recipe,
            "seed": options.seed,
            "budget": asdict(budget),
            task.command: asdict(task.settings),
        },
        inputs={"data": [subset.dataset.path for subset in splits.train], "encoder": source.input_paths},
        metadata={"encoder": omit_signatures(source.origin) | {"name": source.name}, "dataset": dataset_name},
        force=options.force,
    )

    def train_and_evaluate(run: RunDirectory, _: ScoredResult) -> ScoredResult:
        pretrained_ids = find_pretrained_test_ids(source, splits.split, splits.evaluation)
        is_real = not splits.validation[0].dataset.synthetic
        validation_labels = {f"validation on {dataset_name}": count_lines(splits.validation)} if is_real else {}
        training_labels = {f"fine-tuning on {dataset_name}": label_count} if is_real else {}
        labels_used = source.origin.get("labels_used", {}) | validation_labels
        origin = record_training_lines(source.origin, splits.train)
        origin |= {"labels": label_count, "labels_used": labels_used | training_labels}
        head = task.model.head
        inference_model = Model(task.model.encoder, head, context.with_fp32().without_distributed(), origin)
        state = _train_with_validation(task, splits, inference_model, budget, context, run)

        read_weights(run.path).restore_modules(inference_model.encoder, head)
        predictions = predict_subsets(inference_model, splits.evaluation).exclude_lines(pretrained_ids)
        predictions.save(run, f"{head.kind}-{label_count}")
        score = Score(
            head=head.kind,
            labels=label_count,
            split=splits.split,
            **predictions.compute_metrics(head.charset),
            val_cer=state.notes["val_cer"],
            steps=state.step,
            folded=task.folded_percentage,
        )
        parameter_counts = task.model.count_parameters()
        return ScoredResult(
            run.path,
            results=[score],
            labels_used=labels_used,
            skipped=task.skipped,
            parameters=parameter_counts,
            pretrained_on=pretrained_ids,
        )

    def train_replica() -> None:
        run_training(_create_training_spec(task, run_spec.directory), task.settings.optimiser, budget, context)

    return execute_distributed_run(run_spec, ScoredResult, train_and_evaluate, train_replica, context.distributed)


def _create_training_spec(task: SupervisedTask, temporary_directory: Path) -> TrainingSpec:
    return TrainingSpec(
        task.command,
        task.model,
        task.create_loader(temporary_directory),
        graph_key=task.model.graph_key,
        lr_multipliers=task.model.lr_multipliers,
        get_rng_seed=TrainingBatch.get_rng_seed,
    )


def _train_with_validation(
    task: SupervisedTask,
    splits: LabeledSplits,
    inference_model: Model,
    budget: Budget,
    context: ExecutionContext,
    run: RunDirectory,
) -> TrainingState:
    """`inference_model` shares its modules with `task.model`."""
    model, settings = task.model, task.settings
    checkpoint_manager = CheckpointManager(run, task.command)
    total_count = sum(parameter.numel() for parameter in model.parameters())
    trainable_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    trainable_prefix = f"{trainable_count / 1e6:.2f}M of " if trainable_count < total_count else ""
    log_message(
        f"Training {task.weight_source.name} ({trainable_prefix}{total_count / 1e6:.2f}M parameters) "
        f"on {format_count(splits.label_count, 'label')} of {splits.name}, for {budget}"
    )
    context.log_summary()

    def save_weights(state: TrainingState) -> None:
        origin = {**inference_model.origin, "steps": state.step}
        save_recognizer(run.path / WEIGHTS_FILE, model.encoder, model.head, origin)

    def save_weights_if_unvalidated(state: TrainingState) -> None:
        if "val_cer" not in state.notes:
            save_weights(state)

    def run_validation(state: TrainingState) -> dict[str, float]:
        if not is_validation_due(state, settings.checks):
            return {}
        model.eval()
        cer = predict_subsets(inference_model, splits.validation).count_errors(settings.line_mean).rate
        model.train()
        if update_best_cer(state, cer):
            save_weights(state)
        return {"val_cer": cer}

    spec = replace(
        _create_training_spec(task, run.path), on_log=run_validation, on_checkpoint=save_weights_if_unvalidated
    )
    state = run_training(spec, settings.optimiser, budget, context, checkpoint_manager)
    model.eval()
    return state


def predict_subsets(model: Model, subsets: list[DatasetSubset]) -> Predictions:
    """Transcribe the labeled lines of `subsets` and pair the predictions with their references."""

    def predict_subset(subset: DatasetSubset) -> Predictions:
        texts = [prediction.text for prediction in model.read_dataset(subset.dataset, subset.indices)]
        return build_predictions(subset.dataset, subset.indices, texts)

    return reduce(add, map(predict_subset, subsets))

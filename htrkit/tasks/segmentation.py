"""Train the line detector with the shared training loop, keeping the weights with the best validation F1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from htrkit.core.concurrency import map_in_processes, resolve_worker_count
from htrkit.core.console import log_message, track_progress
from htrkit.core.errors import InvalidInputError, SkippedItem, make_no_usable_input_error
from htrkit.evaluation.segmentation import sum_scores
from htrkit.layout.scoring import score_detector
from htrkit.models.detector_weights import save_detector
from htrkit.models.line_detector import LineDetector, fuse_batch_norm
from htrkit.readers.annotated_pages import AnnotatedPage
from htrkit.runtime.context import ExecutionContext
from htrkit.settings import setting
from htrkit.storage.results import DetectorResult
from htrkit.storage.run_directory import WEIGHTS_FILE, RunDirectory
from htrkit.tasks.segmentation_loss import SegmentationModel
from htrkit.tasks.segmentation_pages import PageTask, prepare_training_pages
from htrkit.tasks.segmentation_sampler import CropSampler
from htrkit.tasks.segmentation_targets import TrainingPage
from htrkit.training.checkpointing import CheckpointManager, TrainingState
from htrkit.training.loop import TrainingSpec, run_training
from htrkit.training.muon import MuonOptimizer
from htrkit.training.optimizer import Optimizer
from htrkit.training.schedule import Budget, OptimizerSettings
from htrkit.training.validation import count_parameters, is_validation_due

_PAGES_PER_WORKER = 20  # fewer do not repay the start of a process


@dataclass(frozen=True)
class DetectorTrainingSettings:
    optimiser: OptimizerSettings
    default_steps: int = setting(1, 1)
    crop_blocks: int = setting(14, 2, 64)  # the side of a training crop, in units of 32 pixels
    marginalia: float = setting(0.5, 0, 1)  # the fraction of pages that also get a copy with added marginal notes
    checks: int = setting(4, 1, 100)  # number of validation passes


def resolve_detector_settings(is_finetuning: bool, has_gpu: bool) -> DetectorTrainingSettings:
    optimizer = OptimizerSettings(batch=16, lr=3e-3, warmup=0.03, beta2=0.98, weight_decay=0.05, clip=2.0)
    if is_finetuning:
        return DetectorTrainingSettings(replace(optimizer, batch=4, lr=2e-4, warmup=0.1), 400, crop_blocks=10)
    if has_gpu:
        return DetectorTrainingSettings(optimizer, 12_000)
    return DetectorTrainingSettings(replace(optimizer, batch=4), 8000, crop_blocks=8)


@dataclass(frozen=True)
class DetectorTask:
    detector: LineDetector
    is_finetuning: bool
    train_pages: Sequence[AnnotatedPage]
    validation_pages: Sequence[AnnotatedPage]
    settings: DetectorTrainingSettings
    seed: int
    origin: Mapping[str, Any]


def fit_detector(task: DetectorTask, budget: Budget, context: ExecutionContext, run: RunDirectory) -> DetectorResult:
    """Without validation pages the last weights are kept. A fine-tuning that never improves keeps its initial ones."""
    detector, settings = task.detector.to(context.device), task.settings
    skipped: list[SkippedItem] = []
    sampler = CropSampler(_prepare_pages(task, skipped), 32 * settings.crop_blocks)
    train_page_count = len(task.train_pages) - len(skipped)
    if task.is_finetuning:  # a few small batches give poor estimates of the statistics
        for module in detector.modules():
            module.train(not isinstance(module, nn.BatchNorm2d))

    def compute_validation_f1() -> float:
        page_scores, _ = score_detector(fuse_batch_norm(detector), task.validation_pages)
        return sum_scores(list(page_scores.values())).f1

    def save_weights(step: int) -> None:
        save_detector(run.path / WEIGHTS_FILE, detector, {**task.origin, "steps": step})

    initial_f1 = None
    if task.is_finetuning and task.validation_pages:
        initial_f1 = compute_validation_f1()
        log_message(f"Validation F1 before training: {initial_f1:.1f}")
        if not (run.path / WEIGHTS_FILE).exists():
            save_weights(0)

    def run_validation(state: TrainingState) -> dict[str, float]:
        if not is_validation_due(state, settings.checks):
            return {}
        metrics = {"val_f1": compute_validation_f1()} if task.validation_pages else {}
        if not metrics or metrics["val_f1"] >= state.notes.get("val_f1", initial_f1 or 0):
            state.notes.update(metrics, kept_step=state.step)
            save_weights(state.step)
        return metrics

    spec = TrainingSpec(
        "detector",
        SegmentationModel(detector, sampler),
        lambda step: [sampler.draw_parameters(np.random.default_rng([task.seed, step]), settings.optimiser.batch)],
        on_log=run_validation,
        graph_key=f"detector {detector.settings} {settings} {task.is_finetuning}",
        optimizer_type=Optimizer if task.is_finetuning else MuonOptimizer,
    )
    state = run_training(spec, settings.optimiser, budget, context, CheckpointManager(run, "detector"))
    return DetectorResult(
        run.path,
        steps=state.step,
        kept_step=state.notes.get("kept_step", 0),
        resumed_from=state.resumed_from,
        loss_first=state.loss_first,
        loss_last=state.loss_last,
        train_pages=train_page_count,
        val_pages=len(task.validation_pages),
        val_f1=state.notes.get("val_f1", initial_f1),
        initial_val_f1=initial_f1,
        parameters=count_parameters(detector=detector),
        skipped=skipped,
    )


def _prepare_pages(task: DetectorTask, skipped: list[SkippedItem]) -> list[TrainingPage]:
    page_tasks = [
        PageTask(index, page, task.settings.marginalia, task.seed) for index, page in enumerate(task.train_pages)
    ]
    worker_count = min(resolve_worker_count(None), len(page_tasks) // _PAGES_PER_WORKER)
    prepared: dict[int, list[TrainingPage]] = {}
    with track_progress("prepare pages") as update_progress:
        for index, outcome in map_in_processes(prepare_training_pages, page_tasks, worker_count):
            if isinstance(outcome, InvalidInputError):
                skipped.append(SkippedItem(str(task.train_pages[index].page.image_path), str(outcome)))
            else:
                prepared[index] = outcome
            update_progress((len(prepared) + len(skipped)) / len(page_tasks), "")
    if not prepared:
        raise make_no_usable_input_error("no training page is usable", skipped)
    return [page for index in sorted(prepared) for page in prepared[index]]

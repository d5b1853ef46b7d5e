"""The stages of `htrkit train`: supervised training, then rounds of self-training. Each stage is a nested run."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from htrkit.core.console import track_progress
from htrkit.core.formatting import format_count
from htrkit.data.sampling import DatasetSubset, count_lines
from htrkit.data.training_splits import SemiSupervisedSplits
from htrkit.evaluation.page_variation import estimate_cer
from htrkit.evaluation.predictions import Predictions, load_predictions
from htrkit.inference.model import Model, load
from htrkit.models.beam_search import BeamSearch
from htrkit.models.ctc_head import CtcHead
from htrkit.models.ngram_model import train_ngram_model
from htrkit.runtime.context import ExecutionContext
from htrkit.settings import setting
from htrkit.storage.results import ScoredResult, read_result
from htrkit.storage.run_directory import PREDICTIONS_DIRECTORY, RECORD_FILE, WEIGHTS_FILE, RunDirectory
from htrkit.tasks.ctc import FinetuneSettings
from htrkit.tasks.finetuning import build_finetuning_task
from htrkit.tasks.initialization import InitialModel, load_initial_model
from htrkit.tasks.options import TrainingOptions
from htrkit.tasks.supervised import run_supervised_task
from htrkit.text.charset import build_charset
from htrkit.training.schedule import Budget

_PSEUDO_LABELS_FILE = f"{PREDICTIONS_DIRECTORY}/model-labelled.jsonl"
_MIN_EPOCHS_PER_ROUND = 2  # over the pseudo-labels; with more lines, inference would dominate the round
_MIN_UNLABELED_LINES = 20  # fewer do not justify restarting the learning-rate schedule
_MIN_LINES_FOR_ESTIMATE = 20  # validation lines required to estimate the CER on new pages

_SAMPLING_SLOT_COUNT = 8  # resolution of the sampling ratios
_LABEL_WEIGHT = 4  # sampling weight of a labeled line; a pseudo-labeled line has weight 1
_RENDERED_WEIGHT = 300 * _LABEL_WEIGHT  # sampling weight of all rendered lines together


@dataclass(frozen=True)
class SelfTrainingSettings:
    rendered: int = setting(8000, 0, 1_000_000)  # maximum number of rendered lines
    rounds: int = setting(4, 0, 50)  # of self-training
    first_share: float = setting(0.25, 0.01, 0.99)  # fraction of the budget for the supervised stage
    doubt: float = setting(0.5, 0, 1)  # confidence quantile in the first round
    later_lr: float = setting(0.5, 0, 2)  # learning rate of the rounds, relative to the supervised stage
    order: int = setting(6, 0, 10)  # of the n-gram model; 0 selects greedy decoding
    weight: float = setting(0.6, 0, 5)  # of the n-gram model in beam search
    bonus: float = setting(1.5, 0, 10)  # insertion bonus in beam search

    def compute_confidence_quantile(self, round_number: int) -> float:
        """Return the quantile of the validation confidences that a pseudo-label must reach. Rounds count from 1."""
        return self.doubt * (1 - 0.8 * (round_number - 1) / max(1, self.rounds - 1))


@dataclass(frozen=True)
class TrainSettings(FinetuneSettings):
    levers: SelfTrainingSettings = SelfTrainingSettings()


@dataclass(frozen=True)
class StageRunner:
    splits: SemiSupervisedSplits
    corpora: list[list[str]]  # the training transcriptions, followed by any external corpora
    rendered_subsets: list[DatasetSubset]
    settings: TrainSettings
    options: TrainingOptions
    context: ExecutionContext

    def run_supervised_stage(
        self, initial_model: InitialModel, stage_directory: Path, budget: Budget, start_time: float
    ) -> None:
        self._run_finetuning(initial_model, self.settings, [], stage_directory, budget, start_time, self.options.seed)

    def run_self_training_round(
        self, teacher_directory: Path, round_number: int, sample_count: int, stage_directory: Path, budget: Budget
    ) -> int:
        """Fine-tune the teacher on its own pseudo-labels, and return their count.

        `sample_count` is the expected number of lines in all batches of the round.
        """
        start_time, seed, settings = time.monotonic(), self.options.seed + round_number, self.settings
        fraction = sample_count / _MIN_EPOCHS_PER_ROUND / count_lines(self.splits.unlabeled)
        rng = np.random.default_rng(seed)
        candidates = []
        for subset in self.splits.unlabeled:
            indices = rng.permutation(subset.indices)[: 1 + int(fraction * len(subset.indices))]
            candidates.append(DatasetSubset(subset.dataset, np.sort(indices)))
        pseudo_labeled = generate_pseudo_labels(
            self.load_stage_model(teacher_directory),
            candidates,
            self.splits.labeled.validation,
            settings.levers.compute_confidence_quantile(round_number),
        )
        initial_model = load_initial_model(
            teacher_directory / WEIGHTS_FILE, None, self.options.recipe, seed, self.context
        )
        initial_model = replace(initial_model, name=f"the model of stage {teacher_directory.name}")
        optimizer_settings = replace(settings.optimiser, lr=settings.optimiser.lr * settings.levers.later_lr)
        settings = replace(settings, optimiser=optimizer_settings, plain_epochs=0.0)
        self._run_finetuning(initial_model, settings, pseudo_labeled, stage_directory, budget, start_time, seed)
        rows = (
            {"id": line_id, "text": text}
            for subset in pseudo_labeled
            for line_id, text in zip(
                subset.dataset.read_strings("id", subset.indices), subset.read_texts(), strict=True
            )
        )
        RunDirectory(stage_directory).write_rows(_PSEUDO_LABELS_FILE, rows)
        return count_lines(pseudo_labeled)

    def load_weights(self, stage_directory: Path) -> Model:
        return load(stage_directory / WEIGHTS_FILE, device=self.options.device, kernels=self.options.kernels)

    def load_stage_model(self, stage_directory: Path) -> Model:
        """Load a stage's recognizer, with an n-gram model trained on `corpora` and the stage's pseudo-labels."""
        settings = self.settings.levers
        model = self.load_weights(stage_directory)
        assert isinstance(model.head, CtcHead)
        model.head.beam = None
        if settings.order:
            validation_texts = [text for subset in self.splits.labeled.validation for text in subset.read_texts()]
            pseudo_labels = [row["text"] for row in RunDirectory(stage_directory).read_rows(_PSEUDO_LABELS_FILE)]
            corpora = [*self.corpora, pseudo_labels] if pseudo_labels else self.corpora
            ngram_model = train_ngram_model(corpora, model.head.charset, settings.order).fit_mixture(validation_texts)
            model.head.beam = BeamSearch(ngram_model, settings.weight, settings.bonus)
        return model

    def _run_finetuning(
        self,
        initial_model: InitialModel,
        settings: TrainSettings,
        pseudo_labeled: list[DatasetSubset],
        stage_directory: Path,
        budget: Budget,
        start_time: float,
        seed: int,
    ) -> None:
        """The time elapsed since `start_time` is deducted from a budget in minutes."""
        splits = replace(self.splits.labeled, evaluation=self.splits.labeled.validation, split="val")
        task = build_finetuning_task(
            initial_model,
            settings,
            splits.train,
            seed,
            self.context,
            extra_charset=build_charset(" ".join(corpus) for corpus in self.corpora),
            extend_sources=lambda labeled: interleave_sources(labeled, self.rendered_subsets, pseudo_labeled),
        )
        if (stage_directory / RECORD_FILE).exists():  # resuming requires the stored budget
            budget = Budget(**RunDirectory(stage_directory).read_record()["settings"]["budget"])
        elif budget.minutes:
            remaining_minutes = budget.minutes - (time.monotonic() - start_time) / 60
            budget = Budget(minutes=round(max(budget.minutes / 10, remaining_minutes), 4))
        options = replace(self.options, steps=budget.steps, minutes=budget.minutes, output=stage_directory, force=False)
        run_supervised_task(task, splits, options, self.context)


def read_stage_result(stage_directory: Path) -> tuple[ScoredResult, Predictions]:
    """Return the result of a finished stage and its greedy predictions for the validation lines."""
    run = RunDirectory(stage_directory)
    result = read_result(run)
    assert isinstance(result, ScoredResult)
    return result, load_predictions(run, result.results[0].name, result.results[0].lines)


def compute_stage_fractions(settings: SelfTrainingSettings, unlabeled_count: int) -> dict[str, float]:
    """Map the name of each training stage to its fraction of the budget."""
    round_count = settings.rounds if unlabeled_count >= _MIN_UNLABELED_LINES else 0
    first_name = "labels and rendered lines" if settings.rendered else "labels"
    rounds = {f"self-training {index + 1}": (1 - settings.first_share) / round_count for index in range(round_count)}
    return {first_name: settings.first_share if round_count else 1.0} | rounds


def interleave_sources(
    labeled: list[DatasetSubset], rendered: list[DatasetSubset], pseudo_labeled: list[DatasetSubset]
) -> list[DatasetSubset]:
    """Repeat each subset in proportion to its sampling weight. `Sampler` visits its sources round-robin."""
    weights = [count_lines(labeled) * _LABEL_WEIGHT, _RENDERED_WEIGHT * bool(rendered), count_lines(pseudo_labeled)]
    slot_counts = [round(_SAMPLING_SLOT_COUNT * weight / sum(weights)) for weight in weights]
    slot_counts[0] = max(1, slot_counts[0])
    max_group_size = max(len(labeled), len(pseudo_labeled))
    return [
        group[index % len(group)]
        for group, slot_count in zip((labeled, rendered, pseudo_labeled), slot_counts, strict=True)
        for index in range(slot_count * max_group_size)
    ]


def generate_pseudo_labels(
    model: Model, unlabeled: Sequence[DatasetSubset], validation: Sequence[DatasetSubset], confidence_quantile: float
) -> list[DatasetSubset]:
    """Transcribe `unlabeled` and accept the predictions that reach `confidence_quantile` of the validation confidences.

    The threshold depends only on `validation`, so blank or noisy images in `unlabeled` cannot lower it.
    """
    validation_confidences = [
        prediction.confidence
        for subset in validation
        for prediction in model.read_dataset(subset.dataset, subset.indices)
    ]
    confidence_threshold = np.quantile(validation_confidences, confidence_quantile)
    charset = set(model.require_head().charset or "")
    pseudo_labeled, processed_count, total_count = [], 0, count_lines(unlabeled)
    with track_progress("transcribing unlabelled lines") as update_progress:
        for subset in unlabeled:
            accepted_texts = {}
            predictions = model.read_dataset(subset.dataset, subset.indices)
            for index, prediction in zip(subset.indices, predictions, strict=True):
                # NFC normalization can compose two symbols into one that is not in the charset.
                if (
                    prediction.text
                    and prediction.confidence >= confidence_threshold
                    and charset >= set(prediction.text)
                ):
                    accepted_texts[index] = prediction.text
                processed_count += 1
                update_progress(processed_count / total_count, format_count(processed_count, "line"))
            if accepted_texts:
                indices, texts = np.array(list(accepted_texts)), list(accepted_texts.values())
                pseudo_labeled.append(DatasetSubset(subset.dataset, indices, texts))
    return pseudo_labeled


def is_significantly_worse(candidate: Predictions, baseline: Predictions) -> bool:
    """Test whether the mean per-line increase in edit distance exceeds twice its standard error."""
    differences = (candidate.count_errors() - baseline.count_errors()).edits
    return bool(differences.mean() > 2 * differences.std() / np.sqrt(len(differences)))


def format_conclusion(predictions: Predictions, pages_are_unseen: bool) -> str:
    """State the expected CER, given `predictions` for held-out lines.

    `pages_are_unseen` is true if no training line is on the same page as one of them.
    """
    (cer, (lower, upper)), line_count = estimate_cer(predictions), len(predictions.ids)
    page_count = len(set(predictions.pages)) if all(predictions.pages) else 0
    pages = f" on {format_count(page_count, 'page')}" if page_count else ""
    estimate = f"{cer:.1f}% (95% interval {lower:.1f}–{upper:.1f}, from {line_count:,} held-out lines{pages})"
    caveat = (
        "" if pages_are_unseen else " It may have trained on other lines of their pages, so new pages may be harder."
    )
    if line_count < _MIN_LINES_FOR_ESTIMATE:
        return (
            f"The labels are too few to tell the CER on new pages: it is {estimate}, "
            f"and that takes {_MIN_LINES_FOR_ESTIMATE}.{caveat}"
        )
    return f"On new pages like these, expect a CER of {estimate}.{caveat}"

"""One round of `htrkit train`: score the starting model, run the stages, and save and evaluate the best model."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from htrkit.core.console import log_message
from htrkit.data.sampling import count_lines
from htrkit.data.training_history import find_exposure, record_training_lines, record_validation_lines
from htrkit.evaluation.page_variation import compute_widened_metrics, estimate_cer
from htrkit.evaluation.predictions import Predictions
from htrkit.inference.model import Model
from htrkit.models.ctc_head import CtcHead
from htrkit.models.serialization import copy_recognizer, save_shareable_recognizer
from htrkit.storage.results import Score, Stage, TrainResult
from htrkit.storage.run_directory import STAGES_DIRECTORY, WEIGHTS_FILE, RunDirectory
from htrkit.tasks.initialization import InitialModel
from htrkit.tasks.pretraining_overlap import find_pretrained_test_ids
from htrkit.tasks.rounds import STARTING_WEIGHTS
from htrkit.tasks.self_training import (
    StageRunner,
    compute_stage_fractions,
    format_conclusion,
    is_significantly_worse,
    read_stage_result,
)
from htrkit.tasks.supervised import predict_subsets
from htrkit.training.schedule import Budget


@dataclass(frozen=True)
class Candidate:
    directory: Path  # of the stage that has its weights
    predictions: Predictions  # for the validation lines

    @property
    def cer(self) -> float:
        return self.predictions.count_errors().rate


class StageSequence:
    """Each stage is compared with the best so far, and with the starting model if that is a recognizer."""

    def __init__(self, run: RunDirectory, result: TrainResult, initial_model: InitialModel, starting_name: str) -> None:
        """`starting_name` names the starting model's row in the result. It is empty if that model is not scored."""
        self._run, self._result = run, result
        self._initial_model, self._starting_name = initial_model, starting_name
        self._start: Candidate | None = None
        self._best: Candidate | None = None

    def execute(self, create_runner: Callable[[], StageRunner], budget: Budget, start_time: float) -> TrainResult:
        """Run the stages that the stored result lacks."""
        starting_weights = self._run.path / STARTING_WEIGHTS
        if self._starting_name and not self._result.stages:  # before rendering, so that the run is usable at once
            if not starting_weights.exists():
                copy_recognizer(self._initial_model.input_paths[0], starting_weights)
            copy_recognizer(starting_weights, self._run.path / WEIGHTS_FILE)
        runner = create_runner()
        if self._starting_name:
            model = runner.load_weights(starting_weights.parent)
            _get_ctc_head(model).beam = None
            self._start = self._best = _predict_validation(runner, model, starting_weights.parent)
            if not self._result.stages:
                self._add_stage(self._starting_name, self._start, is_accepted=True)
        self._run_training_stages(runner, budget, start_time)
        return self._save_and_evaluate(runner)

    def _run_training_stages(self, runner: StageRunner, budget: Budget, start_time: float) -> None:
        fractions = compute_stage_fractions(runner.settings.levers, count_lines(runner.splits.unlabeled))
        log_message("Plan: " + "; ".join(f"{name}, {budget.scale(fraction)}" for name, fraction in fractions.items()))
        first_row = int(self._start is not None)
        for index, (name, fraction) in enumerate(fractions.items()):
            directory, pseudo_label_count = self._run.path / STAGES_DIRECTORY / str(index + 1), 0
            if is_new := first_row + index == len(self._result.stages):
                log_message(f"Stage {index + 1} of {len(fractions)}: {name}")
                if index:
                    assert self._best
                    step_count = self._result.stages[first_row].steps * fraction / runner.settings.levers.first_share
                    sample_count = round(step_count * runner.settings.optimiser.batch)
                    pseudo_label_count = runner.run_self_training_round(
                        self._best.directory, index, sample_count, directory, budget.scale(fraction)
                    )
                else:
                    runner.run_supervised_stage(self._initial_model, directory, budget.scale(fraction), start_time)
            stage_result, predictions = read_stage_result(directory)
            candidate = Candidate(directory, predictions)
            if is_new:
                if is_accepted := self._is_acceptable(candidate):
                    copy_recognizer(directory, self._run.path / WEIGHTS_FILE)
                self._result = replace(self._result, skipped=stage_result.skipped, parameters=stage_result.parameters)
                self._add_stage(name, candidate, is_accepted, stage_result.results[0].steps, pseudo_label_count)
                self._run.write_result(asdict(self._result))
            if self._result.stages[first_row + index].kept:
                self._best = candidate

    def _is_acceptable(self, candidate: Candidate) -> bool:
        """Later stages usually help, so only a significant increase rejects one. The starting CER is a strict bound."""
        if self._start and candidate.cer > self._start.cer:
            return False
        return not (self._best and is_significantly_worse(candidate.predictions, self._best.predictions))

    def _add_stage(
        self, name: str, candidate: Candidate, is_accepted: bool, step_count: int = 0, pseudo_label_count: int = 0
    ) -> None:
        cer, interval = estimate_cer(candidate.predictions)
        suffix = "" if is_accepted else "; discarded"
        log_message(f"Validation CER, {name}: {cer:.1f} ({interval[0]:.1f}–{interval[1]:.1f}){suffix}")
        stage = Stage(name, cer, interval, is_accepted, step_count, pseudo_label_count)
        self._result = replace(self._result, stages=[*self._result.stages, stage])

    def _select_final_model(self, runner: StageRunner) -> tuple[Model, Candidate]:
        """Add an n-gram model to the best stage's, then compare that with the starting model and its own n-grams."""
        best = self._best
        assert best
        model = runner.load_stage_model(best.directory)
        if (head := _get_ctc_head(model)).beam:
            candidate = _predict_validation(runner, model, best.directory)
            self._add_stage("language model", candidate, is_accepted := self._is_acceptable(candidate))
            best, head.beam = (candidate, head.beam) if is_accepted else (best, None)
        if self._start and _get_ctc_head(starting_model := runner.load_weights(self._start.directory)).beam:
            candidate = _predict_validation(runner, starting_model, self._start.directory)
            if is_better := candidate.cer < best.cer:
                model, best = starting_model, candidate
                self._result = replace(self._result, stages=[replace(row, kept=False) for row in self._result.stages])
            self._add_stage(f"{self._starting_name} with its language model", candidate, is_better)
        return model, best

    def _save_and_evaluate(self, runner: StageRunner) -> TrainResult:
        (model, best), splits = self._select_final_model(runner), runner.splits.labeled
        head, label_count = _get_ctc_head(model), splits.label_count + count_lines(splits.validation)
        # The n-grams contain the training lines even if every trained stage was discarded.
        origin = record_training_lines({**model.origin, "labels": label_count}, splits.train)
        origin = record_validation_lines(origin, runner.splits.reassigned_validation)
        save_shareable_recognizer(self._run.path / WEIGHTS_FILE, model.encoder, head, origin)
        pretrained_ids = find_pretrained_test_ids(self._initial_model, splits.split, splits.evaluation)
        predictions = predict_subsets(model, splits.evaluation).exclude_lines(pretrained_ids)
        predictions.save(self._run, f"{head.kind}-{label_count}")
        score = Score(
            head=head.kind,
            labels=label_count,
            split=splits.split,
            **compute_widened_metrics(predictions, head.charset),
            val_cer=best.cer,
            steps=sum(stage.steps for stage in self._result.stages),
            folded=read_stage_result(self._run.path / STAGES_DIRECTORY / "1")[0].results[0].folded,
        )
        pages_are_unseen = all(best.predictions.pages) and not any(
            find_exposure(origin, subset.dataset).pages[subset.indices].any() for subset in splits.validation
        )
        conclusion = format_conclusion(best.predictions, pages_are_unseen)
        if self._start and best.directory == self._start.directory:
            conclusion = f"Training did not improve on the {self._starting_name}, so its weights are kept. {conclusion}"
        return replace(self._result, results=[score], verdict=conclusion, pretrained_on=pretrained_ids)


def _predict_validation(runner: StageRunner, model: Model, directory: Path) -> Candidate:
    return Candidate(directory, predict_subsets(model, runner.splits.labeled.validation))


def _get_ctc_head(model: Model) -> CtcHead:
    assert isinstance(model.head, CtcHead)
    return model.head

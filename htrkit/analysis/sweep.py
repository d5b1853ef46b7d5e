"""The PCA sweep: train a new BiLSTM probe on each reconstruction, all with the same budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from htrkit.analysis.pca import Basis, ComponentRange, compute_retained_variance
from htrkit.analysis.pca_inputs import LineStrips, PcaSplits
from htrkit.core.console import log_message
from htrkit.data.ctc_targets import CtcTargets
from htrkit.data.dataset import Dataset
from htrkit.evaluation.predictions import build_predictions, load_predictions
from htrkit.evaluation.sweep_comparison import load_pooled_sweep
from htrkit.imaging.constants import STRIP_PIXELS
from htrkit.inference.feature_cache import MAX_MEMORY_BYTES, allocate_cache, get_cache_capacity
from htrkit.models.ctc_head import CtcHead
from htrkit.runtime.context import ExecutionContext
from htrkit.runtime.thread_pool import map_in_threads
from htrkit.storage.results import PcaResult, Point
from htrkit.storage.run_directory import RunDirectory
from htrkit.tasks.probing import (
    LabeledFeatures,
    ProbeSettings,
    count_concurrent_probes,
    create_probe_job,
    train_probe_heads,
    transcribe_features,
)
from htrkit.training.checkpointing import CheckpointManager, TrainingState
from htrkit.training.schedule import Budget

MODES = ("top", "bot", "bot+null")

_MIN_IN_MEMORY_GROUP_SIZE = 4


@dataclass(frozen=True)
class ProjectedLines:
    """The lines that are projected onto `basis`. `strips` holds the training, validation and test lines, in order."""

    dataset: Dataset
    splits: PcaSplits
    basis: Basis
    strips: LineStrips

    @property
    def samples(self) -> Tensor:
        return self.strips.pixels.view(-1, len(self.basis.mean))

    @cached_property
    def projection(self) -> tuple[Tensor, Tensor]:
        """The coefficients and the squared norms of `samples`."""
        return self.basis.project(self.samples)

    def split_strips(self) -> tuple[LineStrips, LineStrips, LineStrips]:
        """Return the strips of the training, validation and evaluation lines."""
        train_stop = len(self.splits.train)
        validation_stop = train_stop + len(self.splits.validation)
        train = self.strips.select_lines(slice(train_stop))
        validation = self.strips.select_lines(slice(train_stop, validation_stop))
        if self.splits.evaluation_split == "test":
            return train, validation, self.strips.select_lines(slice(validation_stop, None))
        return train, validation, validation

    def compute_retained_variances(self, components: ComponentRange) -> dict[str, float]:
        """Return the fraction of each split's variance that `components` retains."""
        fractions, strips_per_sample = {}, len(self.basis.mean) // STRIP_PIXELS
        for split, strips in zip(("train", "val", self.splits.evaluation_split), self.split_strips(), strict=True):
            strip_start, strip_stop = strips.starts[0], strips.starts[-1] + strips.lengths[-1]
            sample_slice = slice(strip_start // strips_per_sample, -(-strip_stop // strips_per_sample))
            fractions[split] = compute_retained_variance(
                components, *(tensor[sample_slice] for tensor in self.projection)
            )
        return fractions


class _Cell(NamedTuple):
    """One reconstruction of all lines, and so one probe."""

    mode: str
    variance_fraction: float
    components: ComponentRange
    pixels: Tensor


@dataclass(frozen=True)
class Sweep:
    run: RunDirectory
    lines: ProjectedLines
    targets: CtcTargets
    settings: ProbeSettings
    context: ExecutionContext
    seed: int

    def run_probes(
        self, result: PcaResult, variance_fractions: Sequence[float], budgets: Sequence[Budget], target_cer: float
    ) -> PcaResult:
        """Train the probes that `result` does not yet contain.

        All probes use the first of `budgets` with which the probe on unmodified lines reaches `target_cer`.
        """
        if not result.results:
            result = self._search_budget(result, budgets, target_cer)
        budget = budgets[result.budget_tries]
        requested_keys = [(mode, fraction) for fraction in variance_fractions for mode in MODES]
        completed_keys = {(point.mode, point.variance) for point in result.results}
        pending_keys: dict[ComponentRange, list[tuple[str, float]]] = {}
        for key in requested_keys:
            if key not in completed_keys:
                pending_keys.setdefault(self.lines.basis.select_components(*key), []).append(key)

        def evaluate_reconstructions(cells: list[_Cell], on_step: Callable[[], None]) -> list[list[Point]]:
            """Keys with equal component ranges, such as bot and bot+null in a full-rank basis, share one probe."""
            points = self._train_probes(cells, budget, None, on_step)
            return [
                [point, *(self._copy_point(point, *key) for key in pending_keys[cell.components][1:])]
                for cell, point in zip(cells, points, strict=True)
            ]

        concurrency = count_concurrent_probes(self.context, has_step_budget=budget.steps is not None)
        for group in self._iterate_reconstruction_groups(list(pending_keys)):
            cells = [_Cell(*pending_keys[components][0], components, pixels) for components, pixels in group]
            cell_batches = [cells[start : start + concurrency] for start in range(0, len(cells), concurrency)]
            with closing(map_in_threads(evaluate_reconstructions, cell_batches, self.context)) as batch_results:
                for points in chain.from_iterable(batch_results):
                    result = self._save_points(result, *points)
                    log_message(
                        f"  {len(result.results)}/{len(requested_keys) + 1} {points[0].mode} {points[0].variance:g}: "
                        f"validation CER {points[0].val_cer:.1f}"
                    )
        full_point, *points = result.results
        points.sort(key=lambda point: requested_keys.index((point.mode, point.variance)))
        result = replace(result, results=[full_point, *points])
        return replace(result, verdict=load_pooled_sweep([result]).format_verdict())

    def _search_budget(self, result: PcaResult, budgets: Sequence[Budget], target_cer: float) -> PcaResult:
        """Probe the unmodified lines with each budget in turn, until `target_cer` or the last budget is reached."""
        cell = _Cell(
            "full", 1.0, ComponentRange(0, self.lines.basis.rank, includes_null_space=True), self.lines.samples
        )
        while True:
            budget_index = result.budget_tries
            budget, checkpoint_manager = budgets[budget_index], CheckpointManager(self.run, f"full-{budget_index + 1}")
            (point,) = self._train_probes([cell], budget, checkpoint_manager)
            log_message(f"  full: validation CER {point.val_cer:.1f} after {budget}")
            if point.val_cer <= target_cer or budget_index == len(budgets) - 1:
                return self._save_points(result, point)
            result = replace(result, budget_tries=budget_index + 1)
            self.run.write_result(asdict(result))

    def _save_points(self, result: PcaResult, *points: Point) -> PcaResult:
        result = replace(result, results=[*result.results, *points])
        self.run.write_result(asdict(result))
        return result

    def _iterate_reconstruction_groups(
        self, component_ranges: list[ComponentRange]
    ) -> Iterator[list[tuple[ComponentRange, Tensor]]]:
        """Yield groups of reconstructions that reuse one buffer.

        A group shares its prefix sums, so the buffer is on disk if memory would hold too small a group.
        """
        if not component_ranges:
            return
        samples = self.lines.samples
        component_ranges = sorted(
            component_ranges,
            key=lambda components: components.start if components.includes_null_space else components.stop,
        )
        capacity = MAX_MEMORY_BYTES // samples.nbytes
        if capacity < _MIN_IN_MEMORY_GROUP_SIZE:
            capacity = max(1, get_cache_capacity(self.run.path) * 9 // 10 // samples.nbytes)
        group_size = min(len(component_ranges), capacity)
        buffer = allocate_cache((group_size, *samples.shape), torch.uint8, self.context.device, self.run.path)
        buffer = samples.new_empty(group_size, *samples.shape) if buffer is None else buffer
        for start in range(0, len(component_ranges), group_size):
            group = component_ranges[start : start + group_size]
            self.lines.basis.reconstruct(samples, self.lines.projection[0], group, buffer)
            yield list(zip(group, buffer, strict=False))

    def _train_probes(
        self,
        cells: Sequence[_Cell],
        budget: Budget,
        checkpoint_manager: CheckpointManager | None,
        on_step: Callable[[], None] = lambda: None,
    ) -> list[Point]:
        """Train one probe per cell, all concurrently, and evaluate them. `checkpoint_manager` is for a single cell."""
        train_strips, validation_strips, _ = self.lines.split_strips()
        validation_texts = self.lines.dataset.read_strings("text", self.lines.splits.validation)
        jobs = [
            create_probe_job(
                "bilstm",
                train_strips.create_feature_cache(cell.pixels, self.context),
                self.targets,
                LabeledFeatures(validation_strips.create_feature_cache(cell.pixels, self.context), validation_texts),
                self.settings,
                budget,
                self.context,
                self.seed,
                checkpoint_manager,
                on_step,
            )
            for cell in cells
        ]
        trained_heads = list(train_probe_heads(jobs, self.context))
        return [self._evaluate_probe(cell, *trained) for cell, trained in zip(cells, trained_heads, strict=True)]

    def _evaluate_probe(self, cell: _Cell, head: CtcHead, state: TrainingState) -> Point:
        """Transcribe the evaluation lines of `cell`, and save the predictions."""
        mode, variance_fraction, components, pixels = cell
        dataset, splits = self.lines.dataset, self.lines.splits
        evaluation_features = self.lines.split_strips()[2].create_feature_cache(pixels, self.context)
        predictions = build_predictions(dataset, splits.evaluation, transcribe_features(head, evaluation_features))
        if mode == "full":
            overlap, retained_variances = 0, dict.fromkeys(("train", "val", splits.evaluation_split), 1.0)
        else:
            overlap = self._count_overlap(variance_fraction)
            retained_variances = self.lines.compute_retained_variances(components)
        component_stop = len(self.lines.basis.mean) if components.includes_null_space else components.stop
        point = Point(
            head="bilstm",
            labels=len(splits.train),
            split=splits.evaluation_split,
            **predictions.compute_metrics(head.charset),
            val_cer=state.notes["val_cer"],
            steps=state.step,
            folded=self.targets.folded_percentage,
            mode=mode,
            variance=variance_fraction,
            components=component_stop - components.start,
            overlap=overlap,
            variance_kept=retained_variances,
        )
        predictions.save(self.run, point.name)
        return point

    def _copy_point(self, point: Point, mode: str, variance_fraction: float) -> Point:
        copy = replace(point, mode=mode, variance=variance_fraction, overlap=self._count_overlap(variance_fraction))
        load_predictions(self.run, point.name, point.lines).save(self.run, copy.name)
        return copy

    def _count_overlap(self, variance_fraction: float) -> int:
        """Count the components that belong to both top and bot at `variance_fraction`."""
        top, bottom = (self.lines.basis.select_components(mode, variance_fraction) for mode in ("top", "bot"))
        return max(0, top.stop - bottom.start)

"""Pretraining callbacks: collapse detection, the inline probe, and checkpoint selection."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from htrkit.core.console import log_message
from htrkit.data.batch import Batch, to_device, unpack_images
from htrkit.evaluation.feature_statistics import compute_feature_statistics
from htrkit.imaging.contact_sheet import write_contact_sheet
from htrkit.inference.feature_cache import encode_batch, precompute_features
from htrkit.objectives.objective import Objective
from htrkit.runtime.context import ExecutionContext
from htrkit.storage.results import PretrainResult
from htrkit.storage.run_directory import MILESTONES_DIRECTORY, RECONSTRUCTIONS_FILE, WEIGHTS_FILE, RunDirectory
from htrkit.storage.tensor_file import save_tensors
from htrkit.tasks.pretraining_inputs import InlineProbeData
from htrkit.tasks.pretraining_settings import InlineProbeSettings
from htrkit.tasks.probing import DEFAULT_PROBE_SETTINGS, LabeledFeatures, create_probe_job, train_probe_heads
from htrkit.training.checkpointing import TrainingState
from htrkit.training.schedule import Budget

_COLLAPSE_CHECK_INTERVAL_STEPS = 100
_MIN_EFFECTIVE_RANK = 4
_MIN_FEATURE_VARIANCE = 1e-3


@dataclass(frozen=True)
class PretrainingMonitor:
    """All mutable state is in `TrainingState.notes`, whose keys are part of the checkpoint format."""

    run: RunDirectory
    objective: Objective
    context: ExecutionContext
    sample_batch: Batch  # fixed training lines, for feature statistics and reconstructions
    probe_data: InlineProbeData | None
    probe_settings: InlineProbeSettings
    milestone_count: int
    origin: dict[str, Any]  # provenance metadata, stored with the weights
    initial_result: PretrainResult  # the fields known before the first step

    def compute_metrics(self, state: TrainingState) -> dict[str, float]:
        """Run the collapse check and the probe if they are due, and save selected weights and milestones."""
        notes, is_last_step, metrics = state.notes, state.share == 1, {}
        if is_last_step or state.step - notes.get("watched", 0) >= _COLLAPSE_CHECK_INTERVAL_STEPS:
            features = encode_batch(self.objective.evaluation_encoder, self.sample_batch, self.context)
            variance, rank = compute_feature_statistics(features)
            is_collapsed = rank < _MIN_EFFECTIVE_RANK or variance < _MIN_FEATURE_VARIANCE
            if is_collapsed and not notes.get("collapsed"):
                log_message(f"Step {state.step:,}: the features have collapsed (effective rank {rank:.1f})")
            metrics = {"variance": variance, "rank": rank}
            notes.update(metrics, watched=state.step, collapsed=is_collapsed)
        if self._is_probe_due(state):
            cer = metrics["inline_cer"] = self._run_probe()
            notes.update(probed=state.step, probed_share=state.share, best=min(cer, notes.get("best", cer)))
            if cer <= notes["best"] + self.probe_settings.margin:
                notes["inline_cer"] = cer
                self._select_checkpoint(state)
        if int(state.share * self.milestone_count) > notes.get("milestone", 0):
            notes["milestone"] = int(state.share * self.milestone_count)
            self._save_weights(f"{MILESTONES_DIRECTORY}/step-{state.step:08}.safetensors", state)
        return metrics

    def update_result(self, state: TrainingState) -> PretrainResult:
        """Write the result for `state`, and the current weights unless a probe has selected a checkpoint."""
        notes = state.notes
        if "probed" not in notes:
            self._select_checkpoint(state)
        batch_size = self.origin["batch"]
        result = replace(
            self.initial_result,
            finished=state.share == 1,
            steps=state.step,
            lines_seen=state.step * batch_size,
            lines_per_second=state.steps_per_second * batch_size,
            loss_first=state.loss_first,
            loss_last=state.loss_last,
            resumed_from=state.resumed_from,
            replayed=state.replayed,
            kept_step=notes["kept_step"],
            inline_cer=notes.get("inline_cer"),
            effective_rank=notes.get("rank"),
            feature_variance=notes.get("variance"),
            labels_used=self._count_labels_used(state),
        )
        self.run.write_result(asdict(result))
        return result

    def _count_labels_used(self, state: TrainingState) -> dict[str, int]:
        data = self.probe_data
        if not data or "probed" not in state.notes:
            return self.initial_result.labels_used
        label_count = len(data.train_indices) + len(data.validation_indices)
        return self.initial_result.labels_used | {f"inline probe on {data.dataset.name}": label_count}

    def _is_probe_due(self, state: TrainingState) -> bool:
        """The last step is probed only if there is an earlier probe result to compare it with."""
        notes, settings = state.notes, self.probe_settings
        if not (self.probe_data and settings.every) or state.share == 1:
            return "probed" in notes
        elapsed_fraction = state.share - notes.get("probed_share", 0) + 1e-9
        return state.step - notes.get("probed", 0) >= settings.every and elapsed_fraction * settings.most >= 1

    def _run_probe(self) -> float:
        """Train a linear head on the current encoder and return its validation CER."""
        data, encoder, context = self.probe_data, self.objective.evaluation_encoder, self.context
        assert data
        train_features, validation_features = (
            precompute_features(encoder, data.dataset, indices, context, self.run.path)
            for indices in (data.train_indices, data.validation_indices)
        )
        validation = LabeledFeatures(validation_features, data.dataset.read_strings("text", data.validation_indices))
        settings, budget = replace(DEFAULT_PROBE_SETTINGS, checks=1), Budget(self.probe_settings.probe_steps)
        job = create_probe_job("linear", train_features, data.targets, validation, settings, budget, context, 0)
        ((_, state),) = train_probe_heads([job], context)
        return state.notes["val_cer"]

    def _select_checkpoint(self, state: TrainingState) -> None:
        """Save the current weights as the run's weights, with their reconstructions if the objective has any."""
        state.notes["kept_step"] = state.step
        self._save_weights(WEIGHTS_FILE, state)
        with torch.no_grad(), self.context.autocast():
            batches = self.objective.visualize_reconstruction(to_device(self.sample_batch, self.context.device))
        if batches:
            caption = ", ".join(batches) + f" at step {state.step:,}"
            groups = zip(*map(unpack_images, batches.values()), strict=True)
            rows = [("" if index else caption, image) for group in groups for index, image in enumerate(group)]
            write_contact_sheet(self.run.path / RECONSTRUCTIONS_FILE, rows)

    def _save_weights(self, relative_path: str, state: TrainingState) -> None:
        origin = self.origin | {"steps": state.step, "labels_used": self._count_labels_used(state)}
        metadata = {"encoder": asdict(self.objective.encoder.settings), "origin": origin}
        save_tensors(self.run.path / relative_path, self.objective.state_dict(), metadata)

"""Persist a training loop's metrics and resumable state in its run directory."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from htrkit.core.errors import UserError
from htrkit.storage.run_directory import METRICS_FILE, STATE_FILE, STATES_DIRECTORY, TENSORBOARD_DIRECTORY, RunDirectory
from htrkit.storage.tensor_file import load_tensors, save_tensors

_UNTIMED_STEPS = 3
_METRICS_FLUSH_SECONDS = 2  # each flush calls fsync


@dataclass
class TrainingState:
    """The non-tensor state of a run. Field names are keys in state.safetensors."""

    step: int = 0
    seconds: float = 0.0
    share: float = 0.0  # fraction of the budget consumed
    resumed_from: int = 0
    replayed: bool = False  # whether steps run as CUDA graphs
    loss_first: float | None = None
    loss_last: float | None = None  # mean over the steps of the last metrics row
    losses: list[float] = field(default_factory=list)  # of the steps since that row
    timed_steps: int = 0
    timed_seconds: float = 0.0
    notes: dict[str, Any] = field(default_factory=dict)  # task-specific state

    def record_step(self, seconds: float) -> None:
        """Count a step that ended at `seconds`. The first steps after a start compile kernels, and are not timed."""
        self.step += 1
        if self.step - self.resumed_from > _UNTIMED_STEPS:
            self.timed_steps += 1
            self.timed_seconds += seconds - self.seconds
        self.seconds = seconds

    @property
    def steps_per_second(self) -> float:
        return self.timed_steps / self.timed_seconds if self.timed_steps else self.step / max(self.seconds, 1e-9)


class CheckpointManager:
    """Checkpoints and metrics of one stage of a run, such as one head of a probe."""

    def __init__(self, run: RunDirectory, stage: str, concurrent: bool = False) -> None:
        """Sequential stages share one checkpoint file. A `concurrent` stage has its own, which it keeps if resumed."""
        self._run, self._stage = run, stage
        self._shared_path, stage_path = run.path / STATE_FILE, run.path / STATES_DIRECTORY / f"{stage}.safetensors"
        self._path = stage_path if concurrent or stage_path.exists() else self._shared_path
        self._rows = [row for row in run.read_rows(METRICS_FILE) if row["stage"] == stage]
        self._tensorboard_writer: Any = None
        self._last_flush_time = time.monotonic()

    def load_checkpoint(self, tensors: dict[str, Tensor]) -> TrainingState:
        """Copy this stage's checkpoint, if it has one, into `tensors`, and drop the metrics logged after it."""
        path, state = self._path if self._path.exists() else self._shared_path, TrainingState()
        stored, metadata = load_tensors(path) if path.exists() else ({}, {})
        if metadata.get("stage") == self._stage:
            if _get_shapes(stored) != _get_shapes(tensors):
                raise UserError(f"{path}: belongs to another model; pass --force to restart this run")
            for name, tensor in tensors.items():
                tensor.copy_(stored[name])
            state = TrainingState(**metadata["progress"] | {"resumed_from": metadata["progress"]["step"]})
        self._rows = [row for row in self._rows if row["step"] <= state.step]
        with suppress(ImportError):  # tensorboard is an optional dependency
            from htrkit.training.tensorboard_writer import TensorBoardWriter

            log_directory = self._run.path / TENSORBOARD_DIRECTORY / self._stage
            self._tensorboard_writer = TensorBoardWriter(log_directory, state.step)
        return state

    def log_metrics(self, step: int, metrics: dict[str, float], flush: bool) -> None:
        self._rows.append({"stage": self._stage, "step": step, **metrics})
        if flush or time.monotonic() - self._last_flush_time >= _METRICS_FLUSH_SECONDS:
            self._flush_metrics()
        if self._tensorboard_writer:
            self._tensorboard_writer.write_metrics(step, metrics)

    def save_checkpoint(self, tensors: dict[str, Tensor], state: TrainingState) -> None:
        self._flush_metrics()
        save_tensors(self._path, tensors, {"stage": self._stage, "progress": asdict(state)})

    def _flush_metrics(self) -> None:
        other_rows = [row for row in self._run.read_rows(METRICS_FILE) if row["stage"] != self._stage]
        self._run.write_rows(METRICS_FILE, other_rows + self._rows)
        self._last_flush_time = time.monotonic()


def _get_shapes(tensors: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

"""The model-independent training loop: schedule, progress display, metrics, checkpoints and signal handling."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from htrkit.core.console import log_message, track_progress
from htrkit.core.errors import AbortedError, SignalInterruptError
from htrkit.runtime.allocator import configure_allocator, release_freed_memory
from htrkit.runtime.context import ExecutionContext
from htrkit.runtime.seeding import seed_device
from htrkit.training.checkpointing import CheckpointManager, TrainingState
from htrkit.training.cuda_graphs import CudaGraphStep, select_step_function
from htrkit.training.flat_batches import flatten_batches
from htrkit.training.optimizer import Optimizer
from htrkit.training.prefetch import prefetch_steps
from htrkit.training.schedule import Budget, OptimizerSettings, compute_schedule
from htrkit.training.signals import defer_stop_signals
from htrkit.training.step import TrainingStep

_METRICS_ROWS_PER_RUN = 100
_MAX_STEPS_PER_METRICS_ROW = 1000
_CHECKPOINT_FRACTION, _MAX_CHECKPOINT_SECONDS = 1 / 25, 14 * 60
_MAX_CHECKPOINT_BYTES_PER_SECOND = 25e6  # of training time; more would spend over 5% of the run on writing

MAX_CONCURRENT_JOBS = 10  # each takes three of the 32 CUDA streams in torch's pool


@dataclass(frozen=True)
class TrainingSpec:
    """What `run_training` trains. The callbacks run on rank 0."""

    name: str
    model: nn.Module  # (batch, warmup) → Loss
    load_batches: Callable[[int], Sequence[Any]]  # pure function: step → this rank's batch per accumulation step
    on_log: Callable[[TrainingState], dict[str, float]] = lambda _: {}  # returns extra values for a metrics row
    on_checkpoint: Callable[[TrainingState], object] = lambda _: None
    # Identifies the step's code path. Set it to enable CUDA graphs and loader processes, if `load_batches` does not use
    # CUDA, batches have few shapes, and the step never synchronizes with the host.
    graph_key: str | None = None
    lr_multipliers: Mapping[str, float] | None = None  # by parameter name prefix
    get_rng_seed: Callable[[Any], int] | None = None  # a step's first batch → the seed of its dropout masks
    on_step: Callable[[], None] = lambda: None  # runs on every rank, before each step
    max_loader_workers: int = 8  # processes that run `load_batches` for CUDA graphs
    optimizer_type: type[Optimizer] = Optimizer

    def load_step(self, step: int, flatten: bool) -> tuple[Any, int | None]:
        """Return the batches of `step`, as `FlatBatches` if `flatten` is set, and its seed."""
        batches = self.load_batches(step)
        rng_seed = self.get_rng_seed(batches[0]) if self.get_rng_seed else None
        return flatten_batches(batches) if flatten else batches, rng_seed


@dataclass(frozen=True)
class TrainingJob:
    spec: TrainingSpec
    settings: OptimizerSettings
    budget: Budget
    checkpoint_manager: CheckpointManager | None = None  # on rank 0 only


def run_training(
    spec: TrainingSpec,
    settings: OptimizerSettings,
    budget: Budget,
    context: ExecutionContext,
    checkpoint_manager: CheckpointManager | None = None,
) -> TrainingState:
    """Train until `budget` is consumed. With a `checkpoint_manager` (rank 0 only), resume and save checkpoints."""
    (state,) = run_concurrent_training([TrainingJob(spec, settings, budget, checkpoint_manager)], context)
    return state


def run_concurrent_training(
    jobs: Sequence[TrainingJob], context: ExecutionContext
) -> Generator[TrainingState, None, None]:
    """Interleave the steps of independent `jobs`, and yield their final states in order.

    On a GPU each job has its own stream, so that the kernels of small models overlap. With budgets in steps, every job
    gives the same result as it would alone.
    """
    if context.device.type == "cpu":
        configure_allocator()
    distributed, has_checkpoints = context.distributed, any(job.checkpoint_manager for job in jobs)
    with translate_out_of_memory_error(), ExitStack() as stack:
        use_streams = context.device.type == "cuda" and len(jobs) > 1
        loops = [stack.enter_context(_open_loop(job, context, use_streams)) for job in jobs]
        signals = stack.enter_context(defer_stop_signals()) if has_checkpoints or not distributed.is_main_rank else []
        title = jobs[0].spec.name if len(jobs) == 1 else f"{len(jobs)} models"
        initial_progress = min(loop.state.share for loop in loops)
        update_progress = stack.enter_context(track_progress(title, initial_progress)) if has_checkpoints else None
        for loop in loops:
            while loop.state.share < 1:
                stop_flags = [other.advance(signals) for other in loops if other.state.share < 1]
                unfinished = [other for other in loops if other.state.share < 1]
                if any(stop_flags) and unfinished:
                    for other in unfinished:
                        with other.use_stream():
                            other.save_checkpoint()
                    # A barrier: torchrun kills all ranks when one exits, so none may exit before rank 0 has saved.
                    distributed.is_true_on_any_rank(True)
                    step = unfinished[0].state.step
                    raise SignalInterruptError(f"stopped and saved at step {step:,}; run the same command to resume")
                if update_progress:
                    update_progress(min(other.state.share for other in loops), loops[-1].format_status())
            loop.close()
            if loop is loops[-1]:
                stack.close()
            yield loop.state


@contextmanager
def _open_loop(job: TrainingJob, context: ExecutionContext, use_stream: bool) -> Iterator["_TrainingLoop"]:
    spec = job.spec
    optimizer = spec.optimizer_type(spec.model.to(context.device), job.settings, context.dtype, spec.lr_multipliers)
    try:
        with closing(_TrainingLoop(job, optimizer, context, use_stream)) as loop:
            yield loop
    finally:
        optimizer.detach_model()


class _TrainingLoop:
    def __init__(self, job: TrainingJob, optimizer: Optimizer, context: ExecutionContext, use_stream: bool) -> None:
        self.spec, self.optimizer, self.budget, self.context = job.spec, optimizer, job.budget, context
        self.checkpoint_manager = checkpoint_manager = job.checkpoint_manager
        self.tensors = optimizer.state_dict()
        state = checkpoint_manager.load_checkpoint(self.tensors) if checkpoint_manager else TrainingState()
        self.state = context.distributed.broadcast_object(state)
        if context.distributed.world_size > 1:
            for tensor in self.tensors.values():
                dist.broadcast(tensor, 0)
        optimizer.reset_buffers()
        self.checkpoint_progress, self.checkpoint_seconds = self.state.share, self.state.seconds
        checkpoint_bytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.min_checkpoint_interval = checkpoint_bytes / _MAX_CHECKPOINT_BYTES_PER_SECOND
        self.pending_losses: list[Tensor] = []  # still on the device
        self.displayed_metrics: dict[str, float] = {}
        if self.state.step:
            log_message(f"Resuming {self.spec.name} from step {self.state.step:,}")
        self.run_step: Any = TrainingStep(self.spec.model, optimizer, context)
        self.loader: Generator[tuple[Any, int | None], None, None]
        if self.spec.graph_key and context.device.type == "cuda":
            optimizer.set_schedule(self.state.step + 1, compute_schedule(job.settings, self.budget, 0, 0))
            # This first call to `load_batches` also fills its lazy caches, which the forked workers then inherit.
            self.run_step = select_step_function(self.run_step, self.spec.graph_key, self.spec.load_batches(0))
            load_step = partial(self.spec.load_step, flatten=True)
            self.loader = prefetch_steps(load_step, self.state.step, self.spec.max_loader_workers, pin_memory=True)
        else:
            self.loader = (self.spec.load_step(step, flatten=False) for step in count(self.state.step))
        self.start_time: float | None = None
        self.stream = torch.cuda.Stream() if use_stream else None
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())

    def use_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def advance(self, signals: Sequence[int]) -> bool:
        """Run one step, with its logging and checkpoint if due. Return whether any rank has received `signals`."""
        state = self.state
        if self.start_time is None:
            self.start_time = time.monotonic() - state.seconds
        self.spec.on_step()
        values = compute_schedule(self.optimizer.settings, self.budget, state.step, state.seconds)
        with self.use_stream():
            self.optimizer.set_schedule(state.step + 1, values)
            batches, rng_seed = next(self.loader)
            with nullcontext() if rng_seed is None else seed_device(self.context.device, rng_seed):
                self.pending_losses.append(self.run_step(batches))
            if state.step + 1 == self.budget.steps:
                self._collect_losses()  # synchronizes, so that the clock includes the queued device work
            seconds = time.monotonic() - self.start_time
            seconds, stop = self.context.distributed.synchronize_clock_and_stop(seconds, bool(signals))
            state.record_step(seconds)
            state.replayed = isinstance(self.run_step, CudaGraphStep) and not self.run_step.failure
            previous_row = int(state.share * _METRICS_ROWS_PER_RUN)
            state.share = self.budget.compute_progress(state.step, seconds)
            if int(state.share * _METRICS_ROWS_PER_RUN) > previous_row or state.step % _MAX_STEPS_PER_METRICS_ROW == 0:
                self._log_metrics(values.lr)
            if state.share < 1 and not stop and self._is_checkpoint_due():
                self.save_checkpoint()
        return stop

    def close(self) -> None:
        """Stop the loader, and make the model usable on the caller's stream."""
        self.loader.close()
        if self.stream:
            self.stream.synchronize()
        self.optimizer.detach_model()

    def _collect_losses(self) -> None:
        state = self.state
        state.losses += torch.stack(self.pending_losses).tolist() if self.pending_losses else []
        self.pending_losses.clear()
        if not all(map(math.isfinite, state.losses)):
            raise self._make_divergence_error()
        if state.loss_first is None:
            state.loss_first = state.losses[0]

    def _make_divergence_error(self) -> AbortedError:
        return AbortedError(
            f"the loss became NaN by step {self.state.step:,}; the last good checkpoint is intact. "
            f"Restart with a lower learning rate (--set lr={self.optimizer.settings.lr / 3:.1g} and another -o), "
            "or resume with --precision fp32"
        )

    def _require_finite_weights(self) -> None:
        """A step with a finite loss can still produce non-finite weights."""
        if not torch.stack([parameter.detach().sum() for parameter in self.spec.model.parameters()]).isfinite().all():
            raise self._make_divergence_error()

    def _log_metrics(self, lr: float) -> None:
        state = self.state
        self._collect_losses()
        if state.share == 1:
            self._require_finite_weights()
        state.loss_last, state.losses = math.fsum(state.losses) / len(state.losses), []
        if self.context.distributed.is_main_rank:
            metrics = {"loss": state.loss_last, **self.spec.on_log(state)}
            self.displayed_metrics |= metrics
            if self.checkpoint_manager:
                row = {**metrics, "lr": lr, "seconds": state.seconds}
                self.checkpoint_manager.log_metrics(state.step, row, flush=state.share == 1)

    def _is_checkpoint_due(self) -> bool:
        fraction, seconds = self.state.share - self.checkpoint_progress, self.state.seconds - self.checkpoint_seconds
        return seconds >= _MAX_CHECKPOINT_SECONDS or (
            fraction >= _CHECKPOINT_FRACTION and seconds >= self.min_checkpoint_interval
        )

    def save_checkpoint(self) -> None:
        self._collect_losses()
        self.checkpoint_progress, self.checkpoint_seconds = self.state.share, self.state.seconds
        if self.checkpoint_manager:
            self._require_finite_weights()
            release_freed_memory()
            self.checkpoint_manager.save_checkpoint(self.tensors, self.state)
            self.spec.on_checkpoint(self.state)

    def format_status(self) -> str:
        lines_per_second = self.state.steps_per_second * self.optimizer.settings.batch
        metrics = "".join(f"  {name} {value:.3g}" for name, value in self.displayed_metrics.items())
        return f"step {self.state.step:,}{metrics}  {lines_per_second:,.0f} lines/s"


@contextmanager
def translate_out_of_memory_error() -> Iterator[None]:
    """Convert host and device allocation failures to an `AbortedError` that names the options to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise AbortedError(
            "out of memory; the last checkpoint is intact. Resume pretraining with a higher --accumulate (except "
            "siglip and moco, whose loss depends on the batch), or restart with a smaller --size or --set batch=N"
        ) from error

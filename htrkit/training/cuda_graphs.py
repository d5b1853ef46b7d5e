"""Replay whole training steps as CUDA graphs, one graph per batch shape."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from htrkit.core.console import log_message
from htrkit.data.batch import map_leaves, to_device
from htrkit.data.device_rows import DeviceRows
from htrkit.runtime.graph_recorder import Computation, CudaGraphRecorder
from htrkit.runtime.seeding import seed_device
from htrkit.training.flat_batches import FlatBatches, flatten_batches
from htrkit.training.step import TrainingStep
from htrkit_kernels.validation_cache import check_once, describe_error, get_cache_path

StepFunction = Callable[[FlatBatches], Tensor]

_MAX_GRAPHS = 256  # further shapes are rare, and run eagerly
_TOLERANCE = 0.02  # relative; bf16 rounding and atomic additions vary between runs


@dataclass(frozen=True)
class _CapturedGraph:
    static_buffer: Tensor
    replay: Computation


class CudaGraphStep:
    """Captures a step the first time that a batch shape occurs, and replays it afterwards."""

    def __init__(self, step: TrainingStep, recorder: CudaGraphRecorder) -> None:
        self._step, self._recorder = step, recorder
        self._graphs: dict[str, _CapturedGraph] = {}
        self.failure: RuntimeError | None = None  # set after falling back to eager steps

    def __call__(self, batches: FlatBatches) -> Tensor:
        if graph := self._graphs.get(batches.shape_key):
            graph.static_buffer.copy_(batches.buffer, non_blocking=True)
            return graph.replay()
        if self.failure or len(self._graphs) == _MAX_GRAPHS:
            return self._step(batches.unflatten())
        static_buffer = batches.buffer.to(self._step.context.device, copy=True)
        inputs = replace(batches, buffer=static_buffer).unflatten()
        loss = None
        try:
            if not self._graphs:  # a later warm-up would need a step's memory in addition to the graph pool
                loss = self._recorder.run_warmup(lambda: self._step(inputs))
            replay = self._recorder.capture_graph(lambda: self._step(inputs))
            self._graphs[batches.shape_key] = _CapturedGraph(static_buffer, replay)
            return replay() if loss is None else loss
        except RuntimeError as error:
            self.failure = error.with_traceback(None)  # the traceback would keep the activations allocated
        log_message(f"Steps are no longer replayed as CUDA graphs: {describe_error(self.failure)}")
        self._graphs.clear()
        self._step.optimizer.reset_buffers()
        return self._step(inputs) if loss is None else loss


def validate_graph_replay(step: TrainingStep, recorder: CudaGraphRecorder, batches: Sequence[Any]) -> str | None:
    """Compare a replayed step with an eager one, and return the failure reason or None.

    The graph is captured on different pixels than it is replayed on. The model's state is restored afterwards.
    """
    optimizer = step.optimizer
    state = optimizer.state_dict()
    initial_state = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def run_and_restore(step_function: Callable[[Any], Tensor], inputs: Any) -> tuple[float, list[Tensor]]:
        """Return the loss and the change in each first moment, which is proportional to the applied gradient."""
        try:
            with seed_device(step.context.device, 0):
                loss, moments = float(step_function(inputs)), optimizer.first_moments
            return loss, [moment.cpu() - initial_state[f"mean/{name}"] for name, moment in moments.items()]
        finally:
            for name, tensor in state.items():
                tensor.copy_(initial_state[name])
            optimizer.reset_buffers()

    eager_loss, eager_changes = run_and_restore(step, batches)
    if step.context.device.type == "cuda":
        run_and_restore(partial(_run_without_synchronization, step), to_device(list(batches), step.context.device))
    graph_step = CudaGraphStep(step, recorder)
    run_and_restore(graph_step, flatten_batches(map_leaves(list(batches), Tensor | DeviceRows, _reverse_input_rows)))
    if graph_step.failure:
        raise graph_step.failure  # `check_once` caches it, unless it is an out-of-memory error
    loss, changes = run_and_restore(graph_step, flatten_batches(batches))
    squared_error = sum(float((a - b).square().sum()) for a, b in zip(changes, eager_changes, strict=True))
    squared_norm = sum(float(change.square().sum()) for change in eager_changes)
    if abs(loss - eager_loss) <= _TOLERANCE * abs(eager_loss) and squared_error <= _TOLERANCE**2 * squared_norm:
        return None
    return f"a replayed step (loss {loss:.5g}) differs from an eager step (loss {eager_loss:.5g})"


def select_step_function(step: TrainingStep, graph_key: str, batches: Sequence[Any]) -> StepFunction:
    """Return `step` as CUDA graphs if this GPU passes validation for this model, or else as eager steps."""
    context = step.context
    name = f"CUDA graph of {graph_key}, {len(batches)} passes, {context.precision}, {context.selection.kernels} kernels"
    if context.distributed.world_size > 1:
        # Validation runs collectives, so either every rank has a cached result or none has.
        name += f", {context.distributed.world_size} ranks"
        if context.distributed.is_true_on_any_rank(not get_cache_path(name, context.device).exists()):
            get_cache_path(name, context.device).unlink(missing_ok=True)
            context.distributed.is_true_on_any_rank(False)  # a barrier: ranks on one host share the cache
    if reason := check_once(name, context.device, lambda: validate_graph_replay(step, CudaGraphRecorder(), batches)):
        cache_path = get_cache_path(name, context.device)
        log_message(f"Steps are not replayed as CUDA graphs: {reason}; delete {cache_path} to validate again")
        return lambda flat_batches: step(flat_batches.unflatten())
    return CudaGraphStep(step, CudaGraphRecorder())


def _run_without_synchronization(step: TrainingStep, batches: Sequence[Any]) -> Tensor:
    """Raise if the step waits for the GPU. During a capture, the same error could leave CUDA's generator unusable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        return step(batches)
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _reverse_input_rows(value: Tensor | DeviceRows) -> Tensor | DeviceRows:
    """Reverse pixels and features, and leave offsets and tokens valid."""
    if isinstance(value, DeviceRows):
        return replace(value, indices=value.indices.flip(0))
    return value.flip(0) if value.dtype == torch.uint8 or value.is_floating_point() else value

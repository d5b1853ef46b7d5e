"""Choose the fastest tiles of an op on a GPU. This runs only inside `select`, so no launch ever times or waits."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from htrkit_kernels.sample_inputs import INPUT_FACTORIES, copy_inputs
from htrkit_kernels.tiles import TILE_CANDIDATES, TileChoices, set_tile_choices
from htrkit_kernels.torch_compat import delay_current_stream
from htrkit_kernels.validation import enable_autograd, get_differentiable_inputs, get_op_module, validate_kernel
from htrkit_kernels.validation_cache import describe_error, is_out_of_memory, read_cache_entry, write_cache_entry

_MIN_SPEEDUP = 1.03  # a smaller gain may be noise
_CALLS_PER_MEASUREMENT = 5
_MEASUREMENT_COUNT = 5


class TuningCase(NamedTuple):
    timeout_seconds: float  # no candidate is compiled after this
    parameters: dict[str, Any]


# A bf16 batch of 32 ragged lines in the base model.
_LENGTHS = range(100, 256, 5)
_BASE_SHAPE = {"row_count": sum(_LENGTHS), "width": 768}
TUNING_CASES = {
    "strip_embed": TuningCase(3, {**_BASE_SHAPE, "has_index": True}),
    "attention": TuningCase(10, {"lengths": _LENGTHS, "head_count": 12, "head_dim": 64}),
    "residual_norm": TuningCase(3, _BASE_SHAPE),
    "swiglu": TuningCase(2, {**_BASE_SHAPE, "width": 2048}),
    "adamw_step": TuningCase(2, {"element_count": 1 << 23, "has_ema": True}),
    "ctc_loss": TuningCase(2, {"lengths": _LENGTHS, "target_lengths": range(25, 57), "class_count": 100}),
}


def load_or_tune_tiles(op: str, device: torch.device) -> None:
    """Set the tiles of the validated `op` from its cache entry, tuning them first if the entry has none."""
    entry = read_cache_entry(op, device)
    if op not in TILE_CANDIDATES or "fault" not in entry:  # without a writable cache, every process would tune
        return
    if "tiles" not in entry:
        try:
            entry["tiles"] = _tune_tiles(op, device)
        except Exception as error:
            if is_out_of_memory(error):  # transient, so the next process tunes again
                return
            entry |= {"tiles": {}, "tuning_error": describe_error(error)}
        finally:
            set_tile_choices(op, {})
        write_cache_entry(op, device, entry)
    set_tile_choices(op, entry["tiles"])


def _tune_tiles(op: str, device: torch.device) -> TileChoices:
    """Return the fastest candidate of each tile, or the defaults if the fastest ones fail validation."""
    with enable_autograd(device):
        run_op = _prepare_op_call(op, device)
        best_choices: TileChoices = {}
        set_tile_choices(op, best_choices)
        best_seconds = _measure_device_seconds(run_op, device)
        deadline = time.monotonic() + TUNING_CASES[op].timeout_seconds
        # Sorted by candidate index, so that a timeout leaves no tile without an alternative tried.
        trials = sorted((index, name) for name, tiles in TILE_CANDIDATES[op].items() for index in range(1, len(tiles)))
        for index, tile_name in trials:
            if time.monotonic() > deadline:
                break
            choices = best_choices | {tile_name: index}
            set_tile_choices(op, choices)
            with suppress(_get_resource_error_type()):  # the tile needs more shared memory than this GPU has
                seconds = _measure_device_seconds(run_op, device)
                if seconds * _MIN_SPEEDUP < best_seconds:
                    best_choices, best_seconds = choices, seconds
    set_tile_choices(op, best_choices)
    return {} if best_choices and validate_kernel(op, device) else best_choices


def _get_resource_error_type() -> type[Exception]:
    from triton.runtime.errors import OutOfResources

    return OutOfResources


def _prepare_op_call(op: str, device: torch.device) -> Callable[[], None]:
    """Return a function that enqueues the forward and the backward pass of `op` without synchronizing."""
    inputs = copy_inputs(INPUT_FACTORIES[op](torch.bfloat16, **TUNING_CASES[op].parameters), device)
    compute_fused = get_op_module(op).compute_fused

    def run_op() -> None:
        result = compute_fused(*inputs)
        if result is not None:
            outputs = [result] if isinstance(result, Tensor) else list(result)
            torch.autograd.grad(outputs, get_differentiable_inputs(inputs), [output.detach() for output in outputs])

    return run_op


def _measure_device_seconds(function: Callable[[], None], device: torch.device) -> float:
    """Return the minimum device time of one call without host launch overhead, as in a CUDA graph."""
    function()  # compiles
    durations, enqueue_seconds = [], 0.0
    with torch.cuda.device(device):
        for _ in range(1 + _MEASUREMENT_COUNT):
            start_event, end_event = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            delay_current_stream(min(2 * enqueue_seconds, 0.05))  # the GPU waits until every call is enqueued
            start_time = time.perf_counter()
            start_event.record()
            for _ in range(_CALLS_PER_MEASUREMENT):
                function()
            end_event.record()
            enqueue_seconds = time.perf_counter() - start_time
            end_event.synchronize()
            durations.append(start_event.elapsed_time(end_event) / 1000)
    return min(durations[1:]) / _CALLS_PER_MEASUREMENT

"""Select the Triton kernel or the reference implementation of each op for a device."""

import os
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch

from htrkit_kernels.dispatch import OPS, KernelError, set_enabled_kernels
from htrkit_kernels.tuning import load_or_tune_tiles
from htrkit_kernels.validation import validate_kernel
from htrkit_kernels.validation_cache import (
    check_once,
    describe_error,
    get_cache_path,
    get_device_name,
    is_out_of_memory,
)


@dataclass(frozen=True)
class Selection:
    kernels: str  # "triton", "torch" or "mixed"
    reasons: dict[str, str]  # op name → the selected implementation and the reason


def select(choice: str, device: torch.device) -> Selection:
    """Set the implementation of every op for this process. `choice` is "auto", "triton" or "torch"."""
    if choice not in ("auto", "triton", "torch"):
        raise ValueError(f"unknown kernels {choice!r}; expected auto, triton or torch")
    disabled_reason = _get_disabled_reason(choice, device)
    failure_reasons = {op: disabled_reason or _validate_and_tune(op, device) for op in OPS}
    if choice == "triton":
        for op, failure_reason in failure_reasons.items():
            if failure_reason:
                raise KernelError(f"the {op} kernel cannot run: {failure_reason}")
    enabled_ops = frozenset(op for op in OPS if not failure_reasons[op])
    set_enabled_kernels(enabled_ops, device.type, is_strict=choice == "triton")
    is_validated = enabled_ops and _is_gpu(device)
    enabled_reason = f"validated on {get_device_name(device)}" if is_validated else "interpreted, which is slow"
    reasons = {
        op: f"torch: {failure_reason}" if failure_reason else f"triton: {enabled_reason}"
        for op, failure_reason in failure_reasons.items()
    }
    return Selection({0: "torch", len(OPS): "triton"}.get(len(enabled_ops), "mixed"), reasons)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _get_disabled_reason(choice: str, device: torch.device) -> str | None:
    """Return the reason that disables all kernels, or None."""
    if choice == "torch":
        return "the reference implementations were requested"
    if not _is_gpu(device) and (choice == "auto" or device.type != "cpu"):
        return f"Triton compiles for CUDA GPUs, and the device is {device.type}"
    try:
        import_module("triton" if _is_gpu(device) else "triton.runtime.interpreter")
    except ImportError as error:
        return f"Triton is not installed or cannot be imported ({describe_error(error)})"
    return None


def _validate_and_tune(op: str, device: torch.device) -> str | None:
    """Return the reason why the kernel of `op` failed validation, or None."""
    if not _is_gpu(device):
        return None
    failure_reason = check_once(op, device, partial(validate_kernel, op, device))
    if failure_reason is None and device.type == "cuda" and os.getenv("TRITON_INTERPRET", "0") == "0":
        load_or_tune_tiles(op, device)
    try:
        torch.zeros((), device=device).item()
    except RuntimeError as error:  # a sticky CUDA error would be cached as a failure of every remaining op
        next_step = "free some GPU memory and run" if is_out_of_memory(error) else "run"
        raise KernelError(
            f"validating the {op} kernel left the GPU unusable in this process "
            f"({failure_reason or describe_error(error)}); {next_step} the command again"
        ) from error
    if failure_reason is None:
        return None
    return (
        f"failed validation on {get_device_name(device)} ({failure_reason}); "
        f"delete {get_cache_path(op, device)} to validate again"
    )

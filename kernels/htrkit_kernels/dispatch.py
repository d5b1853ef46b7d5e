"""Process-wide state that routes each op call to its Triton kernel or to its reference implementation."""

from dataclasses import dataclass

import torch
from torch import Tensor

OPS = (
    "strip_embed",
    "masked_loss",
    "attention",
    "residual_norm",
    "swiglu",
    "adamw_step",
    "ctc_loss",
    "add_background",
    "normalize_contrast",
    "augment",
    "random_mask",
)


class KernelError(RuntimeError):
    """A Triton kernel is required but cannot run."""


@dataclass(frozen=True)
class _DispatchState:
    enabled_ops: frozenset[str] = frozenset()
    device_type: str = ""
    is_strict: bool = False


_state = _DispatchState()


def set_enabled_kernels(enabled_ops: frozenset[str], device_type: str, is_strict: bool) -> None:
    """Route `enabled_ops` to Triton on `device_type`. With `is_strict`, unsupported inputs raise `KernelError`."""
    global _state
    _state = _DispatchState(enabled_ops, device_type, is_strict)


def should_use_kernel(op: str, tensor: Tensor, unsupported_reason: str | None = None) -> bool:
    """Return whether this call of `op` runs the Triton kernel.

    `tensor` has the device and compute dtype of the call. `unsupported_reason` describes an unsupported shape.
    """
    if op not in _state.enabled_ops or tensor.device.type != _state.device_type:
        return False
    if tensor.dtype not in (torch.float32, torch.bfloat16, torch.uint8):
        unsupported_reason = str(tensor.dtype)
    if unsupported_reason and _state.is_strict:
        raise KernelError(f"the {op} kernel does not support {unsupported_reason}")
    return unsupported_reason is None

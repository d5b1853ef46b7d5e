"""Compare a kernel's outputs and gradients with those of its reference implementation in float64."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from htrkit_kernels.sample_inputs import INPUT_FACTORIES, OpInputs, copy_inputs

# Upper bounds on ‖result - reference‖ / ‖reference‖. TF32 would give 3e-4.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
_MAX_ROUNDED_FRACTION = 0.05  # of uint8 pixels, which may differ by one gray level; contrast has many exact ties

_RAGGED_BATCH = {"lengths": (150, 0, 1, 67), "head_count": 3, "padding_rows": 5, "has_gaps": True}
_RAGGED_IMAGES = {"widths": (601, 0, 1, 67, 128), "padding_rows": 5}
VALIDATION_CASES: dict[str, list[tuple[torch.dtype, dict[str, Any]]]] = {
    "strip_embed": [
        (torch.bfloat16, {"row_count": 601, "width": 192, "has_index": True}),
        (torch.float32, {"row_count": 301, "width": 96, "has_mask": True}),
    ],
    "masked_loss": [(torch.bfloat16, {"row_count": 77}), (torch.float32, {"row_count": 77, "squared": False})],
    "attention": [
        (torch.bfloat16, {**_RAGGED_BATCH, "head_dim": 64}),
        (torch.bfloat16, {**_RAGGED_BATCH, "head_dim": 32, "window": 40}),
        (torch.float32, {**_RAGGED_BATCH, "head_dim": 64, "causal": True}),
    ],
    "residual_norm": [
        (torch.bfloat16, {"row_count": 601, "width": 768}),
        (torch.float32, {"row_count": 77, "width": 96}),
    ],
    "swiglu": [(torch.bfloat16, {"row_count": 77, "width": 384}), (torch.float32, {"row_count": 77, "width": 171})],
    "adamw_step": [
        (torch.bfloat16, {"element_count": 5120, "has_ema": True}),
        (torch.float32, {"element_count": 5120}),
    ],
    "ctc_loss": [
        (torch.bfloat16, {"lengths": (40, 0, 3), "target_lengths": (35, 0, 4), "class_count": 9, "padding_rows": 5}),
        (torch.float32, {"lengths": (150, 1, 67), "target_lengths": (130, 0, 20), "class_count": 150}),
    ],
    "add_background": [(torch.float32, _RAGGED_IMAGES)],
    "normalize_contrast": [(torch.float32, _RAGGED_IMAGES)],
    "augment": [
        (torch.float32, {"widths": range(30, 54), "padding_rows": 5, "strength": 2.0}),
        (torch.float32, {**_RAGGED_IMAGES, "has_excluded": False}),
    ],
    "random_mask": [(torch.float32, _RAGGED_IMAGES)],
}


def get_op_module(op: str) -> ModuleType:
    """Return the module that defines `compute_reference` and `compute_fused` for `op`."""
    return import_module(f"htrkit_kernels.{op.removesuffix('_step')}")


@contextmanager
def enable_autograd(device: torch.device) -> Iterator[None]:
    """Override the caller's inference, gradient and autocast modes."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


def validate_kernel(op: str, device: torch.device) -> str | None:
    """Check that the kernel of `op` is accurate and deterministic on `device`. Return the failure reason, or None."""
    op_module = get_op_module(op)
    with enable_autograd(device):
        for dtype, parameters in VALIDATION_CASES[op]:
            inputs = INPUT_FACTORIES[op](dtype, **parameters)
            expected = run_reference(op, inputs)
            results = run_forward_backward(op_module.compute_fused, copy_inputs(inputs, device))
            repeated_results = run_forward_backward(op_module.compute_fused, copy_inputs(inputs, device))
            relative_error = compute_max_relative_error(results, expected)
            if not relative_error <= TOLERANCES[dtype]:  # also true for NaN
                return f"differs from its reference implementation by {relative_error:.1e} in {dtype}"
            if not all(map(torch.equal, results, repeated_results)):
                return f"is nondeterministic in {dtype}"
    return None


def run_reference(op: str, inputs: OpInputs) -> list[Tensor]:
    """Return the results of the reference implementation on the CPU, computed in float64."""
    function = get_op_module(op).compute_reference
    if "dtype" in signature(function).parameters:  # an op without floating-point inputs
        function = partial(function, dtype=torch.float64)
    return run_forward_backward(function, copy_inputs(inputs, "cpu", to_float64=True))


def run_forward_backward(function: Callable[..., Any], inputs: OpInputs) -> list[Tensor]:
    """Return the outputs of `function`, followed by its input gradients for fixed random output gradients.

    For an in-place op, which returns None, return the updated buffers instead.
    """
    result = function(*inputs)
    if result is None:
        return [buffer for buffer in vars(inputs[0]).values() if buffer is not None]
    outputs = [result] if isinstance(result, Tensor) else list(result)
    if not get_differentiable_inputs(inputs):
        return outputs
    generator = torch.Generator().manual_seed(1)
    # Rounded to bf16, so that the values are identical in every dtype.
    output_grads = [torch.randn(output.shape, generator=generator).bfloat16().to(output) for output in outputs]
    input_grads = torch.autograd.grad(outputs, get_differentiable_inputs(inputs), output_grads)
    return [*(output.detach() for output in outputs), *input_grads]


def get_differentiable_inputs(inputs: OpInputs) -> list[Tensor]:
    return [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]


def compute_max_relative_error(results: list[Tensor], references: list[Tensor]) -> float:
    """Return the maximum of ‖result - reference‖ / ‖reference‖, or NaN. For a zero reference the error is absolute.

    For pixels and masks, the error is the maximum absolute difference, or 0 if pixels differ only by rounding.
    """
    errors = []
    for result, reference in zip(results, references, strict=True):
        if not reference.is_floating_point():
            differences = (result.to(reference.device).double() - reference.double()).abs()
            is_rounding = reference.dtype == torch.uint8 and differences.max() <= 1
            errors.append(differences.max() * (not (is_rounding and differences.mean() <= _MAX_ROUNDED_FRACTION)))
            continue
        reference_norm = reference.norm()
        errors.append((result.to(reference) - reference).norm() / (reference_norm if reference_norm > 1e-9 else 1))
    return torch.stack(errors).max().item()

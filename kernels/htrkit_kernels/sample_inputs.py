"""Random inputs for each op, used by kernel validation, the tests and the benchmarks.

Each factory returns the arguments of the op's `compute_reference` on the CPU, without using the global generator.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from htrkit_kernels.adamw import AdamWBuffers
from htrkit_kernels.constants import LINE_HEIGHT, PIXELS_PER_STRIP, STRIP_WIDTH
from htrkit_kernels.launcher import ceil_div
from htrkit_kernels.packed_images import PackedImages, compute_column_mask
from htrkit_kernels.packing import Packing

OpInputs = tuple[Any, ...]


def make_strip_embed_inputs(
    dtype: torch.dtype, row_count: int, width: int, has_index: bool = False, has_mask: bool = False, seed: int = 0
) -> OpInputs:
    """With `has_index`, the `row_count` rows are gathered at random from `4 * row_count` strips."""
    generator = torch.Generator().manual_seed(seed)
    strips = _sample_strips(generator, 4 * row_count if has_index else row_count)
    weight = _sample_leaf_tensor(generator, (width, PIXELS_PER_STRIP), dtype, std=1 / 16)
    bias = _sample_leaf_tensor(generator, (width,))
    index = torch.randperm(len(strips), generator=generator)[:row_count] if has_index else None
    masked = _sample_mask(generator, row_count) if has_mask else None
    mask_token = _sample_leaf_tensor(generator, (width,)) if has_mask else None
    return strips, weight, bias, index, masked, mask_token


def make_masked_loss_inputs(dtype: torch.dtype, row_count: int, squared: bool = True, seed: int = 0) -> OpInputs:
    generator = torch.Generator().manual_seed(seed)
    prediction = _sample_leaf_tensor(generator, (row_count, PIXELS_PER_STRIP), dtype)
    return prediction, _sample_strips(generator, row_count), _sample_mask(generator, row_count), squared


def make_attention_inputs(
    dtype: torch.dtype,
    lengths: Sequence[int],
    head_count: int,
    head_dim: int,
    window: int = 0,
    causal: bool = False,
    padding_rows: int = 0,
    has_gaps: bool = False,
    seed: int = 0,
) -> OpInputs:
    """With `has_gaps`, positions are not consecutive, like those of the visible strips of a masked line."""
    generator = torch.Generator().manual_seed(seed)
    increments = [
        torch.randint(1, 4 if has_gaps else 2, (length,), generator=generator) for length in (*lengths, padding_rows)
    ]
    positions = torch.cat([line_increments.cumsum(0) - 1 for line_increments in increments]).int()
    packing = replace(_make_packing(lengths, padding_rows), positions=positions)
    qkv = _sample_leaf_tensor(generator, (packing.rows, 3, head_count, head_dim), dtype, mean=0.3)
    gains = _sample_leaf_tensor(generator, (2, head_dim), mean=1, std=0.3)
    return qkv, gains, packing, window, causal, 10_000.0


def make_residual_norm_inputs(dtype: torch.dtype, row_count: int, width: int, seed: int = 0) -> OpInputs:
    generator = torch.Generator().manual_seed(seed)
    stream = _sample_leaf_tensor(generator, (row_count, width), mean=2)
    branch = _sample_leaf_tensor(generator, (row_count, width), dtype)
    return stream, branch, *(_sample_leaf_tensor(generator, (width,)) for _ in range(3))


def make_swiglu_inputs(dtype: torch.dtype, row_count: int, width: int, seed: int = 0) -> OpInputs:
    """`width` is the output width."""
    return (_sample_leaf_tensor(torch.Generator().manual_seed(seed), (row_count, 2 * width), dtype, std=2),)


def make_adamw_step_inputs(
    dtype: torch.dtype, element_count: int, has_ema: bool = False, step: int = 3, seed: int = 0
) -> OpInputs:
    """`dtype` is that of the weight copies; fp32 means none. The learning rate is large, to amplify update errors."""
    generator = torch.Generator().manual_seed(seed)
    weights, grads, mean, std, ema = (torch.randn(element_count, generator=generator) for _ in range(5))
    has_copies = dtype != torch.float32
    weights_copy = torch.zeros(element_count, dtype=dtype) if has_copies else None
    ema_copy = torch.zeros(element_count, dtype=dtype) if has_copies and has_ema else None
    buffers = AdamWBuffers(weights, grads, mean, std**2 + 0.01, weights_copy, ema if has_ema else None, ema_copy)
    return buffers, *(torch.tensor(scalar) for scalar in (0.5, float(step), 1.7, 0.9)), (0.9, 0.999), 0.05


def make_ctc_loss_inputs(
    dtype: torch.dtype,
    lengths: Sequence[int],
    target_lengths: Sequence[int],
    class_count: int,
    padding_rows: int = 0,
    seed: int = 0,
) -> OpInputs:
    generator = torch.Generator().manual_seed(seed)
    packing, target_packing = _make_packing(lengths, padding_rows), _make_packing(target_lengths, padding_rows)
    logits = _sample_leaf_tensor(generator, (packing.rows, class_count), dtype, std=2)
    return logits, packing, torch.randint(class_count - 1, (target_packing.rows,), generator=generator), target_packing


def make_add_background_inputs(dtype: torch.dtype, widths: Sequence[int], padding_rows: int = 0) -> OpInputs:
    return _sample_images(widths, padding_rows), torch.arange(len(widths)) % 4 != 2


def make_normalize_contrast_inputs(dtype: torch.dtype, widths: Sequence[int], padding_rows: int = 0) -> OpInputs:
    return _sample_images(widths, padding_rows), 48


def make_augment_inputs(
    dtype: torch.dtype, widths: Sequence[int], padding_rows: int = 0, strength: float = 1.0, has_excluded: bool = True
) -> OpInputs:
    excluded = torch.arange(len(widths)) % 8 == 3 if has_excluded else None
    return _sample_images(widths, padding_rows), excluded, strength, "view"


def make_random_mask_inputs(dtype: torch.dtype, widths: Sequence[int], padding_rows: int = 0) -> OpInputs:
    return _sample_images(widths, padding_rows), 0.6


INPUT_FACTORIES: dict[str, Callable[..., OpInputs]] = {
    "strip_embed": make_strip_embed_inputs,
    "masked_loss": make_masked_loss_inputs,
    "attention": make_attention_inputs,
    "residual_norm": make_residual_norm_inputs,
    "swiglu": make_swiglu_inputs,
    "adamw_step": make_adamw_step_inputs,
    "ctc_loss": make_ctc_loss_inputs,
    "add_background": make_add_background_inputs,
    "normalize_contrast": make_normalize_contrast_inputs,
    "augment": make_augment_inputs,
    "random_mask": make_random_mask_inputs,
}


def copy_inputs(inputs: OpInputs, device: torch.device | str, to_float64: bool = False) -> OpInputs:
    """Deep-copy `inputs` to `device`. `to_float64` converts the floating-point tensors that are not scalars."""

    def copy_value(value: Any) -> Any:
        if isinstance(value, Packing | PackedImages | AdamWBuffers):
            field_names = [field.name for field in fields(value) if field.init]
            return replace(value, **{name: copy_value(getattr(value, name)) for name in field_names})
        if not isinstance(value, Tensor):
            return value
        dtype = torch.float64 if to_float64 and value.is_floating_point() and value.dim() else value.dtype
        return value.detach().to(device, dtype, copy=True).requires_grad_(value.requires_grad)

    return tuple(copy_value(value) for value in inputs)


def _make_packing(lengths: Sequence[int], padding_rows: int) -> Packing:
    positions = torch.cat([torch.arange(length, dtype=torch.int32) for length in (*lengths, padding_rows)])
    return Packing(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), positions, max(lengths))


def _sample_leaf_tensor(
    generator: torch.Generator,
    shape: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    mean: float = 0,
    std: float = 1,
) -> Tensor:
    return torch.empty(shape).normal_(mean, std, generator=generator).to(dtype).requires_grad_()


def _sample_images(widths: Sequence[int], padding_rows: int) -> PackedImages:
    """Return lines of uniform noise, each with its own range of gray levels."""
    generator = torch.Generator().manual_seed(0)
    packing = _make_packing([ceil_div(width, STRIP_WIDTH) for width in widths], padding_rows)
    strips = _sample_strips(generator, packing.rows) // (1 + packing.line[:, None] % 4).to(torch.uint8)
    keys = torch.randint(-(2**63), 2**63 - 1, (len(widths),), generator=generator)
    images = PackedImages(strips, packing, torch.tensor(widths), keys)
    strips.view(-1, STRIP_WIDTH, LINE_HEIGHT)[~compute_column_mask(images)] = 255
    return images


def _sample_strips(generator: torch.Generator, row_count: int) -> Tensor:
    return torch.randint(256, (row_count, PIXELS_PER_STRIP), dtype=torch.uint8, generator=generator)


def _sample_mask(generator: torch.Generator, row_count: int) -> Tensor:
    return torch.randperm(row_count, generator=generator) < 0.6 * row_count

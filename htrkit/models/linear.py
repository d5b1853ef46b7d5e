"""Layers that multiply by the optimizer's bf16 copy of their weight, which avoids a cast in every forward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.runtime.torch_compat import compute_cpu_linear


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the autocast dtype of `tensor`'s device, or `tensor.dtype` if autocast is disabled."""
    device_type = tensor.device.type
    autocast_enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if autocast_enabled else tensor.dtype


class MixedPrecisionModule(nn.Module):
    """A module whose fp32 `weight` can have a low-precision copy.

    `Optimizer.attach_model` sets `compute_weight` and `accumulates_gradient`, and `detach_model` clears them.
    """

    weight: Tensor
    compute_weight: Tensor | None  # a non-persistent buffer that the optimizer keeps equal to the rounded `weight`
    accumulates_gradient: bool  # backward may add to `weight.grad` directly, bypassing autograd and its hooks

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("compute_weight", None, persistent=False)
        self.accumulates_gradient = False

    def get_compute_weight(self) -> Tensor:
        """Return `weight` in the compute dtype. Its gradient flows to the fp32 parameter."""
        weight, compute_weight = self.weight, self.compute_weight
        dtype = get_compute_dtype(weight)
        if compute_weight is not None and compute_weight.dtype == dtype:
            return _CachedCast.apply(weight, compute_weight)
        return weight.to(dtype)


class _CachedCast(torch.autograd.Function):
    """A cast of `weight` whose result, `compute_weight`, already exists."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, compute_weight: Tensor) -> Tensor:
        return compute_weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _AccumulatingMatmul(torch.autograd.Function):
    """In backward, cuBLAS accumulates directly into the fp32 `weight.grad`, which saves a cast and an addition."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, compute_weight: Tensor) -> Tensor:
        ctx.compute_weight, ctx.weight_grad = compute_weight, weight.grad
        ctx.save_for_backward(input)
        return input @ compute_weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        torch.addmm(ctx.weight_grad, grad.T, ctx.saved_tensors[0], out_dtype=torch.float32, out=ctx.weight_grad)
        return grad @ ctx.compute_weight if ctx.needs_input_grad[0] else None, None, None


class Linear(MixedPrecisionModule, nn.Linear):
    def reset_parameters(self) -> None:
        bound = self.in_features**-0.5  # gives the usual standard deviation of 0.02 at the base width
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if self.accumulates_gradient and self.bias is None and input.ndim == 2 and input.dtype == torch.bfloat16:
            return _AccumulatingMatmul.apply(input, self.weight, self.compute_weight)
        if input.is_cpu and not torch.is_grad_enabled() and get_compute_dtype(input) == torch.float32:
            return compute_cpu_linear(input, self.weight, self.bias)
        return F.linear(input, self.get_compute_weight(), self.bias)


class TiedEmbedding(MixedPrecisionModule, nn.Embedding):
    """A token embedding whose weight is also the output projection. Lookups read the fp32 weight."""

    def compute_logits(self, states: Tensor) -> Tensor:
        """[rows, width] → [rows, vocabulary]."""
        return F.linear(states, self.get_compute_weight())

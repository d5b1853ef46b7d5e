"""Private torch APIs that are faster than their public equivalents. Each has a public fallback."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# F.linear sends fp32 products to MKL, which does not use AVX-512 on AMD CPUs and takes twice as long there as oneDNN.
_USE_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_USE_FOREACH = hasattr(torch, "_foreach_add_")


def compute_cpu_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` on fp32 CPU tensors. Not differentiable: call it only with gradients disabled."""
    if _USE_ONEDNN:
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return F.linear(input, weight, bias)


def add_tensors_in_place(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Add each of `sources` to its destination. On a GPU, one kernel launch handles many tensors."""
    if _USE_FOREACH and destinations:
        torch._foreach_add_(tuple(destinations), tuple(sources))
        return
    for destination, source in zip(destinations, sources, strict=True):
        destination.add_(source)

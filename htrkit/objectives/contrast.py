"""Operations shared by the contrastive objectives: pooling, gathering across ranks and cosine similarity."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from htrkit.data.batch import Batch


def mean_pool(features: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """features [rows, width] → [*starts.shape, width]: the mean of the rows in each range [start, end)."""
    rows = torch.arange(len(features), device=features.device)
    in_range = (rows >= starts[..., None]) & (rows < ends[..., None])
    return (in_range.to(features.dtype) @ features).float() / (ends - starts)[..., None]


def from_all_ranks(values: Tensor, batch: Batch) -> Tensor:
    """Differentiable all-gather: [local lines, ...] → [global lines, ...]. Line counts can differ between ranks.

    Each rank then computes the full loss, so BatchNorm statistics and negatives come from the global batch.
    """
    if not batch.lines_before + batch.lines_after:
        return values
    return _AllReduceSum.apply(F.pad(values, (0, 0) * (values.ndim - 1) + (batch.lines_before, batch.lines_after)))


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _AllReduceSum.forward(ctx, grad)


def compute_cosine_similarities(first: Tensor, second: Tensor) -> Tensor:
    """Return [len(first), len(second)] in fp32, because a low temperature amplifies bf16 rounding errors."""
    with torch.autocast("cuda" if first.is_cuda else "cpu", enabled=False):
        return F.normalize(first.float(), dim=1) @ F.normalize(second.float(), dim=1).T

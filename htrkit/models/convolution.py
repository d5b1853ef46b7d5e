"""A 3 × 3 convolution whose weight gradient is a matrix product on CPUs where oneDNN's is slow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.models.linear import get_compute_dtype

# With AVX2, oneDNN's channels-last weight gradient takes two to seven times as long as its arithmetic.
_HAS_SLOW_WEIGHT_GRADIENT = torch.backends.cpu.get_cpu_capability() == "AVX2"
_PATCH_ELEMENTS_PER_CHUNK = 1 << 18  # so that the unfolded patches stay in cache


class Conv3x3(nn.Conv2d):
    """Padded by one pixel, without bias."""

    def __init__(self, in_channels: int, out_channels: int, stride: tuple[int, int] = (1, 1)) -> None:
        super().__init__(in_channels, out_channels, 3, stride, 1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        if _HAS_SLOW_WEIGHT_GRADIENT and input.is_cpu and self.training and get_compute_dtype(input) == torch.float32:
            return _MatmulGradientConvolution.apply(input, self.weight, self.stride)
        return super().forward(input)


class _MatmulGradientConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, stride: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.stride = stride
        return F.conv2d(input, weight, None, stride, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (input, weight), (needs_input_grad, needs_weight_grad, _) = ctx.saved_tensors, ctx.needs_input_grad
        input_grad = None
        if needs_input_grad:  # `nn.grad.conv2d_input` would lose the input's memory format
            geometry = ctx.stride, (1, 1), (1, 1), False, (0, 0), 1
            input_grad = torch.ops.aten.convolution_backward(
                grad, input, weight, None, *geometry, (True, False, False)
            )[0]
        return input_grad, _compute_weight_gradient(input, grad, ctx.stride) if needs_weight_grad else None, None


def _compute_weight_gradient(input: Tensor, grad: Tensor, stride: tuple[int, int]) -> Tensor:
    """input [batch, in_channels, x, y] and grad [batch, out_channels, x', y'] → [out_channels, in_channels, 3, 3]."""
    in_channels, (_, out_channels, _, output_height) = input.shape[1], grad.shape
    padded = F.pad(input.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    patches = padded.unfold(1, 3, stride[0]).unfold(2, 3, stride[1]).permute(0, 1, 2, 4, 5, 3)  # channels last
    chunk_size = max(1, _PATCH_ELEMENTS_PER_CHUNK // (9 * in_channels * output_height))
    weight_grad = grad.new_zeros(out_channels, 9 * in_channels)
    for image_patches, image_grad in zip(patches, grad.permute(0, 2, 3, 1), strict=True):
        for patch_chunk, grad_chunk in zip(image_patches.split(chunk_size), image_grad.split(chunk_size), strict=True):
            weight_grad.addmm_(grad_chunk.reshape(-1, out_channels).T, patch_chunk.reshape(-1, 9 * in_channels))
    return weight_grad.view(out_channels, 3, 3, in_channels).permute(0, 3, 1, 2)

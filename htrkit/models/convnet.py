"""The layers of the built-in recognizer: 2-D convolutions, then residual 1-D blocks at half the frame rate.

The 1-D blocks replace the LSTMs of a CRNN. They are large matrix products, which a CPU executes near its peak rate.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.imaging.constants import HEIGHT, STRIP_PIXELS
from htrkit.models.convolution import Conv3x3
from htrkit_kernels import Packing

_GAP_STRIPS = 4  # the receptive field radius of the 2-D layers, and of one 1-D block
_ROW_MULTIPLE = 64  # limits the number of image sizes: a CPU compiles and caches a plan for each
_TOP_ROW, _ROW_COUNT = 7, 48  # a straightened line has almost no ink outside these rows
_PATCH_WIDTH, _PATCH_HEIGHT = 2, 4  # space-to-depth factors


class ConvNet(nn.Module):
    def __init__(self, channels: int, context_blocks: int, width: int) -> None:
        super().__init__()
        column_width, context_width = 3 * channels * _ROW_COUNT // 16, 6 * channels
        self.stem = _FoldedSequential(
            *build_conv_block(_PATCH_WIDTH * _PATCH_HEIGHT, channels),
            nn.ReLU(inplace=True),
            *build_conv_block(channels, 2 * channels, (2, 2)),
            nn.ReLU(inplace=True),
        )
        self.residual = _FoldedSequential(*build_conv_block(2 * channels, 2 * channels))
        self.columns = _FoldedSequential(*build_conv_block(2 * channels, 3 * channels, (2, 1)), nn.ReLU(inplace=True))
        self.downsample = nn.Linear(2 * column_width, context_width)
        self.blocks = nn.ModuleList(_ContextBlock(context_width) for _ in range(context_blocks))
        self.line_summary = nn.Sequential(nn.LayerNorm(context_width), nn.Linear(context_width, context_width))
        self.upsample = nn.Sequential(nn.LayerNorm(context_width), nn.Linear(context_width, 2 * width))

    def forward(self, strips: Tensor, packing: Packing) -> Tensor:
        """uint8 [rows, 256] → features [rows, width]."""
        # Each line starts at an even row, so that its frames are paired in the same way in every batch.
        parities = packing.lengths % 2
        shifts = (parities + _GAP_STRIPS).cumsum(0) - parities
        row_indices = torch.arange(len(strips), device=strips.device) + shifts[packing.line]
        row_count = len(strips) + (_GAP_STRIPS + 1) * (packing.lines + 1)
        row_count += -row_count % _ROW_MULTIPLE
        padded = strips.new_zeros(row_count, STRIP_PIXELS).index_copy_(0, row_indices, ~strips)
        pixels = padded.view(-1, _PATCH_WIDTH, HEIGHT)[..., _TOP_ROW : _TOP_ROW + _ROW_COUNT]
        patches = pixels.unflatten(2, (-1, _PATCH_HEIGHT)).permute(1, 3, 2, 0).flatten(0, 1)  # [channels, y, x]
        # On a CPU, channels-last is faster in the forward pass, but three times slower for weight gradients.
        memory_format = torch.contiguous_format if self.training and not strips.is_cuda else torch.channels_last
        image = self.stem(patches[None].contiguous(memory_format=memory_format) / 255)
        image = self.columns(F.relu(image + self.residual(image), inplace=True))
        x = self.downsample(image[0].permute(2, 1, 0).reshape(row_count // 2, -1))

        cells = row_indices // 2 * packing.lines + packing.line
        counts = x.new_zeros(len(x) * packing.lines).index_add_(0, cells, packing.valid.to(x.dtype))
        membership = counts.view(len(x), -1).clamp(max=1)  # [frame pairs, lines]: 1 where a pair belongs to a line
        mask = membership.sum(1, keepdim=True)
        for index, block in enumerate(self.blocks):
            x = block(x, mask)
            if index == 0:  # the mean over a line describes the script, on which the reading of a shape depends
                x = x + membership @ self.line_summary((membership / membership.sum(0)).T @ x)
        return self.upsample(x).view(row_count, -1).index_select(0, row_indices)


class _FoldedSequential(nn.Sequential):
    """In evaluation mode, folds each BatchNorm2d into the preceding convolution, which saves a pass over the image."""

    def forward(self, image: Tensor) -> Tensor:
        if self.training:
            return super().forward(image)
        layers = iter(self)
        for layer in layers:
            if isinstance(layer, nn.Conv2d):
                norm: Any = next(layers)
                scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
                weight, bias = layer.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale
                image = F.conv2d(image, weight, bias, layer.stride, layer.padding)
            else:
                image = layer(image)
        return image


class _ContextBlock(nn.Module):
    """A ConvNeXt block over frames [rows, width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, (_GAP_STRIPS + 1, 1), padding=(_GAP_STRIPS // 2, 0), groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(inplace=True), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        mixed = self.depthwise((x * mask)[None, :, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).reshape(x.shape)
        return x + self.mlp(mixed)


def build_conv_block(in_channels: int, out_channels: int, stride: tuple[int, int] = (1, 1)) -> list[nn.Module]:
    return [Conv3x3(in_channels, out_channels, stride), nn.BatchNorm2d(out_channels)]

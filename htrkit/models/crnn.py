"""The convolutional encoder of a CRNN. Like the ViT, it outputs one frame per strip. The LSTMs are in `CtcHead`.

The lines of a batch are concatenated into one image, separated by white gaps wider than the receptive field radius.
So lines need no padding to a common width, and a line's frames do not depend on the adjacent lines.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from htrkit.core.errors import UserError
from htrkit.data.batch import Batch
from htrkit.data.line_transform import LineTransform
from htrkit.data.preprocessing import preprocess_batch
from htrkit.imaging.constants import HEIGHT, STRIP_PIXELS
from htrkit.models.convnet import ConvNet, build_conv_block
from htrkit.settings import setting
from htrkit_kernels import Packing

_GAP_STRIPS = 5  # exceeds the receptive field radius of both architectures
_INFERENCE_STRIP_MULTIPLE = 128  # limits the number of image sizes: a CPU compiles and caches a plan for each


@dataclass(frozen=True)
class ConvolutionSettings:
    puigcerver: bool = False  # Puigcerver's five blocks, with `channels` in the first
    channels: int = setting(32, 8, 512)
    blocks: int = setting(1, 0, 2)  # additional blocks at 1/16 of the height
    width: int = setting(128, 8, 4096)  # features per frame
    squeeze: float = setting(0.0, 0, 8)  # horizontal downscaling factor; 0 estimates it from the training lines
    canvas: bool = False
    contrast: bool = True
    straighten: bool = False
    convnet: bool = False  # the built-in recognizer's layers, with `blocks` + 4 residual 1-D blocks

    @property
    def line_transform(self) -> LineTransform:
        return LineTransform(self.canvas, self.squeeze or 1, self.straighten)


class CrnnEncoder(nn.Module):
    def __init__(self, settings: ConvolutionSettings) -> None:
        super().__init__()
        self.settings = settings
        self.layers: nn.Module
        if settings.convnet:
            self.layers = ConvNet(settings.channels, settings.blocks + 4, settings.width)
        else:
            self.layers = _build_puigcerver_layers(settings) if settings.puigcerver else _build_default_layers(settings)

    def forward(self, strips: Tensor, packing: Packing) -> Tensor:
        """uint8 [rows, 256] → features [rows, width]. The image layout is [1, channels, x, y]."""
        if self.settings.convnet:
            return self.layers(strips, packing)
        row_indices = torch.arange(len(strips), device=strips.device) + _GAP_STRIPS * (packing.line + 1)
        row_count = len(strips) + _GAP_STRIPS * (packing.lines + 1)
        row_count += 0 if self.training else -row_count % _INFERENCE_STRIP_MULTIPLE
        padded = strips.new_zeros(row_count, STRIP_PIXELS).index_copy_(0, row_indices, ~strips)
        patch_width, patch_height = (1, 1) if self.settings.puigcerver else (2, 4)  # space-to-depth factors
        image = padded.view(-1, patch_width, HEIGHT // patch_height, patch_height).permute(0, 2, 1, 3).flatten(2)
        return self.layers(
            (image[None].permute(0, 3, 1, 2) / 255).contiguous(memory_format=torch.channels_last)
        ).index_select(0, row_indices)

    def encode_batch(self, batch: Batch) -> Tensor:
        return self(batch.strips, batch.packing)

    def preprocess_and_encode(self, batch: Batch) -> Tensor:
        return self.encode_batch(preprocess_batch(batch, self.settings.contrast))


class _FlattenColumns(nn.Module):
    """[1, channels, x, y] → [x, y * channels]."""

    def forward(self, image: Tensor) -> Tensor:
        return image[0].permute(1, 2, 0).flatten(1)


def _build_default_layers(settings: ConvolutionSettings) -> nn.Sequential:
    """Build layers that downsample early, because on a CPU large activations cost more than the arithmetic."""
    stem_channels, body_channels = settings.channels, 2 * settings.channels
    layers = nn.Sequential()
    for in_channels, out_channels, stride in (
        (8, stem_channels, (1, 1)),
        (stem_channels, body_channels, (2, 2)),
        (body_channels, body_channels, (1, 2)),
        *[(body_channels, body_channels, (1, 1))] * settings.blocks,
    ):
        layers.extend([*build_conv_block(in_channels, out_channels, stride), nn.ReLU(inplace=True)])
    # Max pooling over the height makes the features invariant to the vertical position of the text.
    layers.extend([nn.Conv2d(body_channels, settings.width, 1, bias=False), nn.MaxPool2d((1, HEIGHT // 16))])
    return layers.extend([_FlattenColumns(), nn.BatchNorm1d(settings.width)])


def _build_puigcerver_layers(settings: ConvolutionSettings) -> nn.Sequential:
    """Build Puigcerver's layers. His input has twice this resolution, so the width is halved twice, not three times."""
    layers = nn.Sequential()
    for index, pool_size in enumerate([(2, 2), (2, 2), (1, 2), None, None]):
        in_channels, out_channels = index * settings.channels or 1, (index + 1) * settings.channels
        layers.extend([nn.Dropout(0.2)] if index >= 2 else [])
        layers.extend([*build_conv_block(in_channels, out_channels), nn.LeakyReLU()])
        layers.extend([nn.MaxPool2d(pool_size)] if pool_size else [])
    if settings.width != (width := 5 * settings.channels * HEIGHT // 8):
        raise UserError(
            f"puigcerver=true with channels={settings.channels} outputs {width} features per frame; "
            f"add --set width={width}"
        )
    return layers.append(_FlattenColumns())

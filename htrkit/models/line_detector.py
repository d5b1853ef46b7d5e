"""The line detector's network: a residual U-Net that maps a grayscale page to baseline, extent and direction maps."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from htrkit.document.page import REGION_TYPES
from htrkit.models.convolution import Conv3x3

LINE_HEIGHT = 20.0  # pixels; pages are rescaled so that their median line height has this value
OUTPUT_STRIDE = 2  # input pixels per map pixel
SIZE_MULTIPLE = 32  # the input's height and width must be multiples of the coarsest stride

_DETECTION_CHANNELS = 3
_ATTRIBUTE_CHANNELS = (2, 1, 2, len(REGION_TYPES))
_BACKGROUND_LOGIT = -3.0


@dataclass(frozen=True)
class DetectorSettings:
    channels: tuple[int, ...]  # at strides 2, 4, 8, 16 and 32
    blocks: tuple[int, ...]  # residual blocks in the encoder at strides 4, 8, 16 and 32


DETECTOR_SIZES = {
    "tiny": DetectorSettings((8, 16, 16, 16, 16), (0, 0, 0, 0)),
    "small": DetectorSettings((16, 32, 64, 96, 128), (1, 1, 1, 1)),
    "base": DetectorSettings((24, 48, 80, 112, 128), (1, 2, 2, 2)),
}


class DetectorOutput(NamedTuple):
    """Maps of shape [batch, channels, height, width]: `logits` at stride 2, the others at stride 4."""

    logits: Tensor  # baseline, line start, line end
    log_extents: Tensor  # the polygon's extent above and below the baseline, relative to LINE_HEIGHT
    log_line_height: Tensor  # the page's median line height, relative to LINE_HEIGHT
    direction: Tensor  # the writing direction as (x, y); its norm decreases with uncertainty
    region_logits: Tensor  # one channel per entry of REGION_TYPES


class _ConvNorm(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> None:
        convolution = (
            Conv3x3(in_channels, out_channels)
            if kernel_size == 3
            else nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - stride) // 2, bias=False)
        )
        super().__init__(convolution, nn.BatchNorm2d(out_channels))


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = _ConvNorm(channels, channels), _ConvNorm(channels, channels)
        nn.init.constant_(self.second.get_parameter("1.weight"), 0.3)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu_(self.second(F.relu_(self.first(features))).add_(features))


class _DecoderStage(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.projection, self.block = _ConvNorm(in_channels, out_channels, 1), _ResidualBlock(out_channels)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        return self.block(F.interpolate(self.projection(features), scale_factor=2.0).add_(skip))


class LineDetector(nn.Module):
    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__()
        self.settings = settings
        channels = settings.channels
        self.stem = _ConvNorm(1, channels[0], 6, 2)
        self.encoder = nn.ModuleList(
            nn.Sequential(
                _ConvNorm(in_channels, out_channels, 4 if index < 2 else 2, 2),
                nn.ReLU(inplace=True),
                *(_ResidualBlock(out_channels) for _ in range(block_count)),
            )
            for index, (in_channels, out_channels, block_count) in enumerate(
                zip(channels[:-1], channels[1:], settings.blocks, strict=True)
            )
        )
        self.decoder = nn.ModuleList(_DecoderStage(channels[index + 1], channels[index]) for index in (3, 2, 1))
        self.detection_head = nn.Conv2d(channels[1], _DETECTION_CHANNELS * 4, 1)
        self.attribute_head = nn.Conv2d(channels[1], sum(_ATTRIBUTE_CHANNELS), 1)
        for head in (self.detection_head, self.attribute_head):
            nn.init.normal_(head.weight, std=0.02)
        nn.init.constant_(self.get_parameter("detection_head.bias"), _BACKGROUND_LOGIT)

    def forward(self, images: Tensor) -> DetectorOutput:
        """`images` is [batch, 1, height, width] with values from 0 (black) to 1 (white)."""
        features = F.relu_(self.stem((images - 0.7) * 4).contiguous(memory_format=torch.channels_last))
        skips = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        for stage, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            features = stage(features, skip)
        logits = F.pixel_shuffle(self.detection_head(features), 2).float()
        return DetectorOutput(logits, *self.attribute_head(features).float().split(_ATTRIBUTE_CHANNELS, dim=1))


def fuse_batch_norm(detector: LineDetector) -> LineDetector:
    """Return a copy for inference, with each BatchNorm folded into its convolution."""
    fused = copy.deepcopy(detector).eval().requires_grad_(False)
    for module in list(fused.modules()):
        if isinstance(module, _ConvNorm):
            convolution, norm = module
            assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
            module[0], module[1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()
    return fused.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

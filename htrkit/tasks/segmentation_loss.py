"""The line detector's training objective."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.document.page import REGION_TYPES
from htrkit.models.line_detector import LINE_HEIGHT, DetectorOutput, LineDetector
from htrkit.models.loss import Loss
from htrkit.tasks.segmentation_sampler import CropParameters, CropSampler
from htrkit.tasks.segmentation_targets import UNITS_PER_LINE_HEIGHT, UNKNOWN_REGION_TYPE, LabelChannel

# Standard deviations of the Gaussian targets, and the radius in which attributes are supervised, in line heights.
_BASELINE_SIGMA, _ENDPOINT_SIGMA, _ATTRIBUTE_RADIUS = 0.13, 0.22, 0.3
_MIN_SIGMA = 1.5  # pixels
_EXTENT_QUANTILE = 0.65  # a polygon that cuts an ascender costs more than one that includes extra paper


class SegmentationModel(nn.Module):
    def __init__(self, detector: LineDetector, sampler: CropSampler) -> None:
        super().__init__()
        self.detector, self.sampler = detector, sampler

    def forward(self, parameters: CropParameters, warmup: object = None) -> Loss:
        images, labels = self.sampler(parameters)
        output = self.detector(images)
        line_heights = parameters.line_heights[:, None, None, None]
        loss = _compute_detection_loss(output.logits, labels, line_heights)
        loss = loss + _compute_attribute_loss(output, labels[..., ::2, ::2], line_heights, parameters.rules[:, 0, :2])
        return Loss(loss * len(images), len(images))


def _get_channel(labels: Tensor, channel: LabelChannel) -> Tensor:
    return labels[:, channel : channel + 1]


def _compute_line_weights(labels: Tensor) -> Tensor:
    """Upweight short lines, which have few pixels but count as much as long ones in F1."""
    return (80 / _get_channel(labels, LabelChannel.LENGTH).clamp(min=1)).sqrt().clamp(1, 3)


def _compute_detection_loss(logits: Tensor, labels: Tensor, line_heights: Tensor) -> Tensor:
    distances = labels[:, : LabelChannel.ASCENT] / UNITS_PER_LINE_HEIGHT
    sigmas = [(_MIN_SIGMA / line_heights).clamp(min=sigma) for sigma in (_BASELINE_SIGMA, *[_ENDPOINT_SIGMA] * 2)]
    targets = torch.exp(-0.5 * (distances / torch.cat(sigmas, dim=1)).square().clamp(max=40))
    weights = _compute_line_weights(labels)
    cross_entropy = (F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * weights).mean((0, 2, 3))
    probabilities = logits.sigmoid()
    overlap = (probabilities * targets * weights).sum((0, 2, 3))
    dice = 1 - (2 * overlap + 1) / (((probabilities.square() + targets.square()) * weights).sum((0, 2, 3)) + 1)
    return 4 * cross_entropy.sum() + dice[0] + 0.5 * dice[1:].sum()


def _compute_attribute_loss(output: DetectorOutput, labels: Tensor, line_heights: Tensor, rotations: Tensor) -> Tensor:
    """`rotations` is [batch, 2]: the sine and cosine of the angle from the crop's axes to the page's."""
    distances = _get_channel(labels, LabelChannel.BASELINE_DISTANCE) / UNITS_PER_LINE_HEIGHT
    weights = (distances < _ATTRIBUTE_RADIUS) * _compute_line_weights(labels)

    def compute_mean(losses: Tensor, mask: Tensor | bool = True) -> Tensor:
        return (losses * weights * mask).sum() / weights.sum().clamp(min=1)

    log_scale = (line_heights / LINE_HEIGHT).log()
    extents = labels[:, LabelChannel.ASCENT : LabelChannel.DESCENT + 1] / UNITS_PER_LINE_HEIGHT
    extent_errors = extents - (output.log_extents - log_scale).clamp(max=3).exp()
    extent_losses = torch.maximum(_EXTENT_QUANTILE * extent_errors, (_EXTENT_QUANTILE - 1) * extent_errors)

    angles = _get_channel(labels, LabelChannel.ANGLE) * (math.pi / 128)
    angles = angles - torch.atan2(rotations[:, 0], rotations[:, 1])[:, None, None, None]
    direction_losses = (output.direction - torch.cat([angles.cos(), angles.sin()], dim=1)).square()
    # Most crops are upright. Without this weight, the network is slow to learn more than that prior.
    direction_losses = direction_losses * (1 + 2 * (angles.cos() < -0.5))

    region_types = _get_channel(labels, LabelChannel.REGION_TYPE)
    region_indices = region_types.long().clamp(max=len(REGION_TYPES) - 1)
    is_target = region_indices == torch.arange(len(REGION_TYPES), device=labels.device)[:, None, None]
    region_losses = -output.region_logits.log_softmax(1) * is_target
    return (
        compute_mean(extent_losses, extents.sum(1, keepdim=True) > 0)
        + 0.5 * compute_mean((output.log_line_height - log_scale).abs())
        + 0.7 * compute_mean(direction_losses)
        + 0.3 * compute_mean(region_losses, region_types != UNKNOWN_REGION_TYPE)
    )

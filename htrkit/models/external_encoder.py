"""Adapt an image model that htrkit did not train to the interface of a frozen encoder."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.core.errors import UserError
from htrkit.data.batch import Batch
from htrkit.data.line_transform import IDENTITY_TRANSFORM, LineTransform
from htrkit.data.preprocessing import preprocess_batch
from htrkit.imaging.constants import HEIGHT
from htrkit.storage.tensor_file import compute_checksum

_TRIAL_WIDTHS = (256, 100)  # in pixels; two, so that a model with a fixed input size is rejected before any work


@dataclass(frozen=True)
class ExternalEncoderSettings:
    name: str
    checksum: int  # of the weights
    width: int  # features per frame
    parameter_count: int
    contrast: bool

    @property
    def line_transform(self) -> LineTransform:
        return IDENTITY_TRANSFORM


class ExternalEncoder(nn.Module):
    """`model` maps one line [1, 1, HEIGHT, pixels], from 0 (black) to 1 (white), to a sequence or a feature map.

    Each line is encoded alone, so that no padding reaches `model`. `build_untrained_model` is for the random control.
    """

    def __init__(
        self, name: str, model: nn.Module, contrast: bool, build_untrained_model: Callable[[], nn.Module] | None = None
    ) -> None:
        super().__init__()
        self.name, self.model = name, model.cpu().requires_grad_(False).eval()
        self.build_untrained_model = build_untrained_model or partial(_copy_with_random_weights, model)
        for pixel_count in _TRIAL_WIDTHS:
            try:
                with torch.no_grad():
                    frames = self._encode_line(torch.ones(1, 1, HEIGHT, pixel_count), 1)
            except (RuntimeError, TypeError, ValueError, AssertionError, AttributeError, IndexError) as error:
                raise UserError(
                    f"{name}: fails on a float32 image of shape [1, 1, {HEIGHT}, {pixel_count}] ({error}); "
                    "wrap it in a module that accepts such images at any width"
                ) from error
        tensors = {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        self.settings = ExternalEncoderSettings(
            name, compute_checksum(tensors), frames.shape[1], parameter_count, contrast
        )

    def preprocess_and_encode(self, batch: Batch) -> Tensor:
        """Return features [rows, width]: the model's frames, linearly interpolated to one per strip."""
        batch = preprocess_batch(batch, self.settings.contrast)
        lines = batch.strips.split(batch.packing.lengths.tolist())
        features = torch.cat(
            [self._encode_line(line.view(-1, HEIGHT).T[None, None] / 255, len(line)) for line in lines]
        )
        if not features.isfinite().all():
            raise UserError(
                f"{self.name}: returned NaN or infinite features; check its weights, or use --precision fp32"
            )
        return features

    def build_random_control(self) -> "ExternalEncoder":
        return ExternalEncoder(self.name, self.build_untrained_model(), self.settings.contrast)

    def _encode_line(self, image: Tensor, frame_count: int) -> Tensor:
        output = self.model(image.contiguous())
        features = output[0] if isinstance(output, tuple) else output
        if not isinstance(features, Tensor) or features.ndim not in (3, 4) or len(features) != 1:
            description = f"shape {list(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
            raise UserError(
                f"{self.name}: returned {description}; expected a tensor [lines, frames, features] "
                "or [lines, channels, rows, columns], without global pooling"
            )
        columns = features.float().mean(2) if features.ndim == 4 else features.float().transpose(1, 2)
        mode = "area" if columns.shape[2] > frame_count else "linear"
        return F.interpolate(columns, frame_count, mode=mode)[0].T


def _copy_with_random_weights(model: nn.Module) -> nn.Module:
    """Call `reset_parameters` where a submodule has it. Other vectors get their mean, and other tensors noise."""
    model = deepcopy(model).cpu()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=0.02)
        else:
            nn.init.constant_(parameter, parameter.mean().item())
    for module in model.modules():
        if callable(reset_parameters := getattr(module, "reset_parameters", None)):
            reset_parameters()
    return model

"""htrkit in other PyTorch code: a collate function, and an encoder as a module of padded images."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath
from htrkit.data.batch import pack_images, to_device
from htrkit.data.line import Line
from htrkit.imaging.constants import HEIGHT
from htrkit.models.encoder import AnyEncoder
from htrkit.models.serialization import read_weights
from htrkit.runtime.context import create_execution_context


class LineBatch(NamedTuple):
    images: Tensor  # float32 [lines, 1, HEIGHT, pixels], from 0 (black) to 1 (white); padded with white on the right
    widths: Tensor  # int64 [lines], in pixels, without padding
    texts: list[str | None]
    ids: list[str]


def collate_lines(lines: Sequence[Line]) -> LineBatch:
    """The `collate_fn` of a `DataLoader` over an `htrkit.Dataset`."""
    columns = [torch.tensor(line.image.T) for line in lines]
    images = pad_sequence(columns, batch_first=True, padding_value=255).transpose(1, 2).contiguous()[:, None] / 255
    widths = torch.tensor([len(line_columns) for line_columns in columns])
    return LineBatch(images, widths, [line.text for line in lines], [line.id for line in lines])


class LineEncoder(nn.Module):
    """An encoder with the preprocessing that it was trained with. Gradients reach its parameters, not the pixels."""

    def __init__(self, encoder: AnyEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.feature_width = encoder.settings.width

    def forward(self, images: Tensor, widths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return features [lines, frames, feature_width], padded with zeros, and each line's frame count.

        `images` and `widths` are those of a `LineBatch`, on any device. `images` can also be uint8.
        """
        lines = _crop_lines(images.detach().cpu(), widths)
        batch = pack_images(lines, np.arange(len(lines)), line_transform=self.encoder.settings.line_transform)
        features = self.encoder.preprocess_and_encode(to_device(batch, next(self.parameters()).device))
        frame_counts = batch.packing.lengths
        return pad_sequence(list(features.split(frame_counts.tolist())), batch_first=True), frame_counts


def load_encoder(run: StrPath, *, device: str = "auto", kernels: str = "auto") -> LineEncoder:
    """Load the encoder of a run directory or weights file, with trainable parameters and in evaluation mode."""
    encoder = read_weights(Path(run)).load_encoder()
    context = create_execution_context(device, "fp32", kernels)
    return LineEncoder(encoder).to(context.device).requires_grad_(True).eval()


def _crop_lines(images: Tensor, widths: Tensor | None) -> list[np.ndarray]:
    """Validate the arguments of `LineEncoder.forward`, and return uint8 [HEIGHT, width] for each line."""
    if images.ndim != 4 or images.shape[1:3] != (1, HEIGHT) or not images.numel():
        raise UserError(f"images has shape {list(images.shape)}; expected [lines, 1, {HEIGHT}, pixels]")
    line_count, max_width = len(images), images.shape[3]
    width_list = [max_width] * line_count if widths is None else widths.tolist()
    if len(width_list) != line_count or not all(1 <= width <= max_width for width in width_list):
        raise UserError(f"widths is {width_list}; expected {line_count} integers from 1 to {max_width}")
    if images.dtype != torch.uint8:
        images = (images.float() * 255).round()
        if not 0 <= images.min() <= images.max() <= 255:
            raise UserError("images has values outside 0 to 1; pass them without normalization")
    return [image[0, :, :width].to(torch.uint8).numpy() for image, width in zip(images, width_list, strict=True)]

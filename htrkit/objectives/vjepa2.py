"""V-JEPA-2: I-JEPA with targets from four layers, a deeper predictor, and an auxiliary loss on the context."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from htrkit.models.encoder import EncoderSettings
from htrkit.models.transformer import TransformerSettings
from htrkit.objectives.ijepa import IJEPA
from htrkit.objectives.masking import count_per_line
from htrkit.settings import Overrides, setting
from htrkit_kernels import Packing

_LINE_STRIDE = 1 << 20  # strips; exceeds the length of any line


class VJEPA2(IJEPA):
    @dataclass(frozen=True)
    class Settings(IJEPA.Settings):
        target_layers: int = setting(4, 1)
        predictor: TransformerSettings = field(default=TransformerSettings(depth=12, width=384, heads=6))
        context_weight: float = setting(0.5)

    @classmethod
    def recipe(cls, name: str, encoder: EncoderSettings, synthetic: bool) -> Overrides:
        return {"momentum": 0.999} if name == "paper" else super().recipe(name, encoder, synthetic)

    def compute_row_weights(self, span_masks: Tensor, packing: Packing, warmup: Tensor) -> Tensor:
        """Add the mean over a line's context, with weights 1 / √(distance to the nearest masked strip)."""
        masked = span_masks.any(0)
        context = packing.valid & ~masked
        distance = _compute_mask_distance(masked, packing)
        proximity = (context & (distance < _LINE_STRIDE // 2)) * distance.clamp(min=1).rsqrt()
        weights = proximity / count_per_line(context, packing).clamp(min=1)[packing.line]
        return (
            super().compute_row_weights(span_masks, packing, warmup) + self.settings.context_weight * warmup * weights
        )


def _compute_mask_distance(masked: Tensor, packing: Packing) -> Tensor:
    """Return [rows]: strips to the nearest masked strip; at least `_LINE_STRIDE // 2` if the line has none."""
    coordinate = packing.line * _LINE_STRIDE + packing.positions
    previous_masked = torch.where(masked, coordinate, -_LINE_STRIDE).cummax(0).values
    next_masked = torch.where(masked, coordinate, (packing.lines + 1) * _LINE_STRIDE).flip(0).cummin(0).values.flip(0)
    return torch.minimum(coordinate - previous_masked, next_masked - coordinate)

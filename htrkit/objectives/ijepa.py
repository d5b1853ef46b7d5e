"""I-JEPA in one dimension: predict an EMA teacher's features in four masked spans from the visible context."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from htrkit.core.errors import UserError
from htrkit.data.batch import Batch
from htrkit.models.encoder import Encoder, EncoderSettings
from htrkit.models.loss import Loss
from htrkit.models.transformer import TransformerSettings
from htrkit.objectives.masking import (
    count_per_line,
    estimate_context_capacity,
    sample_span_masks,
    select_visible_strips,
)
from htrkit.objectives.objective import Objective
from htrkit.objectives.predictor import Predictor, scale_predictor_settings
from htrkit.settings import Overrides, setting
from htrkit_kernels import Packing


class IJEPA(Objective):
    @dataclass(frozen=True)
    class Settings:
        spans: int = setting(4, 1, 256)
        shortest_span: float = setting(0.15, 0, 1)  # span lengths are fractions of the line length
        longest_span: float = setting(0.25, 0, 1)
        target_layers: int = setting(1, 1)
        predictor: TransformerSettings = field(default=TransformerSettings(depth=6, width=384, heads=6))

    @classmethod
    def recipe(cls, name: str, encoder: EncoderSettings, synthetic: bool) -> Overrides:
        if name == "paper":
            return {"momentum": 0.9999}
        # With windowed attention, the center of a span of the paper's length cannot attend to any visible strip.
        short_spans = {"spans": 32, "shortest_span": 0.01, "longest_span": 0.03} if encoder.window else {}
        return {"predictor": scale_predictor_settings(cls.Settings().predictor, encoder), **short_spans}

    def __init__(self, encoder: Encoder, settings: Settings, augmentation: float) -> None:
        super().__init__(encoder, settings, augmentation)
        if settings.target_layers > encoder.settings.depth:
            raise UserError(
                f"target_layers={settings.target_layers} must not exceed encoder.depth={encoder.settings.depth}"
            )
        if settings.shortest_span > settings.longest_span:
            raise UserError(
                f"shortest_span={settings.shortest_span} must not exceed longest_span={settings.longest_span}"
            )
        width = encoder.settings.width
        self.predictor = Predictor(width, settings.predictor, width * settings.target_layers)
        self.add_teacher("encoder", encoder)

    @torch.no_grad()
    def compute_targets(self, batch: Batch) -> Tensor:
        """Return [rows, target_layers * width]: the teacher's last block outputs on unmasked lines, each normalized."""
        teacher = self.evaluation_encoder
        first_layer = teacher.settings.depth - self.settings.target_layers
        outputs = enumerate(
            teacher.transformer.iterate_block_outputs(teacher.embed_strips(batch.strips), batch.packing)
        )
        return torch.cat([F.layer_norm(x, x.shape[1:]) for layer, (x, _) in outputs if layer >= first_layer], dim=1)

    def predict_targets(self, batch: Batch, masked: Tensor) -> Tensor:
        settings = self.settings
        capacity = estimate_context_capacity(
            batch.packing, settings.spans, settings.shortest_span, settings.longest_span
        )
        context = select_visible_strips(batch.packing, masked, 1 - settings.shortest_span, capacity)
        return self.predictor(self.encoder(batch.strips, context.packing, context.index), context, batch.packing)

    def compute_row_weights(self, span_masks: Tensor, packing: Packing, warmup: Tensor) -> Tensor:
        """Return weights [rows] that average the errors within each span, and then over the spans of a line."""
        return (span_masks / count_per_line(span_masks, packing).clamp(min=1)[:, packing.line]).mean(0)

    def forward(self, batch: Batch, warmup: Tensor) -> Loss:
        batch, settings = self.view(batch), self.settings
        span_masks = sample_span_masks(batch, settings.spans, settings.shortest_span, settings.longest_span)
        targets = self.compute_targets(batch)
        errors = (self.predict_targets(batch, span_masks.any(0)) - targets).abs().mean(1)
        return Loss((errors * self.compute_row_weights(span_masks, batch.packing, warmup)).sum(), batch.packing.lines)

"""MAE: encode only the visible strips, and decode the raw pixels of the masked strips."""

from dataclasses import dataclass, field

from torch import Tensor

from htrkit.data.batch import Batch
from htrkit.imaging.constants import STRIP_PIXELS
from htrkit.models.encoder import Encoder, EncoderSettings
from htrkit.models.loss import Loss
from htrkit.models.transformer import TransformerSettings
from htrkit.objectives.masking import sample_random_mask, select_visible_strips
from htrkit.objectives.objective import Objective
from htrkit.objectives.predictor import Predictor, initialize_pixel_output, scale_predictor_settings
from htrkit.settings import Overrides, setting
from htrkit_kernels import masked_loss


class MAE(Objective):
    @dataclass(frozen=True)
    class Settings:
        mask_ratio: float = setting(0.75, 0.01, 0.99)
        decoder: TransformerSettings = field(default=TransformerSettings(depth=4, width=256, heads=8))

    @classmethod
    def recipe(cls, name: str, encoder: EncoderSettings, synthetic: bool) -> Overrides:
        if name == "paper":
            return {}
        overrides = {"decoder": scale_predictor_settings(cls.Settings().decoder, encoder)}
        # At the paper's mask ratio, an attention window contains too few visible strips.
        return overrides | {"mask_ratio": 0.6} if encoder.window else overrides

    def __init__(self, encoder: Encoder, settings: Settings, augmentation: float) -> None:
        super().__init__(encoder, settings, augmentation)
        self.decoder = Predictor(encoder.settings.width, settings.decoder, STRIP_PIXELS)
        initialize_pixel_output(self.decoder.output)

    def reconstruct(self, batch: Batch) -> tuple[Tensor, Tensor]:
        masked = sample_random_mask(batch, self.settings.mask_ratio)
        visible = select_visible_strips(batch.packing, masked, 1 - self.settings.mask_ratio)
        features = self.encoder(batch.strips, visible.packing, visible.index)
        return self.decoder(features, visible, batch.packing), masked

    def forward(self, batch: Batch, warmup: Tensor) -> Loss:
        batch = self.view(batch)
        prediction, masked = self.reconstruct(batch)
        return Loss(masked_loss(prediction, batch.strips, masked, squared=True), masked.sum())

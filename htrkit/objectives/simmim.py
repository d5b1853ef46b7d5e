"""SimMIM: replace the masked strips with a learned token, encode all strips, and project the features to pixels."""

from dataclasses import dataclass

from torch import Tensor

from htrkit.data.batch import Batch
from htrkit.imaging.constants import STRIP_PIXELS
from htrkit.models.encoder import Encoder
from htrkit.models.linear import Linear
from htrkit.models.loss import Loss
from htrkit.objectives.masking import sample_random_mask
from htrkit.objectives.objective import Objective
from htrkit.objectives.predictor import create_mask_token, initialize_pixel_output
from htrkit.settings import setting
from htrkit_kernels import masked_loss


class SimMIM(Objective):
    @dataclass(frozen=True)
    class Settings:
        mask_ratio: float = setting(0.6, 0.01, 0.99)

    def __init__(self, encoder: Encoder, settings: Settings, augmentation: float) -> None:
        super().__init__(encoder, settings, augmentation)
        self.mask_token = create_mask_token(encoder.settings.width)
        self.decoder = Linear(encoder.settings.width, STRIP_PIXELS)
        initialize_pixel_output(self.decoder)

    def reconstruct(self, batch: Batch) -> tuple[Tensor, Tensor]:
        masked = sample_random_mask(batch, self.settings.mask_ratio)
        tokens = self.encoder.embed_strips(batch.strips, masked=masked, token=self.mask_token)
        return self.decoder(self.encoder.transformer(tokens, batch.packing)), masked

    def forward(self, batch: Batch, warmup: Tensor) -> Loss:
        batch = self.view(batch)
        prediction, masked = self.reconstruct(batch)
        return Loss(masked_loss(prediction, batch.strips, masked, squared=False), masked.sum())

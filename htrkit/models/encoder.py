"""The strip ViT: one token, and one output frame, for each 64 × 4 strip of a line. It has no class token."""

from dataclasses import dataclass

from torch import Tensor, nn

from htrkit.data.batch import Batch
from htrkit.data.line_transform import LineTransform
from htrkit.data.preprocessing import preprocess_batch
from htrkit.imaging.constants import STRIP_PIXELS
from htrkit.models.crnn import ConvolutionSettings, CrnnEncoder
from htrkit.models.linear import Linear
from htrkit.models.transformer import Transformer, TransformerSettings
from htrkit_kernels import Packing, strip_embed


@dataclass(frozen=True)
class EncoderSettings(TransformerSettings):
    canvas: bool = True  # downscale or pad each line to 1,024 pixels, and encode the padding too
    contrast: bool = False  # normalize each line's contrast

    @property
    def line_transform(self) -> LineTransform:
        return LineTransform(self.canvas)


SIZES = {
    "tiny": EncoderSettings(depth=4, width=128, heads=4),
    "small": EncoderSettings(depth=8, width=256, heads=4),
    "base": EncoderSettings(depth=12, width=768, heads=12),
    "large": EncoderSettings(depth=24, width=1024, heads=16),
}


class Encoder(nn.Module):
    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        self.settings = settings
        self.projection = Linear(STRIP_PIXELS, settings.width)
        self.transformer = Transformer(settings)

    def embed_strips(
        self, strips: Tensor, index: Tensor | None = None, masked: Tensor | None = None, token: Tensor | None = None
    ) -> Tensor:
        """uint8 [rows, 256] → embeddings of the strips at `index`, with `token` substituted in the `masked` rows."""
        return strip_embed(strips, self.projection.get_compute_weight(), self.projection.bias, index, masked, token)

    def forward(self, strips: Tensor, packing: Packing, index: Tensor | None = None) -> Tensor:
        """Return features [packing.rows, width] of all strips, or of those at `index`, which attend to no others."""
        return self.transformer(self.embed_strips(strips, index), packing)

    def encode_batch(self, batch: Batch) -> Tensor:
        """Return features [rows, width] of a preprocessed batch."""
        return self(batch.strips, batch.packing)

    def preprocess_and_encode(self, batch: Batch) -> Tensor:
        """Return features [rows, width] of a batch of lines as stored."""
        return self.encode_batch(preprocess_batch(batch, self.settings.contrast))


AnyEncoder = Encoder | CrnnEncoder


def build_encoder(settings: EncoderSettings | ConvolutionSettings) -> AnyEncoder:
    return Encoder(settings) if isinstance(settings, EncoderSettings) else CrnnEncoder(settings)

"""The network that predicts masked strips, with its initialization and its scaling to smaller encoders."""

from dataclasses import asdict

import torch
from torch import Tensor, nn

from htrkit.models.encoder import SIZES, EncoderSettings
from htrkit.models.linear import Linear
from htrkit.models.transformer import Transformer, TransformerSettings
from htrkit.objectives.masking import VisibleStrips
from htrkit.settings import Overrides
from htrkit_kernels import Packing


def create_mask_token(width: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(width))


@torch.no_grad()
def initialize_pixel_output(layer: Linear) -> None:
    """Initialize `layer` to predict a nearly uniform light gray, since most pixels of a line are background."""
    layer.weight *= 0.1
    layer.bias.fill_(0.85)


class Predictor(nn.Module):
    """The MAE decoder and the JEPA predictor: a transformer over visible features and mask tokens."""

    def __init__(self, input_width: int, settings: TransformerSettings, output_width: int) -> None:
        super().__init__()
        self.narrow = Linear(input_width, settings.width)  # the input projection
        self.mask_token = create_mask_token(settings.width)
        self.transformer = Transformer(settings)
        self.output = Linear(settings.width, output_width)

    def forward(self, features: Tensor, visible: VisibleStrips, packing: Packing) -> Tensor:
        """features [visible rows, input_width] → a prediction [rows, output_width] for every strip."""
        visible_tokens = torch.where(visible.packing.valid[:, None], self.narrow(features), self.mask_token)
        tokens = self.mask_token.expand(packing.rows, -1).index_copy(0, visible.index, visible_tokens)
        return self.output(self.transformer(tokens, packing))


def scale_predictor_settings(paper_settings: TransformerSettings, encoder: EncoderSettings) -> Overrides:
    """Scale the paper's decoder or predictor down with `encoder`, so that it costs no more than the encoder."""
    if encoder.width >= SIZES["base"].width:
        return asdict(paper_settings)
    width = min(paper_settings.width, encoder.width)
    return {
        "depth": max(1, paper_settings.depth * encoder.depth // SIZES["base"].depth),
        "width": width,
        "heads": width // 32,
        "layer_scale": encoder.layer_scale,
        "mlp_ratio": encoder.mlp_ratio,
        "window": encoder.window,
    }

"""SigLIP: a pairwise sigmoid loss between the line images and the transcriptions of a batch."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.data.batch import Batch, TokenBatch
from htrkit.data.tokenization import MIN_VOCABULARY_SIZE
from htrkit.models.encoder import Encoder, EncoderSettings
from htrkit.models.linear import Linear
from htrkit.models.loss import Loss
from htrkit.models.transformer import Transformer, TransformerSettings
from htrkit.objectives.contrast import compute_cosine_similarities, from_all_ranks, mean_pool
from htrkit.objectives.objective import Objective
from htrkit.settings import Overrides, setting

_MAX_LOGIT_SCALE = 100.0


class SigLIP(Objective):
    needs_text = contrastive = True

    @dataclass(frozen=True)
    class Settings:
        vocabulary: int = setting(8192, MIN_VOCABULARY_SIZE, 1 << 17)
        embedding: int = setting(256, 1, 4096)
        temperature: float = setting(0.07, 1 / _MAX_LOGIT_SCALE)  # initial value; it and `bias` are learned
        bias: float = setting(-10.0, -100, 100)
        text: TransformerSettings = field(default=TransformerSettings(depth=6))

    @classmethod
    def recipe(cls, name: str, encoder: EncoderSettings, synthetic: bool) -> Overrides:
        text = {"width": encoder.width, "heads": encoder.heads}
        if name == "paper":
            return {"text": text, "lr": 6e-4}
        inherited = {"layer_scale": encoder.layer_scale, "mlp_ratio": encoder.mlp_ratio}
        # The bias is initialized near the log odds of a positive in a batch of tens of lines; -10 suits thousands.
        # At the default learning rates of the small sizes, the features collapse.
        return {"text": {**text, **inherited, "depth": min(6, -(-encoder.depth // 2))}, "bias": -3.0, "lr": 4e-4}

    def __init__(self, encoder: Encoder, settings: Settings, augmentation: float) -> None:
        super().__init__(encoder, settings, augmentation)
        self.image_projection = Linear(encoder.settings.width, settings.embedding, bias=False)
        self.tokens = nn.Embedding(settings.vocabulary, settings.text.width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.text_tower = Transformer(settings.text, causal=True)
        self.text_projection = Linear(settings.text.width, settings.embedding, bias=False)
        self.log_scale = nn.Parameter(torch.tensor([-math.log(settings.temperature)]))
        self.bias = nn.Parameter(torch.tensor([settings.bias]))

    def embed_images(self, batch: Batch) -> Tensor:
        offsets = batch.packing.offsets
        return self.image_projection(mean_pool(self.encoder(batch.strips, batch.packing), offsets[:-1], offsets[1:]))

    def embed_texts(self, texts: TokenBatch) -> Tensor:
        """Project the hidden state of each text's last token, the only one that attends to the whole text."""
        states = self.text_tower(self.tokens(texts.tokens), texts.packing)
        return self.text_projection(states.index_select(0, texts.packing.offsets[1:] - 1))

    def forward(self, batch: Batch, warmup: Tensor) -> Loss:
        assert batch.texts is not None and batch.texts.identities is not None
        images = from_all_ranks(self.embed_images(self.view(batch)).float(), batch)
        texts = from_all_ranks(self.embed_texts(batch.texts).float(), batch)
        text_hashes = from_all_ranks(batch.texts.identities, batch)
        logits = (
            compute_cosine_similarities(images, texts) * self.log_scale.exp().clamp(max=_MAX_LOGIT_SCALE) + self.bias
        )
        is_positive = torch.eye(len(logits), dtype=torch.bool, device=logits.device)
        loss_mask = is_positive | (text_hashes[:, None] != text_hashes)  # duplicate texts are not negatives
        return Loss(-(F.logsigmoid(torch.where(is_positive, logits, -logits)) * loss_mask).sum(), len(logits))

"""The causal language model: a transformer with tied input and output embeddings."""

from dataclasses import dataclass

import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from htrkit.data.batch import TokenBatch
from htrkit.data.tokenization import END_TOKEN, MIN_VOCABULARY_SIZE
from htrkit.models.linear import TiedEmbedding
from htrkit.models.loss import Loss
from htrkit.models.transformer import Transformer, TransformerSettings
from htrkit.settings import setting


@dataclass(frozen=True)
class LanguageModelSettings(TransformerSettings):
    window: int = setting(0, 0, 0)  # a token attends to all preceding tokens
    vocabulary: int = setting(8192, MIN_VOCABULARY_SIZE, 1 << 16)
    context: int = setting(256, 8, 8192)  # context length, in text tokens


class LanguageModel(nn.Module):
    def __init__(self, settings: LanguageModelSettings, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.settings, self.tokenizer = settings, tokenizer
        self.tokens = TiedEmbedding(settings.vocabulary, settings.width)
        nn.init.normal_(self.tokens.weight, std=0.5 * settings.width**-0.5)
        self.transformer = Transformer(settings, causal=True)

    def compute_logits(self, states: Tensor) -> Tensor:
        return self.tokens.compute_logits(states)

    def compute_loss(self, states: Tensor, texts: TokenBatch) -> Loss:
        """Sum the cross-entropy of each token, given the preceding hidden `states` [rows, width]."""
        valid = texts.packing.valid
        losses = F.cross_entropy(self.compute_logits(states).float(), texts.tokens, reduction="none")
        return Loss((losses * valid).sum(), valid.sum())

    def forward(self, texts: TokenBatch, warmup: Tensor | None = None) -> Loss:
        return self.compute_loss(self.transformer(self.tokens(shift_tokens_right(texts)), texts.packing), texts)


def shift_tokens_right(texts: TokenBatch) -> Tensor:
    """Return the input tokens for teacher forcing. `END_TOKEN` is also the start token of each text."""
    return texts.tokens.roll(1).masked_fill(texts.packing.positions == 0, END_TOKEN)

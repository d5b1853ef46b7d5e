"""An encoder and an autoregressive decoder, trained to generate the tokens of a line."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.core.bidi import convert_to_visual_order
from htrkit.data.batch import TokenBatch
from htrkit.data.tokenization import encode_texts, pack_tokens
from htrkit.models.ctc_head import compute_ctc_loss
from htrkit.models.language_model import shift_tokens_right
from htrkit.models.loss import Loss
from htrkit.models.serialization import ImageEncoder
from htrkit.models.trocr import TrocrDecoder
from htrkit.models.vlm_decoder import VlmDecoder
from htrkit.settings import setting
from htrkit.tasks.batches import TrainingBatch
from htrkit.training.validation import SupervisedSettings, count_parameters


@dataclass(frozen=True)
class VlmSettings(SupervisedSettings):
    encoder_rate: float = setting(1.0)  # multiplier of lr for the encoder; 0 freezes it. The projector uses lr
    decoder_rate: float = setting(1.0)  # multiplier of lr for the language model; 0 freezes it
    augmentation: float = setting(0.0, 0, 3)
    plain_epochs: float = setting(0.0)  # epochs without augmentation or dropout
    dropout: float = setting(0.0, 0, 0.9)  # applied to the encoder's features
    noise: float = setting(0.0, 0, 0.9)  # fraction of the teacher-forced input tokens that are replaced at random


class Vlm(nn.Module):
    def __init__(
        self, encoder: ImageEncoder, head: VlmDecoder | TrocrDecoder, settings: VlmSettings, buckets_per_octave: int
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.settings = encoder, head, settings
        if isinstance(head, VlmDecoder):
            head.visual_order = True  # the order of the training targets, whatever the initial weights had
        self.buckets_per_octave = buckets_per_octave
        # Keyed by parameter name prefix. The optimizer raises if a prefix matches no parameter.
        self.lr_multipliers = {"encoder.": settings.encoder_rate, "head.language.": settings.decoder_rate}
        self.requires_grad_(True).train()
        encoder.requires_grad_(settings.encoder_rate > 0)
        head.language.requires_grad_(settings.decoder_rate > 0)

    def train(self, mode: bool = True) -> "Vlm":
        super().train(mode)
        self.encoder.train(mode and self.settings.encoder_rate > 0)  # also freezes a CRNN's batch norm statistics
        return self

    @property
    def graph_key(self) -> str | None:
        """None for TrOCR, which resizes each line by its width on the host."""
        if isinstance(self.head, TrocrDecoder):
            return None
        return f"VLM, {self.encoder.settings}, {self.head.settings}, {self.head.language.settings}, {self.settings}"

    def count_parameters(self) -> dict[str, int]:
        projector = {"projector": self.head.projector} if isinstance(self.head, VlmDecoder) else {}
        return count_parameters(encoder=self.encoder, **projector, language=self.head.language)

    @property
    def context_length(self) -> int:
        return self.head.language.settings.context if isinstance(self.head, VlmDecoder) else self.head.context_length

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each text, including the end token."""
        if isinstance(self.head, VlmDecoder):
            return encode_texts(self.head.language.tokenizer, texts)
        return list(map(self.head.encode_text, texts))

    def pack_texts(self, texts: list[str]) -> TokenBatch:
        token_batch = pack_tokens(self.encode_texts(texts), 4)
        return replace(
            token_batch, utf8=pack_tokens([list(convert_to_visual_order(text).encode()) for text in texts], 4)
        )

    def forward(self, training_batch: TrainingBatch, warmup: Tensor) -> Loss:
        texts, packing, settings = training_batch.batch.texts, training_batch.batch.packing, self.settings
        assert texts and texts.utf8
        features = training_batch.features
        if features is None:
            batch = training_batch.preprocess_and_augment(self.encoder.settings.contrast, settings.augmentation)
            features = self.encoder.encode_batch(batch)
        features = F.dropout(features.float(), training_batch.regularization_scale * settings.dropout)
        if isinstance(self.head, TrocrDecoder):
            return self.head.compute_loss(features, texts)
        input_tokens = shift_tokens_right(texts)
        token_count, device = len(input_tokens), input_tokens.device
        if settings.noise:
            noise_mask = (torch.rand(token_count, device=device) < settings.noise) & (texts.packing.positions > 0)
            shuffled_tokens = input_tokens[torch.randperm(token_count, device=device)]
            input_tokens = torch.where(noise_mask, shuffled_tokens, input_tokens)
        capacity = None if features.is_cpu else self.head.bound_prefix_rows(packing, texts.utf8.packing.rows)
        prefix, ctc_logits = self.head.build_prefix(features, packing, capacity)
        hidden_states = self.head.compute_states(prefix, input_tokens, texts.packing, self.buckets_per_octave)
        loss = self.head.language.compute_loss(hidden_states, texts)
        if ctc_logits is None:
            return loss
        ctc_total = compute_ctc_loss(ctc_logits, packing, texts.utf8).total
        return Loss(loss.total + self.head.settings.ctc * ctc_total, loss.terms)

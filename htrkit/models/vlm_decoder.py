"""The head of a vision-language model: a projector, and a language model that takes the projected frames as a prefix.

In an extension to the paper's recipe, a CTC layer on the projector predicts the text's UTF-8 bytes, and the prefix
contains only the frames at which it emits a byte. Prefix and text are then aligned, so a small decoder does not have
to learn the alignment.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.core.errors import UserError
from htrkit.data.batch import Batch, make_packing, round_to_bucket, to_device
from htrkit.data.line_transform import CANVAS_WIDTH, count_strips
from htrkit.data.tokenization import END_TOKEN, decode_tokens
from htrkit.models.ctc_head import LinePrediction, build_line_prediction
from htrkit.models.greedy_decoding import DecodedSequence, decode_greedily
from htrkit.models.kv_cache import prefill_cache
from htrkit.models.language_model import LanguageModel
from htrkit.models.linear import Linear
from htrkit.settings import setting
from htrkit_kernels import Packing

_BLANK = 256
_MIN_TEXT_POSITION = count_strips(CANVAS_WIDTH)  # position of the first text token after any shorter prefix


@dataclass(frozen=True)
class ProjectorSettings:
    hidden: int = setting(4096, 0, 16_384)  # hidden width; 0 makes the projector linear
    reach: int = setting(0, 0, 16)  # context radius: this many frames on each side are concatenated to the input
    stride: int = setting(1, 0, 16)  # subsampling stride of the prefix; 0 selects frames with the CTC layer
    ctc: float = setting(0.0)  # weight of the CTC loss; 0 removes the CTC layer


@dataclass(frozen=True)
class Prefix:
    frames: Tensor  # [rows, width], the lines concatenated
    packing: Packing

    def concatenate_text(self, text: Tensor, text_packing: Packing, row_count: int) -> tuple[Tensor, Packing, Tensor]:
        """Append each line's rows of `text` to its frames, in a batch of `row_count` rows.

        Returns the combined rows, their packing, and the index in them of each row of `text`.
        """
        prefix, offsets = self.packing, self.packing.offsets + text_packing.offsets
        row_indices = torch.arange(row_count, device=text.device, dtype=torch.int32)
        packing = Packing(offsets, row_indices, prefix.longest + text_packing.longest)
        line = packing.line
        positions, prefix_lengths = row_indices - offsets[line], prefix.lengths[line]
        is_text = positions >= prefix_lengths
        text_sources = len(self.frames) + text_packing.offsets[line] - prefix_lengths
        sources = (positions + torch.where(is_text, text_sources, prefix.offsets[line])) * packing.valid
        rows = torch.cat([self.frames.to(text.dtype), text]).index_select(0, sources)
        positions = (positions + is_text * (_MIN_TEXT_POSITION - prefix_lengths).clamp(min=0)) * packing.valid
        text_indices = torch.arange(len(text), device=text.device) + prefix.offsets[text_packing.line + 1]
        return rows, replace(packing, positions=positions.int()), text_indices * text_packing.valid


class VlmDecoder(nn.Module):
    STORAGE_KEY = kind = "decoder"
    charset = None  # byte-level tokens represent any text

    def __init__(self, feature_width: int, settings: ProjectorSettings, language: LanguageModel) -> None:
        super().__init__()
        if not (settings.stride or settings.ctc):
            raise UserError("stride=0 selects the prefix with the CTC layer, which ctc=0 removes; add --set stride=3")
        self.settings, self.language = settings, language
        self.visual_order = True  # see `decode_tokens`
        input_width, output_width = feature_width * (2 * settings.reach + 1), language.settings.width
        hidden_layers = [Linear(input_width, settings.hidden), nn.GELU()] if settings.hidden else []
        self.projector = nn.Sequential(*hidden_layers, Linear(settings.hidden or input_width, output_width))
        self.letters = Linear(output_width, _BLANK + 1) if settings.ctc else None  # the CTC layer

    @property
    def config(self) -> dict[str, Any]:
        """The architecture and tokenizer, as stored in a weights file."""
        return {
            "projector": asdict(self.settings),
            "language": asdict(self.language.settings),
            "tokenizer": self.language.tokenizer.to_str(),
            "visual_order": self.visual_order,
        }

    def bound_prefix_rows(self, packing: Packing, byte_count: int) -> int:
        """Return a `capacity` for `build_prefix` that depends only on the shapes of a batch of `byte_count` bytes.

        A trained CTC layer selects about one frame per byte. An untrained one can exceed the bound, for a few steps.
        """
        stride = self.settings.stride
        return min(packing.rows, packing.rows // stride + packing.lines if stride else byte_count * 5 // 4)

    def build_prefix(
        self, features: Tensor, packing: Packing, capacity: int | None = None
    ) -> tuple[Prefix, Tensor | None]:
        """features [rows, width] → the prefix, and the CTC layer's logits [rows, 257].

        With `capacity`, the prefix has that many rows, further frames are dropped, and the host does not synchronize.
        """
        settings = self.settings
        if settings.reach:
            window_offsets = torch.arange(-settings.reach, settings.reach + 1, device=features.device)
            rows = torch.arange(packing.rows, device=features.device)[:, None] + window_offsets
            start, end = packing.offsets[packing.line, None], packing.offsets[packing.line + 1, None]
            features = features.index_select(0, rows.clamp(start, end - 1).flatten()).view(packing.rows, -1)
        frames = self.projector(features)
        logits = self.letters(frames) if self.letters else None
        if logits is None or settings.stride:
            is_selected = packing.positions % settings.stride == 0
        else:
            symbols = logits.argmax(1)
            is_selected = (symbols != _BLANK) & ((symbols != symbols.roll(1)) | (packing.positions == 0))
        is_selected &= packing.valid
        offsets = F.pad(is_selected.cumsum(0), (1, 0))[packing.offsets]
        capacity = int(offsets[-1]) if capacity is None else capacity
        rows = (~is_selected).to(torch.uint8).argsort(stable=True)[:capacity]
        prefix_packing = Packing(offsets.clamp(max=capacity).int(), packing.positions[rows], packing.longest)
        return Prefix(frames.index_select(0, rows), prefix_packing), logits

    def compute_states(self, prefix: Prefix, tokens: Tensor, packing: Packing, buckets_per_octave: int = 0) -> Tensor:
        """Return the hidden states [rows, width] of the packed `tokens`, each conditioned on its line's prefix."""
        if tokens.is_cpu:  # where reading a length is free, and padding is not
            row_count = round_to_bucket(int(prefix.packing.offsets[-1] + packing.offsets[-1]), buckets_per_octave)
        else:
            row_count = prefix.packing.rows + packing.rows
        inputs, combined_packing, text_indices = prefix.concatenate_text(
            self.language.tokens(tokens), packing, row_count
        )
        return self.language.transformer(inputs, combined_packing).index_select(0, text_indices)

    def generate_tokens(self, prefix: Prefix, max_lengths: list[int]) -> list[DecodedSequence]:
        """`prefix` must have no padding rows."""
        language, line_count = self.language, len(max_lengths)
        start_embeddings = language.tokens.weight[END_TOKEN].expand(line_count, -1)
        start_packing = to_device(make_packing([1] * line_count), start_embeddings.device)
        inputs, packing, _ = prefix.concatenate_text(start_embeddings, start_packing, prefix.packing.rows + line_count)
        cache = prefill_cache(language, inputs, packing, max(max_lengths))
        return decode_greedily(cache.initial_logits, cache.append_tokens, cache.reorder_lines, END_TOKEN, max_lengths)

    def predict_lines(self, features: Tensor, batch: Batch) -> list[LinePrediction]:
        max_lengths = [min(self.language.settings.context, count_strips(width)) for width in batch.widths.tolist()]
        prefix, _ = self.build_prefix(features, to_device(batch.packing, features.device))
        return [
            build_line_prediction(decode_tokens(self.language.tokenizer, tokens, self.visual_order), score)
            for tokens, score in self.generate_tokens(prefix, max_lengths)
        ]

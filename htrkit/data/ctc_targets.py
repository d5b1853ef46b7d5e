"""Transcriptions encoded as training targets for a CTC head."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein

from htrkit.core.array_types import Indices
from htrkit.core.bidi import convert_to_visual_order
from htrkit.core.errors import SkippedItem, UserError
from htrkit.data.charset_folding import fold_text
from htrkit.data.dataset import Dataset, split_into_chunks
from htrkit.text.charset import build_charset, count_required_frames


@dataclass(frozen=True)
class CharacterEncoder:
    """Maps texts to indices into `charset`, in visual order."""

    charset: str
    folding_charset: str = ""  # if not empty, each text is first folded onto these symbols

    def __call__(self, texts: Iterable[str]) -> list[list[int]]:
        symbol_strings = (convert_to_visual_order(fold_text(text, self.folding_charset)) for text in texts)
        return [[self.charset.index(symbol) for symbol in symbols] for symbols in symbol_strings]


@dataclass(frozen=True)
class CtcTargets:
    dataset: Dataset
    indices: Indices
    character_encoder: CharacterEncoder
    usable_positions: Indices  # positions in `indices` of the lines whose target is non-empty and fits their frames
    skipped: list[SkippedItem]
    folded_percentage: float  # percentage of the characters that folding changed

    def read_symbols(self, positions: Indices) -> list[list[int]]:
        return self.character_encoder(self.dataset.read_strings("text", self.indices[positions]))


def build_ctc_targets(
    dataset: Dataset, indices: Indices, frame_counts: Indices, folding_charset: str = ""
) -> CtcTargets:
    """Build the targets of the lines at `indices`, for which the encoder outputs `frame_counts` frames."""
    required_frames, symbols, edit_count, character_count = np.zeros_like(frame_counts), set[str](), 0, 0
    for positions in split_into_chunks(np.argsort(indices), 4096):  # sorted, so that reads are sequential
        original_texts = dataset.read_strings("text", indices[positions])
        texts = [fold_text(text, folding_charset) for text in original_texts]
        required_frames[positions] = [count_required_frames(convert_to_visual_order(text)) for text in texts]
        symbols.update(*texts)
        edit_count += sum(map(Levenshtein.distance, original_texts, texts))
        character_count += sum(map(len, original_texts))
    usable_positions = np.flatnonzero((required_frames > 0) & (required_frames <= frame_counts))
    if not len(usable_positions):
        raise UserError(
            f"{dataset.path}: no transcription is a valid CTC target: each has more characters than its line has "
            "strips, or none in the charset; check that the texts match the images, and use --recipe default"
        )
    overlong_ids = dataset.read_strings("id", indices[required_frames > frame_counts])
    skipped = [SkippedItem(line_id, "more characters than it has frames") for line_id in overlong_ids]
    character_encoder = CharacterEncoder(build_charset(folding_charset or symbols), folding_charset)
    return CtcTargets(
        dataset, indices, character_encoder, usable_positions, skipped, 100 * edit_count / character_count
    )

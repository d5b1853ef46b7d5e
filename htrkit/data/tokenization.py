"""Byte-level BPE tokenization, which is lossless for any text. Tokens are in visual order, like a line's frames."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from htrkit.core.bidi import convert_to_logical_order, convert_to_visual_order
from htrkit.data.batch import TokenBatch, make_packing
from htrkit.data.sampling import DatasetSubset

END_TOKEN = 0  # terminates every text
MIN_VOCABULARY_SIZE = 257  # 256 bytes and END_TOKEN

_MAX_SAMPLED_LINES = 200_000


def train_tokenizer(texts: Iterable[str], vocabulary_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocabulary_size - 1, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(map(convert_to_visual_order, texts), trainer)
    return tokenizer


def sample_texts(sources: Sequence[DatasetSubset]) -> Iterator[str]:
    """Yield evenly spaced transcriptions from each source, for tokenizer training."""
    for source in sources:
        yield from source.dataset.read_strings("text", source.select_evenly_spaced(_MAX_SAMPLED_LINES // len(sources)))


def encode_texts(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Tokenize `texts` and append `END_TOKEN`. Ids are incremented by 1, so that no text encodes to `END_TOKEN`."""
    encodings = tokenizer.encode_batch_fast(list(map(convert_to_visual_order, texts)))
    return [[*(token + 1 for token in encoding.ids), END_TOKEN] for encoding in encodings]


def decode_tokens(tokenizer: Tokenizer, tokens: list[int], visual_order: bool = True) -> str:
    """Decode `tokens`, which exclude `END_TOKEN`, and drop invalid UTF-8 sequences.

    `visual_order` is false only for a stored model that was trained on text in logical order.
    """
    text = tokenizer.decode([token - 1 for token in tokens]).replace("\ufffd", "")
    return convert_to_logical_order(text) if visual_order else text


def pack_tokens(sequences: list[list[int]], buckets_per_octave: int = 0) -> TokenBatch:
    packing = make_packing(list(map(len, sequences)), buckets_per_octave)
    tokens = [token for sequence in sequences for token in sequence]
    return TokenBatch(torch.tensor(tokens + [END_TOKEN] * (packing.rows - len(tokens)), dtype=torch.int64), packing)


def pack_ctc_targets(sequences: list[list[int]]) -> TokenBatch:
    """Pad to a power of two. Padding costs the CTC loss nothing, and fewer shapes need fewer CUDA graphs."""
    return pack_tokens(sequences, buckets_per_octave=1)


def pack_texts(tokenizer: Tokenizer, texts: list[str], buckets_per_octave: int = 0) -> TokenBatch:
    hashes = [int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]) for text in texts]
    return replace(pack_tokens(encode_texts(tokenizer, texts), buckets_per_octave), identities=torch.tensor(hashes))

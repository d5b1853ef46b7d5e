"""Language model training data: text tokenized once into one file per language, from which windows are sampled."""

import hashlib
import math
import re
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from htrkit.core.console import track_progress
from htrkit.core.errors import SkippedItem, make_no_usable_input_error
from htrkit.core.filesystem import write_atomically
from htrkit.data.batch import TokenBatch, make_packing
from htrkit.data.tokenization import encode_texts
from htrkit.text.corpus_files import extract_paragraphs, find_text_files, parse_declared_language, read_text_blocks
from htrkit.text.line_sampler import PASSAGE_PATTERN
from htrkit.text.starter_text import LANGUAGES

Tokens = NDArray[np.uint16]
Passages = Iterator[tuple[str, bool]]  # (text, is_held_out)

_LANGUAGE_CODE_PATTERN = re.compile(r"[a-z]{2}(-Han[st]|_rom|_zaw)?")  # CC-100 file names: fr, zh-Hans
_BLOCK_CHARACTERS = 1 << 23  # a book must fit in one block for its front and back matter to be removed
_HELD_OUT_MODULUS = 20  # one passage in this many is held out
_MAX_HELD_OUT_TOKENS = 20_000
_MAX_TOKENIZER_PASSAGES = 200_000
_MIN_PASSAGES = 1000  # per language, regardless of the time limit


@dataclass
class TextCorpus:
    """Text files grouped by language."""

    files: dict[str, list[Path]] = field(default_factory=dict)
    skipped: dict[Path, str] = field(default_factory=dict)
    fingerprint: str = ""

    def iterate_passages(self, language: str) -> Passages:
        """Yield (text, is_held_out). The split is a hash of the text, so duplicates cannot leak into training."""
        for path in self.files[language]:
            try:
                for paragraph in chain.from_iterable(
                    map(extract_paragraphs, read_text_blocks(path, _BLOCK_CHARACTERS))
                ):
                    for passage in PASSAGE_PATTERN.findall(paragraph):
                        yield passage, zlib.crc32(passage.encode()) % _HELD_OUT_MODULUS == 0
            except ValueError as error:
                self.skipped[path] = str(error)

    def sample_passages(self) -> Iterator[str]:
        """Yield the first training passages of each language, for tokenizer training."""
        for language in self.files:
            training_passages = (text for text, is_held_out in self.iterate_passages(language) if not is_held_out)
            yield from islice(training_passages, _MAX_TOKENIZER_PASSAGES // len(self.files))

    def list_skipped(self) -> list[SkippedItem]:
        return [SkippedItem(str(path), reason) for path, reason in self.skipped.items()]


def open_text_corpus(roots: Sequence[Path]) -> TextCorpus:
    """Group the text files under `roots` by the language in their path or header, or else under "other"."""
    corpus, digest = TextCorpus(), hashlib.sha256()
    for path, path_names in find_text_files(roots):
        try:
            header = next(read_text_blocks(path), "")
        except ValueError as error:
            corpus.skipped[path] = str(error)
            continue
        codes = [name for name in path_names if _LANGUAGE_CODE_PATTERN.fullmatch(name)]
        known_codes = [code for code in codes if code in LANGUAGES]
        language = known_codes[-1] if known_codes else parse_declared_language(header) or ["other", *codes][-1]
        corpus.files.setdefault(language, []).append(path)
        digest.update(f"{language} {path.stat().st_size} {header}".encode())
    if not corpus.files:
        raise make_no_usable_input_error("no usable text; pass books or plain text to --text", corpus.list_skipped())
    corpus.fingerprint = digest.hexdigest()[:16]
    return corpus


@dataclass(frozen=True)
class TokenStore:
    train: dict[str, Tokens]
    held_out: dict[str, Tokens]
    context_length: int

    def sample_batch(self, step: int, batch_size: int, seed: int) -> TokenBatch:
        """Sample `batch_size` random windows, round-robin over the languages."""
        token_arrays = list(self.train.values())
        start_fractions = np.random.default_rng([seed, step]).random(batch_size)
        windows = []
        for index in range(batch_size):
            tokens = token_arrays[(step * batch_size + index) % len(token_arrays)]
            start = int(start_fractions[index] * (len(tokens) - self.context_length + 1))
            windows.append(tokens[start : start + self.context_length])
        return _pack_windows(windows)

    def iterate_held_out_batches(self, language: str, batch_size: int) -> Iterator[TokenBatch]:
        tokens = self.held_out[language]
        windows = [tokens[start : start + self.context_length] for start in range(0, len(tokens), self.context_length)]
        return (_pack_windows(windows[start : start + batch_size]) for start in range(0, len(windows), batch_size))


def _pack_windows(windows: list[Tokens]) -> TokenBatch:
    return TokenBatch(torch.from_numpy(np.concatenate(windows).astype(np.int64)), make_packing(list(map(len, windows))))


def build_token_store(
    corpus: TextCorpus,
    tokenizer: Tokenizer,
    directory: Path,
    max_tokens: int,
    context_length: int,
    max_seconds: float = math.inf,
) -> TokenStore:
    """Tokenize the first `max_tokens` or so of each language, within `max_seconds` in total.

    Token files that already exist in `directory` are reused.
    """
    train, held_out = dict[str, Tokens](), dict[str, Tokens]()
    for language, files in corpus.files.items():
        train_path, held_out_path = directory / f"{language}.u16", directory / f"{language}.held.u16"
        if not train_path.exists():
            passages = _limit_duration(corpus.iterate_passages(language), max_seconds / len(corpus.files))
            _write_token_files(passages, tokenizer, train_path, held_out_path, max_tokens)
        held_out_tokens = np.fromfile(held_out_path, np.uint16)
        if train_path.stat().st_size >= 2 * context_length and len(held_out_tokens):
            train[language], held_out[language] = np.memmap(train_path, np.uint16, "r"), held_out_tokens
        else:
            corpus.skipped = dict.fromkeys(files, "has too little text to train and to validate on") | corpus.skipped
    if not train:
        raise make_no_usable_input_error("too little text; pass at least one book to --text", corpus.list_skipped())
    return TokenStore(train, held_out, context_length)


def _limit_duration(passages: Passages, max_seconds: float) -> Passages:
    deadline = time.monotonic() + max_seconds
    yield from islice(passages, _MIN_PASSAGES)
    yield from takewhile(lambda _: time.monotonic() < deadline, passages)


def _write_token_files(
    passages: Passages, tokenizer: Tokenizer, train_path: Path, held_out_path: Path, max_tokens: int
) -> None:
    held_out_tokens: list[int] = []
    with (
        write_atomically(train_path) as temporary_path,
        temporary_path.open("wb") as file,
        track_progress(f"tokenizing {train_path.stem}") as update_progress,
    ):
        while file.tell() < 2 * max_tokens and (chunk := list(islice(passages, 1000))):
            train_tokens: list[int] = []
            sequences = encode_texts(tokenizer, [text for text, _ in chunk])
            for (_, is_held_out), tokens in zip(chunk, sequences, strict=True):
                (held_out_tokens if is_held_out else train_tokens).extend(tokens)
            del held_out_tokens[_MAX_HELD_OUT_TOKENS:]
            file.write(np.array(train_tokens, np.uint16).tobytes())
            update_progress(file.tell() / 2 / max_tokens, f"{file.tell() // 2:,} tokens")
        with write_atomically(held_out_path) as temporary_held_out_path:
            np.array(held_out_tokens, np.uint16).tofile(temporary_held_out_path)

"""Partition one language's text into splits, and sample lines from them.

Two rules prevent leakage between splits. Each passage belongs to one split, so held-out lines overlap no training
line. A line's hash must also map to its split, so a phrase that occurs in many passages ("Yes, sir.") has one split.
"""

import hashlib
import re
import unicodedata
import zlib
from collections.abc import Iterable, Set
from dataclasses import dataclass
from random import Random

SPLIT_CYCLE = ("train", "val", "test", *["train"] * 17)
DEFAULT_LINE_LENGTH = 42  # characters
PASSAGE_PATTERN = re.compile(r"\S.{0,600}(?= |$)|\S{1,600}")

_MAX_WORD_LENGTH = 30  # a longer token indicates a script without word spacing, such as Chinese or Thai
_MAX_ATTEMPTS = 3000


@dataclass(frozen=True)
class LineSampler:
    split_texts: dict[str, str]  # newline-separated passages; with fewer than three passages, only "train" exists
    digest: str
    typical_line_length: int  # characters

    @staticmethod
    def from_paragraphs(paragraphs: Iterable[str], typical_line_length: int = DEFAULT_LINE_LENGTH) -> "LineSampler":
        unique_passages = {passage for paragraph in paragraphs for passage in PASSAGE_PATTERN.findall(paragraph)}
        passages = sorted(unique_passages, key=lambda passage: (_hash_text(passage), passage))
        held_out_count = max(1, len(passages) // len(SPLIT_CYCLE)) if len(passages) >= 3 else 0
        partitions = {
            "val": passages[:held_out_count],
            "test": passages[held_out_count : 2 * held_out_count],
            "train": passages[2 * held_out_count :],
        }
        digest = hashlib.sha256()
        for passage in passages:
            digest.update(passage.encode() + b"\n")
        split_texts = {split: "\n".join(["", *partition, ""]) for split, partition in partitions.items() if partition}
        return LineSampler(split_texts, digest.hexdigest()[:16], typical_line_length)

    def sample_span(self, split: str, random: Random) -> str:
        """Return consecutive words of one passage: a full line with probability 0.9, otherwise a short one."""
        text = self.split_texts[split]
        is_short = random.random() < 0.1
        unscaled_length = random.triangular(2, 20) if is_short else random.triangular(15, 70, DEFAULT_LINE_LENGTH)
        length = max(1, int(unscaled_length * (self.typical_line_length / DEFAULT_LINE_LENGTH)))
        center = 1 + int(random.random() * (len(text) - 2))
        passage_start, passage_end = text.rfind("\n", 0, center) + 1, text.find("\n", center)
        start = max(passage_start, min(center - length // 2, passage_end - length))
        start = _snap_to_boundary(text, start, max(passage_start, text.rfind(" ", passage_start, start + 1) + 1))
        end = min(start + length, passage_end)
        space_index = text.find(" ", end, passage_end)
        return text[start : _snap_to_boundary(text, end, passage_end if space_index < 0 else space_index)].strip()

    def sample_line(self, split: str, charset: Set[str], random: Random) -> str | None:
        """Return a line of `split` that uses only `charset`, or None if rejection sampling finds none."""
        for _ in range(_MAX_ATTEMPTS if split in self.split_texts else 0):
            text = self.sample_span(split, random)
            if text and SPLIT_CYCLE[_hash_text(text) % len(SPLIT_CYCLE)] == split and charset >= set(text):
                return text
        return None


def _hash_text(text: str) -> int:
    return zlib.crc32(text.encode())


def _snap_to_boundary(text: str, index: int, word_boundary: int) -> int:
    """Return `word_boundary` if it is near `index`, else the first index from `index` that is no combining mark."""
    if abs(word_boundary - index) <= _MAX_WORD_LENGTH:
        return word_boundary
    while unicodedata.category(text[index]).startswith("M"):
        index += 1
    return index

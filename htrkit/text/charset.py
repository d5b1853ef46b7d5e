"""Charsets of CTC heads."""

import string
import unicodedata
from collections.abc import Iterable
from itertools import pairwise

from htrkit.core.bidi import has_right_to_left, mirror_characters
from htrkit.text.normalization import normalize_text

ASCII_94 = "".join(sorted(set(string.printable) - set("\t\n\r\x0b\x0c`")))

# Characters that NFKD does not decompose into `ASCII_94`.
_ASCII_REPLACEMENTS = str.maketrans(
    {"ß": "ss", "œ": "oe", "Œ": "OE", "æ": "ae", "Æ": "AE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "ı": "i"}
    | dict.fromkeys("‘’‚‹›`", "'")
    | dict.fromkeys("“”„«»", '"')
    | dict.fromkeys("‐‑–—−¬", "-")
)


def build_charset(texts: Iterable[str]) -> str:
    """Return the distinct characters of `texts`, sorted by code point.

    With a right-to-left script it includes the mirror image of each bracket, which visual order can require.
    """
    characters = "".join({character for text in texts for character in text})
    return "".join(sorted({*characters, *(mirror_characters(characters) if has_right_to_left(characters) else "")}))


def fold_to_ascii(text: str) -> str:
    """Restrict `text` to `ASCII_94`: strip diacritics and drop characters that have no ASCII equivalent."""
    decomposed = unicodedata.normalize("NFKD", text.translate(_ASCII_REPLACEMENTS))
    return normalize_text("".join(character for character in decomposed if character in ASCII_94))


def count_required_frames(text: str | bytes) -> int:
    """Return the minimum CTC input length: one frame per symbol, plus a blank between repeated symbols."""
    return len(text) + sum(first == second for first, second in pairwise(text))

"""The paper recipe's charset of 94 symbols, and the folding of training text onto it. References are never folded."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from htrkit.data.sampling import DatasetSubset
from htrkit.text.charset import ASCII_94, fold_to_ascii

_MAX_COUNTED_LINES = 200_000  # per dataset


def select_folding_charset(subsets: Sequence[DatasetSubset], ascii: bool, commonest: bool) -> str:
    """Return the symbols to fold the texts of `subsets` onto, or "" for no folding. The flags are the settings."""
    if not (ascii and commonest):
        return ASCII_94 if ascii else ""
    counts = Counter[str]()
    for subset in subsets:
        indices = subset.select_evenly_spaced(_MAX_COUNTED_LINES)
        indices.sort()  # so that reads are sequential
        counts.update("".join(subset.dataset.read_strings("text", indices)))
    symbols = sorted(counts, key=lambda symbol: (-counts[symbol], symbol))
    return "".join(sorted(symbols[: len(ASCII_94)]))


def fold_text(text: str, charset: str) -> str:
    """Replace each symbol outside `charset` by its base letter or ASCII form, or drop it. "" disables folding."""
    if not charset:
        return text
    if charset == ASCII_94:
        return fold_to_ascii(text)
    return " ".join("".join(symbol if symbol in charset else _fold_symbol(symbol, charset) for symbol in text).split())


def _fold_symbol(symbol: str, charset: str) -> str:
    for parts in (unicodedata.normalize("NFKD", symbol), fold_to_ascii(symbol)):
        if folded := "".join(part for part in parts if part in charset and not unicodedata.combining(part)):
            return folded
    return ""

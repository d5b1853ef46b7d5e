"""Detect the collections on which the built-in recognizer was trained, from hashes of their transcriptions.

Transcriptions identify a collection whatever its name, splits and image preprocessing.
"""

import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from htrkit.core.console import log_message
from htrkit.data.dataset import Dataset
from htrkit.data.sampling import DatasetSubset
from htrkit.pretrained import BUILTIN_LINE_HASHES_PATH, BUILTIN_NAME
from htrkit.text.charset import fold_to_ascii

_NON_LETTERS = re.compile("[^a-z]")
_MIN_LETTER_COUNT = 12  # shorter lines recur in unrelated collections
_MAX_SAMPLED_LINES = 2000
_MIN_MATCH_COUNT, _MIN_MATCH_FRACTION = 3, 0.01  # so do a few formulas


def hash_texts(texts: Iterable[str]) -> NDArray[np.uint32]:
    """Return the CRC-32 of each sufficiently long text, ignoring case, diacritics, spaces and punctuation."""
    letter_strings = (_NON_LETTERS.sub("", fold_to_ascii(text).lower()) for text in texts)
    return np.array([zlib.crc32(text.encode()) for text in letter_strings if len(text) >= _MIN_LETTER_COUNT], np.uint32)


def log_training_overlap(origin: Mapping[str, Any], dataset: Dataset) -> None:
    """Log a notice if `origin` derives from the built-in recognizer and `dataset` has lines that it was trained on."""
    if not origin.get(BUILTIN_NAME) or dataset.synthetic or not dataset.has_text.any():
        return
    indices = DatasetSubset(dataset, np.flatnonzero(dataset.has_text)).select_evenly_spaced(_MAX_SAMPLED_LINES)
    hashes = np.unique(hash_texts(dataset.read_strings("text", indices)))
    match_count = int(np.isin(hashes, np.load(BUILTIN_LINE_HASHES_PATH)).sum())
    if match_count >= max(_MIN_MATCH_COUNT, _MIN_MATCH_FRACTION * len(hashes)):
        log_message(
            f"{dataset.name}: the built-in recognizer was trained on this collection ({match_count:,} of "
            f"{len(hashes):,} transcriptions checked are among its training lines), so scores on it are optimistic"
        )

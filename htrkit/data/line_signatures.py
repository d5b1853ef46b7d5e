"""Perceptual hashes of line images, to find the same line in two datasets, also after rescaling or recompression.

A signature is 16 bytes: the line's width, and the signs of 112 coefficients of its discrete cosine transform.
Transcriptions are not compared, because pretraining lines may have none and different writers copy the same text.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from htrkit.core.array_types import Indices
from htrkit.data.dataset import Dataset, split_into_chunks

SIGNATURE_DTYPE = np.dtype([("width", "<u2"), ("signs", "<u2", 7)])

_THUMBNAIL_WIDTH, _THUMBNAIL_HEIGHT = 128, 16
_HORIZONTAL_FREQUENCIES = np.arange(6, 34)  # lower ones describe the margins, which unrelated lines share
_VERTICAL_FREQUENCIES = np.arange(4)
_MAX_DIFFERING_BITS = 14  # unrelated lines differ in about 56
_WIDTH_TOLERANCE = 0.03
_LINES_PER_READ = 256

Signatures = NDArray[np.void]


def compute_signatures(dataset: Dataset, indices: Indices) -> Signatures:
    vertical, horizontal = (
        np.cos(np.pi * np.outer(frequencies, np.arange(size) + 0.5) / size)
        for frequencies, size in (
            (_VERTICAL_FREQUENCIES, _THUMBNAIL_HEIGHT),
            (_HORIZONTAL_FREQUENCIES, _THUMBNAIL_WIDTH),
        )
    )
    signatures = np.empty(len(indices), SIGNATURE_DTYPE)
    signatures["width"] = dataset.widths[indices]
    for positions in split_into_chunks(np.argsort(indices), _LINES_PER_READ):
        thumbnails = np.array(
            [
                Image.fromarray(image).resize((_THUMBNAIL_WIDTH, _THUMBNAIL_HEIGHT), Image.Resampling.BILINEAR)
                for image in dataset.read_images(indices[positions])
            ]
        )
        signs = (vertical @ thumbnails @ horizontal.T).reshape(len(positions), -1) > 1e-6
        signatures["signs"][positions] = np.packbits(signs, axis=1).view("<u2")
    return signatures


def match_signatures(queries: Signatures, known: Signatures) -> NDArray[np.bool_]:
    """Return whether each of `queries` has a near duplicate in `known`."""
    known = known[np.argsort(known["width"])]
    starts = np.searchsorted(known["width"], queries["width"] * (1 - _WIDTH_TOLERANCE) - 1)
    stops = np.searchsorted(known["width"], queries["width"] * (1 + _WIDTH_TOLERANCE) + 1, side="right")
    known_signs = np.ascontiguousarray(known["signs"].T)
    matches = [
        (np.bitwise_count(known_signs[:, start:stop] ^ signs[:, None]).sum(0, np.uint8) <= _MAX_DIFFERING_BITS).any()
        for signs, start, stop in zip(queries["signs"], starts, stops, strict=True)
    ]
    return np.array(matches, bool)

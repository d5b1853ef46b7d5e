"""The transcribed lines that a model and its ancestors were trained on, as checksums in the weights' `origin`.

A line is identified by its pixels and its id within its page, which survives renaming the page or the dataset. A page
is also identified by its name and its dataset's name, which survives redrawing its lines. No checksum covers any text.
"""

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from htrkit.core.array_types import Indices
from htrkit.data.dataset import Dataset, split_into_chunks
from htrkit.data.holdout import select_default_holdout
from htrkit.data.sampling import DatasetSubset

Origin = Mapping[str, Any]
Mask = NDArray[np.bool_]
Checksums = NDArray[np.uint32]

TRAINING_KEY = "trained_on"
VALIDATION_KEY = "validated_on"  # present only if the validation lines replace the dataset's own splits

_LINES_PER_READ = 256
_NON_TRAINING_PURPOSES = ("validation", "inline probe")  # in the keys of origin["labels_used"]


@dataclass(frozen=True)
class Exposure:
    """Masks over all lines of a dataset. They are false for lines without a transcription."""

    lines: Mask  # the line was trained on
    pages: Mask  # the line, or another line of its page, was trained on


def record_training_lines(origin: Origin, subsets: Sequence[DatasetSubset]) -> dict[str, Any]:
    """Return `origin` with the real lines of `subsets` added to its history."""
    checksums = [_decode_checksums(origin.get(TRAINING_KEY, ""))]
    for dataset, indices in ((subset.dataset, subset.indices) for subset in subsets if not subset.dataset.synthetic):
        indices = np.union1d(indices, _infer_unrecorded_indices(origin, dataset))
        pages = set(dataset.read_strings("page", indices)) - {""}
        checksums += [_hash_lines(dataset, indices), _hash_pages(dataset, pages)]
    inherited = {key: value for key, value in origin.items() if key != VALIDATION_KEY}
    return inherited | {TRAINING_KEY: _encode_checksums(checksums)}


def record_validation_lines(origin: Origin, subsets: Sequence[DatasetSubset]) -> dict[str, Any]:
    checksums = [_hash_lines(subset.dataset, subset.indices) for subset in subsets]
    return {**origin, VALIDATION_KEY: _encode_checksums(checksums)} if subsets else dict(origin)


def find_validation_indices(origin: Origin, dataset: Dataset) -> Indices:
    """Return the transcribed lines of `dataset` that `record_validation_lines` recorded."""
    return _find_lines(_decode_checksums(origin.get(VALIDATION_KEY, "")), dataset)


def find_exposure(origin: Origin, dataset: Dataset) -> Exposure:
    checksums = _decode_checksums(origin.get(TRAINING_KEY, ""))
    line_mask, page_mask = np.zeros((2, len(dataset)), bool)
    line_mask[_find_lines(checksums, dataset)] = True
    line_mask[_infer_unrecorded_indices(origin, dataset)] = True
    if not dataset.synthetic and (len(checksums) or line_mask.any()):
        indices = np.flatnonzero(dataset.has_text)
        pages = np.array(dataset.read_strings("page", indices))
        has_trained_line = np.isin(pages, pages[line_mask[indices]])
        page_mask[indices] = (pages != "") & (has_trained_line | np.isin(_hash_pages(dataset, pages), checksums))
    return Exposure(line_mask, line_mask | page_mask)


def select_unseen_indices(dataset: Dataset, indices: Indices, exposure: Exposure) -> Indices:
    """Remove the lines on trained pages from `indices`, which belong to a held-out split.

    If the dataset itself divides a page between that split and the training split, only trained lines are removed.
    """
    if not exposure.pages[indices].any():
        return indices
    training_pages = dataset.read_strings("page", dataset.get_split_indices("train"))
    is_divided = np.isin(dataset.read_strings("page", indices), training_pages)
    return indices[~np.where(is_divided, exposure.lines[indices], exposure.pages[indices])]


def _infer_unrecorded_indices(origin: Origin, dataset: Dataset) -> Indices:
    """Weights without a history name only their datasets, so every line that they could have trained on counts."""
    purposes = [key.rpartition(" on ") for key in origin.get("labels_used", {}) if TRAINING_KEY not in origin]
    if dataset.synthetic or not any(
        f"+{dataset.name}+" in f"+{names}+" and purpose not in _NON_TRAINING_PURPOSES for purpose, _, names in purposes
    ):
        return np.empty(0, np.int64)
    return np.setdiff1d(dataset.get_split_indices("train", labeled_only=True), select_default_holdout(dataset))


def _find_lines(checksums: Checksums, dataset: Dataset) -> Indices:
    if dataset.synthetic or not len(checksums):
        return np.empty(0, np.int64)
    indices = np.flatnonzero(dataset.has_text)
    return indices[np.isin(_hash_lines(dataset, indices), checksums)]


def _hash_lines(dataset: Dataset, indices: Indices) -> Checksums:
    checksums = [
        zlib.crc32(image.T.tobytes(), zlib.crc32(PureWindowsPath(origin.rpartition("#")[2]).name.encode()))
        for chunk in split_into_chunks(indices, _LINES_PER_READ)
        for image, origin in zip(dataset.read_images(chunk), dataset.read_strings("origin", chunk), strict=True)
    ]
    return np.array(checksums, np.uint32)


def _hash_pages(dataset: Dataset, pages: Iterable[str]) -> Checksums:
    return np.array([zlib.crc32(f"{dataset.name}/{page}".encode(errors="replace")) for page in pages], np.uint32)


def _encode_checksums(checksums: Sequence[Checksums]) -> str:
    return base64.b64encode(np.unique(np.concatenate(checksums)).astype("<u4").tobytes()).decode()


def _decode_checksums(encoded: str) -> Checksums:
    return np.frombuffer(base64.b64decode(encoded), "<u4")

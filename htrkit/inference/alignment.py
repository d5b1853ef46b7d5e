"""Locate the words of a line, and rate its characters, from the frames of the best CTC path."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from htrkit.core.array_types import Pixels
from htrkit.core.bidi import compute_visual_indices, convert_to_visual_order, has_right_to_left
from htrkit.data.batch import Batch
from htrkit.document.word_boxes import Spans
from htrkit.imaging.constants import STRIP_WIDTH
from htrkit.inference.model import Model
from htrkit.models.ctc_head import CtcHead, LinePrediction

Floats = NDArray[np.float32]

_MAX_EXTENT = 1.0  # of a word beyond the center of its first or last character, in median character pitches


@dataclass(frozen=True)
class Alignment:
    """The characters of the best path, from left to right."""

    characters: str
    centers: Floats  # as fractions of the line image's width
    confidences: Floats


def read_aligned_lines(model: Model, images: Iterable[Pixels]) -> Iterator[tuple[LinePrediction, Alignment | None]]:
    """Yield the predictions of `model.read`, each with its alignment, which is None without a CTC head."""
    return model._map_images(partial(_predict_and_align, model), images)


def _predict_and_align(model: Model, batch: Batch) -> list[tuple[LinePrediction, Alignment | None]]:
    if not isinstance(head := model.head, CtcHead):
        return [(prediction, None) for prediction in model._predict_lines(batch)]
    outputs: list[Tensor] = []
    with head.register_forward_hook(lambda _module, _inputs, logits: outputs.append(logits)):
        predictions = model._predict_lines(batch)
    lines = np.split(outputs[0].float().softmax(1).cpu().numpy(), batch.packing.offsets[1:].tolist())
    return [
        (prediction, align_best_path(probabilities, head.charset, width))
        for prediction, probabilities, width in zip(predictions, lines, batch.widths.tolist(), strict=False)
    ]


def align_best_path(probabilities: Floats, charset: str, width: int) -> Alignment:
    """Align `probabilities` [frames, symbols + 1] of an image that is `width` pixels wide after the line transform."""
    blank, frames, best = len(charset), np.arange(len(probabilities)), probabilities.argmax(1)
    run_starts = np.flatnonzero(np.diff(best, prepend=-1))
    run_ends, is_character = np.append(run_starts[1:], len(best)), best[run_starts] != blank
    symbols, centers = best[run_starts][is_character], (run_starts + run_ends)[is_character] / 2
    if not len(symbols):
        return Alignment("", np.empty(0, np.float32), np.empty(0, np.float32))
    peaks = np.maximum.reduceat(probabilities[frames, best], run_starts)[is_character]
    # A blank or an adjacent character only shifts a boundary. Any other symbol is a different or an omitted character.
    following = np.searchsorted(centers, frames + 0.5).clip(max=len(symbols) - 1)
    alternatives = probabilities[:, :blank].copy()
    alternatives[frames, symbols[following]] = alternatives[frames, symbols[(following - 1).clip(min=0)]] = 0
    cell_starts = np.append(0, (run_ends[is_character][:-1] + run_starts[is_character][1:]) // 2)
    confidences = np.minimum(peaks, 1 - np.maximum.reduceat(alternatives.sum(1), cell_starts)).clip(0, 1)
    fractions = (centers * STRIP_WIDTH / width).clip(0, 1).astype(np.float32)
    return Alignment("".join(charset[symbol] for symbol in symbols), fractions, confidences)


def align_text(text: str, alignment: Alignment | None) -> tuple[Spans, Floats]:
    """Return the span and the confidence of each character of `text`, which is in logical order.

    `text` can differ from the best path: it comes from a beam search or a person. Characters that the path lacks are
    interpolated, so without an alignment they are evenly spaced.
    """
    spans, confidences = _align_visual_text(convert_to_visual_order(text), alignment)
    order = np.argsort(compute_visual_indices(text)) if has_right_to_left(text) else slice(None)
    return spans[order], confidences[order]


def _align_visual_text(text: str, alignment: Alignment | None) -> tuple[Spans, Floats]:
    count = len(text)
    centers, confidences = np.full(count + 2, np.nan), np.zeros(count, np.float32)
    centers[[0, -1]] = -0.5 / count, 1 + 0.5 / count
    opcodes = Levenshtein.opcodes(text, alignment.characters if alignment else "").as_list()
    for tag, start, end, path_start, path_end in opcodes:
        if alignment and tag in ("equal", "replace"):
            centers[start + 1 : end + 1] = alignment.centers[path_start:path_end]
            path_confidences = alignment.confidences[path_start:path_end]
            confidences[start:end] = np.minimum(path_confidences, 1 if tag == "equal" else 1 - path_confidences)
    known = np.flatnonzero(~np.isnan(centers))
    centers = np.interp(np.arange(1, count + 1), known, centers[known])
    max_extent = _MAX_EXTENT * (np.median(np.diff(centers)) if count > 1 else 1)
    # A word extends toward the nearest other word, and a space has the remaining width.
    is_space = np.array([character == " " for character in text])
    positions = centers[~is_space]
    midpoints = (positions[:-1] + positions[1:]) / 2
    gaps = np.diff(np.flatnonzero(~is_space)) > 1
    half_gaps = np.where(gaps, np.diff(positions) / 8, 0)
    spans = np.stack([centers, centers], 1)
    spans[~is_space, 0] = np.maximum(np.append(0, midpoints + half_gaps), positions - max_extent)
    spans[~is_space, 1] = np.minimum(np.append(midpoints - half_gaps, 1), positions + max_extent)
    return spans.clip(0, 1).astype(np.float32), confidences


def find_word_slices(text: str) -> list[slice]:
    return [slice(*match.span()) for match in re.finditer("[^ ]+", text)]

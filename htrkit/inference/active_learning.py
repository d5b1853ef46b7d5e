"""Select the lines to label or check next: high expected error, plausible as text, and diverse in style."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from htrkit.core.array_types import Indices
from htrkit.data.dataset import Dataset
from htrkit.inference.model import Model
from htrkit.models.ctc_head import LinePrediction

_CANDIDATES_PER_SELECTION = 4
_MIN_RELATIVE_DENSITY = 0.4  # characters per pixel of width, relative to the median
_MIN_RELATIVE_LENGTH = 0.4  # relative to the median over characters, which many short lines do not lower


def select_lines_to_check(predictions: Sequence[LinePrediction], line_count: int) -> Indices:
    """Return up to `line_count` positions in `predictions`, with the most expected errors first and no fragments."""
    lengths, uncertainties = _measure_predictions(predictions)
    positions = _find_long_lines(lengths)
    return positions[np.argsort(-(uncertainties * lengths)[positions], kind="stable")][:line_count]


def _measure_predictions(predictions: Sequence[LinePrediction]) -> tuple[Indices, NDArray[np.float64]]:
    """Return each line's length in characters, and its uncertainty in nats per character."""
    lengths = np.array([len(prediction.text) for prediction in predictions])
    return lengths, -np.log([max(prediction.confidence, 1e-9) for prediction in predictions])


def _find_long_lines(lengths: Indices) -> Indices:
    sorted_lengths = np.sort(lengths)
    median_length = sorted_lengths[np.searchsorted(sorted_lengths.cumsum(), lengths.sum() / 2)]
    return np.flatnonzero(lengths >= max(1, _MIN_RELATIVE_LENGTH * median_length))


def select_lines_to_label(
    model: Model, dataset: Dataset, indices: Indices, predictions: Sequence[LinePrediction], line_count: int
) -> Indices:
    """Return up to `line_count` positions in `indices`, most informative first.

    Lines that are fragments, outliers in density or uncertainty, or upside down are excluded.
    """
    lengths, uncertainties = _measure_predictions(predictions)
    densities = lengths / dataset.widths[indices]
    positions = _find_long_lines(lengths)
    if not len(positions):
        return positions
    lower_quartile, upper_quartile = np.quantile(uncertainties[positions], [0.25, 0.75])
    is_dense = densities[positions] >= _MIN_RELATIVE_DENSITY * np.median(densities[positions])
    inliers = positions[is_dense & (uncertainties[positions] <= upper_quartile + 3 * (upper_quartile - lower_quartile))]
    scores = uncertainties * lengths
    candidates = inliers[np.argsort(-scores[inliers], kind="stable")][: _CANDIDATES_PER_SELECTION * line_count]

    images = dataset.read_images(indices[candidates])
    rotated_predictions = model.read(image[::-1, ::-1] for image in images)
    upright_mask = [
        rotated.confidence <= predictions[position].confidence or 2 * len(rotated.text) < lengths[position]
        for position, rotated in zip(candidates, rotated_predictions, strict=True)
    ]
    if not any(upright_mask):
        return candidates[:0]
    upright_images = [image for image, is_upright in zip(images, upright_mask, strict=True) if is_upright]
    embeddings = np.stack([model.features([image])[0].mean(0) for image in upright_images])
    candidates = candidates[upright_mask]
    return candidates[_select_diverse_subset(embeddings, scores[candidates], line_count)]


def _select_diverse_subset(embeddings: NDArray[np.float32], scores: NDArray[np.float64], count: int) -> list[int]:
    """Weighted farthest-point sampling: greedily maximize score times distance to the nearest selected row."""
    embeddings = (embeddings - embeddings.mean(0)) / (embeddings.std(0) + 1e-6)
    min_distances = np.full(len(embeddings), 2 * np.linalg.norm(embeddings, axis=1).max())
    selected: list[int] = []
    for _ in range(min(count, len(embeddings))):
        gains = scores * min_distances
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        min_distances = np.minimum(min_distances, np.linalg.norm(embeddings - embeddings[selected[-1]], axis=1))
    return selected

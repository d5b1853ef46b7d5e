"""Convert the detector's maps to baselines: trace ridges, split them at predicted line ends, and join fragments.

Coordinates are in pixels of the stride-2 maps, in which a line is about `_LINE_HEIGHT` pixels high.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from htrkit.document.geometry import Points
from htrkit.document.polylines import compute_arc_lengths, resample_polyline
from htrkit.models.line_detector import LINE_HEIGHT, OUTPUT_STRIDE

Map = NDArray[np.float32]

_LINE_HEIGHT = LINE_HEIGHT / OUTPUT_STRIDE
# Probabilities, selected on the validation pages.
_RIDGE_THRESHOLD = 0.25
_SPLIT_THRESHOLD = 0.25
_JOIN_THRESHOLD = 0.25
_MIN_SCORE = 0.55
# In line heights.
_MAX_RIDGE_THICKNESS = 0.75
_MAX_JOIN_GAP = 2.5
_MAX_JOIN_OFFSET = 0.4
_MIN_LENGTH = 0.3
_MIN_SPLIT_LENGTH = 0.6


@dataclass(frozen=True)
class DetectionMaps:
    """The fields of `DetectorOutput` for one page, as [height, width, channels]."""

    probabilities: Map
    log_extents: Map
    log_line_height: Map
    direction: Map
    region_logits: Map

    def sample_probabilities(self, points: Points) -> Map:
        return _sample_map(self.probabilities, points)

    @staticmethod
    def sample_attribute(attribute: Map, points: Points) -> Map:
        """Sample one of the stride-4 maps, which are supervised at the even pixels of the stride-2 maps."""
        return _sample_map(attribute, points / np.float32(2))


def _sample_map(values: Map, points: Points) -> Map:
    coordinates = np.asarray(points, np.float32)[None]
    samples = cv2.remap(values, coordinates[..., 0], coordinates[..., 1], cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    return np.asarray(samples, np.float32).reshape(len(points), -1)


def extract_baselines(maps: DetectionMaps) -> list[Points]:
    """Return each baseline with about one point per pixel, in the writing direction."""
    ridges = _trace_ridges(maps, np.ascontiguousarray(maps.probabilities[..., 0]), np.zeros(2, int), _RIDGE_THRESHOLD)
    fragments = [fragment for ridge in ridges for fragment in _split_at_endpoints(maps, ridge)]
    baselines = []
    for baseline in _join_fragments(maps, fragments):
        length = compute_arc_lengths(baseline)[-1]
        score = np.quantile(maps.sample_probabilities(baseline)[:, 0], 0.75)
        if length >= _MIN_LENGTH * _LINE_HEIGHT and score >= _MIN_SCORE:
            baselines.append(_smooth_polyline(resample_polyline(baseline, int(length) + 2)))
    return baselines


def _trace_ridges(maps: DetectionMaps, window: Map, origin: np.ndarray, threshold: float) -> Iterator[Points]:
    """Yield the center line of each connected component of `window`, whose top left pixel is at `origin`.

    A component that is too thick for one line is traced again with a higher `threshold`.
    """
    _, labels, statistics, _ = cv2.connectedComponentsWithStats((window > threshold).view(np.uint8), connectivity=8)
    for label, (left, top, width, height, area) in enumerate(statistics[1:], 1):
        if area < 4:
            continue
        box = np.s_[top : top + height, left : left + width]
        component = np.where(labels[box] == label, window[box], np.float32(0))
        rows, columns = np.nonzero(component)
        points = (np.stack([columns + left, rows + top], axis=1) + origin).astype(np.float32)
        weights = component[rows, columns] ** 2
        along = _estimate_direction(maps, points, weights)
        axes = np.array([along, [-along[1], along[0]]], np.float32)
        positions, offsets = (points @ axes.T).T
        bins = np.round(positions - positions.min()).astype(int)
        totals = np.bincount(bins, weights)
        sums = np.stack([np.bincount(bins, weights * values) for values in (positions, offsets)], axis=1)
        center_line = sums / np.maximum(totals, 1e-9)[:, None]
        is_branched = np.abs(offsets - center_line[bins, 1]).max() > _MAX_RIDGE_THICKNESS * _LINE_HEIGHT / 2 + 1
        if is_branched and threshold < 0.7:
            yield from _trace_ridges(maps, component, origin + np.array([left, top]), threshold + 0.1)
        elif np.count_nonzero(totals) > 1:
            yield (center_line[totals > 0] @ axes).astype(np.float32)


def _estimate_direction(maps: DetectionMaps, points: Points, weights: Map) -> Points:
    """Use the principal axis of a long component, with the sign of the predicted direction."""
    step = len(points) // 256 + 1
    predicted = weights[::step] @ maps.sample_attribute(maps.direction, points[::step]) / weights[::step].sum()
    predicted[0] += 0.5  # the page is upright, so an uncertain line probably runs from left to right
    variances, vectors = np.linalg.eigh(np.cov(points.T))
    if variances[1] > (1.5 * _LINE_HEIGHT) ** 2 / 12:
        return np.asarray(vectors[:, 1] * (1 if vectors[:, 1] @ predicted >= 0 else -1), np.float32)
    angle = np.arctan2(predicted[1], predicted[0])
    return np.array([np.cos(angle), np.sin(angle)], np.float32)


def _split_at_endpoints(maps: DetectionMaps, ridge: Points) -> list[Points]:
    """Split where a predicted line end and a predicted line start are adjacent."""
    margin = round(_MIN_SPLIT_LENGTH * _LINE_HEIGHT)
    if len(ridge) <= 2 * margin:
        return [ridge]
    baseline, start, end = maps.sample_probabilities(ridge).T
    kernel = np.ones((1, margin), np.uint8)
    preceding_end = cv2.dilate(end[None].copy(), kernel, anchor=(margin - 1, 0))[0]
    following_start = cv2.dilate(start[None].copy(), kernel, anchor=(0, 0))[0]
    evidence = np.sqrt(preceding_end * following_start)
    evidence[:margin] = evidence[-margin:] = 0
    runs = np.flatnonzero(np.diff(evidence > _SPLIT_THRESHOLD)).reshape(-1, 2) + 1
    cuts = [first + int((evidence - baseline)[first:last].argmax()) for first, last in runs]
    return [ridge[first:last] for first, last in pairwise([0, *cuts, len(ridge)]) if last - first > 1]


def _join_fragments(maps: DetectionMaps, fragments: list[Points]) -> list[Points]:
    """Join collinear fragments, nearest first, unless the maps predict a line end or start between them."""
    if not fragments:
        return []
    span, margin = round(3 * _LINE_HEIGHT), round(_LINE_HEIGHT / 2)
    starts, ends = (np.array([fragment[index] for fragment in fragments]) for index in (0, -1))
    start_scores = [maps.sample_probabilities(fragment[:margin])[:, 1].max() for fragment in fragments]
    end_scores = [maps.sample_probabilities(fragment[-margin:])[:, 2].max() for fragment in fragments]
    candidates = []
    for first, neighbors in enumerate(KDTree(starts).query_ball_point(ends, _MAX_JOIN_GAP * _LINE_HEIGHT)):
        for second in neighbors:
            if first == second or np.sqrt(end_scores[first] * start_scores[second]) > _JOIN_THRESHOLD:
                continue
            tail, head = ends[first] - fragments[first][-span:][0], fragments[second][:span][-1] - starts[second]
            if tail @ head <= 0.7 * np.hypot(*tail) * np.hypot(*head):
                continue
            along = (tail + head) / np.hypot(*(tail + head))
            gap_x, gap_y = (starts[second] - ends[first]) / _LINE_HEIGHT
            gap, offset = gap_x * along[0] + gap_y * along[1], abs(gap_y * along[0] - gap_x * along[1])
            advances = (ends[second] - ends[first]) @ along > 0 and (starts[second] - starts[first]) @ along > 0
            if advances and gap > -1 and offset < _MAX_JOIN_OFFSET:
                candidates.append((abs(gap) + 4 * offset, first, second))
    successors: dict[int, int] = {}
    predecessors: dict[int, int] = {}
    for _, first, second in sorted(candidates):
        last = second
        while last in successors:
            last = successors[last]
        if first not in successors and second not in predecessors and last != first:
            successors[first], predecessors[second] = second, first
    baselines = []
    for index in sorted(set(range(len(fragments))) - set(predecessors)):
        baseline = fragments[index]
        while index in successors:
            index = successors[index]
            fragment = fragments[index]
            is_beyond = (fragment - baseline[-1]) @ (fragment[-1] - fragment[0]) > 0
            baseline = np.concatenate([baseline, fragment[is_beyond]])
        baselines.append(baseline)
    return baselines


def _smooth_polyline(polyline: Points) -> Points:
    """Apply a moving average. Odd reflection keeps both ends in position."""
    radius = min(round(_LINE_HEIGHT), len(polyline) - 1)
    padded = np.pad(polyline, ((radius, radius), (0, 0)), "reflect", reflect_type="odd")
    return np.asarray(cv2.blur(padded, (1, 2 * radius + 1))[radius:-radius], np.float32)

"""Normalize the size, vertical position and slant of a line's handwriting.

All estimates use the vertical edges of strokes, weighted by local edge density, so a ruled line, a stain or a tall
initial has little effect. Intermediate images use the storage layout, [width, HEIGHT].
"""

import math

import cv2
import numpy as np

from htrkit.core.array_types import Pixels
from htrkit.imaging.constants import HEIGHT, MIN_CONTRAST

_ROWS = np.arange(HEIGHT, dtype=np.float32)
_TARGET_CENTER = 33  # output row of the centerline; ascenders need more rows than descenders
_TARGET_DEVIATION = 4.5  # rows: the mean absolute distance of the edges from the centerline
_TARGET_DENSITY = 0.06  # mean edge magnitude in the neighborhood of an edge
_WINDOW_WIDTH = 129  # columns over which the centerline and the density are averaged
_CENTER_PRIOR = np.array([1e-8, 1e-8 * _TARGET_CENTER], np.float32)  # (weight, moment), for columns without edges


def straighten_line(image: Pixels, squeeze: float) -> Pixels:
    """[HEIGHT, width] → [HEIGHT, output width]. The normalized width is divided by `squeeze`."""
    columns, width = np.ascontiguousarray(image.T), image.shape[1]
    cumulative_counts = cv2.calcHist([columns[::4]], [0], None, [256], [0, 256]).cumsum()
    ink_level, background = np.searchsorted(cumulative_counts, cumulative_counts[-1] * np.array([0.01, 0.6])).tolist()
    # Clipping gives faint and bold strokes the same weight.
    contrast = max(MIN_CONTRAST, background - ink_level)
    ink = cv2.LUT(columns, ((background - np.arange(256, dtype=np.float32)) / contrast - 0.25).clip(0, 0.5))
    gradient_x, gradient_y = cv2.Scharr(ink, -1, 0, 1, scale=1 / 32), cv2.Scharr(ink, -1, 1, 0, scale=1 / 32)
    slant = float(np.clip(-np.vdot(gradient_x, gradient_y) / (np.vdot(gradient_x, gradient_x) + 1e-6), -1, 1))
    edges = np.abs(gradient_x, out=gradient_x)
    if edges.sum() < HEIGHT / 2:  # at most one character: too few edges for an estimate
        scale_y, scale_x, slant, centerline = 1.0, 1.0, 0.0, np.full(width, _TARGET_CENTER, np.float32)
    else:
        local_density = cv2.blur(edges, (3, _WINDOW_WIDTH))
        edges *= local_density
        edges *= local_density
        weights, moments = (edges @ np.stack([np.ones_like(_ROWS), _ROWS], 1) + _CENTER_PRIOR).T
        centerline, total_weight = _smooth_profile(moments) / _smooth_profile(weights), float(weights.sum())
        deviation = float(np.vdot(edges, np.abs(_ROWS - centerline[:, None], out=gradient_y))) / total_weight
        density = float(np.vdot(edges, local_density)) / total_weight
        scale_y = min(max(_TARGET_DEVIATION / max(deviation, 1), 0.7), 2.2)
        scale_x = min(max((density / _TARGET_DENSITY) ** 0.7 * scale_y**0.5, 0.5), 2.5)

    output_width = math.ceil(width * scale_x / squeeze)
    resized = cv2.resize(cv2.blur(columns, (1, 3)) if 2.5 * output_width < width else columns, (HEIGHT, output_width))
    offset_y = (_ROWS - _TARGET_CENTER) / scale_y
    source_x = np.arange(output_width, dtype=np.float32)[:, None] + slant * output_width / width * offset_y
    source_y = cv2.resize(centerline[:, None], (1, output_width)) + offset_y
    return np.asarray(cv2.remap(resized, source_y, source_x, cv2.INTER_LINEAR, borderValue=(background,)), np.uint8).T


def _smooth_profile(values: np.ndarray) -> np.ndarray:
    row = values[None].copy()
    for _ in range(2):
        row = cv2.blur(row, (_WINDOW_WIDTH, 1), borderType=cv2.BORDER_REFLECT)
    return row[0]

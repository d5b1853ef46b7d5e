"""Build a line's polygon from the predicted extents above and below its baseline."""

import cv2
import numpy as np

from htrkit.document.geometry import Points
from htrkit.layout.baseline_extraction import DetectionMaps
from htrkit.models.line_detector import LINE_HEIGHT, OUTPUT_STRIDE

_LINE_HEIGHT = LINE_HEIGHT / OUTPUT_STRIDE
_MIN_EXTENTS, _MAX_EXTENTS = (0.3, 0.12), (3.0, 2.0)  # above and below the baseline, in line heights
_DILATION = 3  # map pixels
_TOLERANCE = 0.5  # map pixels


def build_line_polygon(maps: DetectionMaps, baseline: Points) -> Points:
    """Return a polygon around the densely sampled `baseline`. This cannot fail.

    Both borders are offset along one normal, that of the baseline's chord. The baseline advances along its chord,
    so the borders cannot cross themselves or each other.
    """
    chord = baseline[-1] - baseline[0]
    along = chord / max(1e-6, np.hypot(*chord))
    down = np.array([-along[1], along[0]])
    predicted = np.exp(maps.sample_attribute(maps.log_extents, baseline).clip(max=5))
    extents = cv2.dilate(predicted.clip(_MIN_EXTENTS, _MAX_EXTENTS), np.ones((_DILATION, 1), np.uint8)) * _LINE_HEIGHT
    top, bottom = baseline - extents[:, :1] * down, baseline + extents[:, 1:] * down
    return np.concatenate([simplify_polyline(top), simplify_polyline(bottom)[::-1]])


def simplify_polyline(polyline: Points) -> Points:
    """Apply Douglas-Peucker, keeping both ends."""
    simplified = cv2.approxPolyDP(polyline.astype(np.float32), _TOLERANCE, False)[:, 0]
    return np.concatenate([polyline[:1], simplified[1:-1], polyline[-1:]]).astype(np.float32)

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from htrkit.imaging.straightening import straighten_line


def render_strokes(scale, slant, skew):
    image = np.full((64, round(600 * scale)), 235, np.uint8)
    for index in range(2, 58):
        x, y, half_height = 10 * scale * index, 32 + skew * (index - 30) / 30, 15 * scale
        endpoints = [
            (round(16 * (x - sign * slant * half_height)), round(16 * (y + sign * half_height))) for sign in (-1, 1)
        ]
        cv2.line(image, *endpoints, 20, 2, cv2.LINE_AA, 4)
    return image


def test_size_slant_and_skew_are_normalized():
    reference, distorted = (straighten_line(render_strokes(*style), 1) < 128 for style in ((1, 0, 0), (0.6, 0.4, 12)))
    assert 0.8 < distorted.shape[1] / reference.shape[1] < 1.2
    height = reference.any(1).sum()
    for ink in (reference, distorted):
        for segment in np.array_split(ink, 3, axis=1):
            rows = np.flatnonzero(segment.any(1))
            assert 0.8 < len(rows) / height < 1.2
            assert abs(rows.mean() - 33) < 3
        assert np.mean(ink.sum(0)[ink.any(0)]) > 0.55 * height  # vertical strokes fill their columns


@given(st.integers(1, 300), st.integers(0, 255), st.booleans(), st.floats(0.5, 2))
def test_output_shape_is_valid_and_blank_lines_stay_blank(width, gray_level, noisy, squeeze):
    image = (
        np.random.default_rng(width).integers(0, 256, (64, width), np.uint8)
        if noisy
        else np.full((64, width), gray_level, np.uint8)
    )
    result = straighten_line(image, squeeze)
    assert result.shape[0] == 64
    assert width / squeeze / 2 <= result.shape[1] <= 2.5 * width / squeeze + 1
    assert noisy or (result == gray_level).all()

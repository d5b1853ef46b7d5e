import numpy as np
import pytest

from htrkit.evaluation.segmentation import compute_score, match_baselines, sum_scores


def make_baseline(left, right, y=0):
    return np.array([[left, y], [right, y]], np.float32)


@pytest.mark.parametrize(
    ("detection", "is_match"),
    [
        (make_baseline(0, 1000, 9), True),
        (make_baseline(0, 1000, 11), False),
        (make_baseline(0, 760), True),
        (make_baseline(0, 720), False),
        (make_baseline(0, 1300), True),
        (make_baseline(0, 1400), False),
    ],
)
def test_three_quarters_of_both_baselines_must_be_within_the_tolerance(detection, is_match):
    assert bool(match_baselines([make_baseline(0, 1000)], [detection], 10)) == is_match


def test_matching_is_one_to_one_and_maximum():
    assert len(match_baselines([make_baseline(0, 100)], [make_baseline(0, 100)] * 2, 10)) == 1
    references, detections = ([make_baseline(0, 100, y) for y in values] for values in ((0, 9), (1, -8)))
    assert match_baselines(references, detections, 10) == [(0, 1), (1, 0)]


def test_scores_are_micro_averaged():
    score = sum_scores([compute_score(8, 4, 4), compute_score(2, 2, 2)])
    assert (score.precision, score.recall, score.f1, score.error_count) == (100, 60, 75, 4)
    assert compute_score(3, 0, 0).f1 == 0

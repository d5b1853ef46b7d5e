import numpy as np
import pytest

from htrkit.evaluation.error_rates import ErrorCounts, count_character_errors, count_word_errors, select_bootstrap_unit


def test_character_and_word_error_rates_match_known_values():
    references, texts = ["le chat noir", "oui"], ["le chut noir!", ""]
    errors = count_character_errors(references, texts)
    assert errors.rate == pytest.approx(100 * 5 / 15)
    assert errors.normalize_per_line().rate == pytest.approx(100 * (2 / 12 + 1) / 2)
    assert count_word_errors(references, texts).rate == 75


def test_interval_is_binomial_for_independent_lines_and_wider_for_pages():
    edits = np.repeat([0.0, 1.0], 200)
    errors, pages = ErrorCounts(edits, np.ones(400)), [f"p{index // 40}" for index in range(400)]
    assert errors.compute_interval([""] * 400) == pytest.approx([50 - 4.9, 50 + 4.9], abs=0.6)
    assert errors.compute_interval(pages)[0] < 30
    assert [select_bootstrap_unit(pages), select_bootstrap_unit(pages[:100])] == ["page", "line"]


def test_paired_bootstrap_separates_systems_with_overlapping_intervals():
    edits, pages = np.random.default_rng(0).integers(0, 30, 50).astype(float), [""] * 50
    better, worse = ErrorCounts(edits, np.full(50, 40.0)), ErrorCounts(edits + 1, np.full(50, 40.0))
    assert worse.compute_interval(pages)[0] < better.compute_interval(pages)[1]
    assert (worse - better).compute_interval(pages)[0] > 0

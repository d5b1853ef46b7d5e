import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.interval_coverage import SCENARIOS, measure_coverage, simulate_systems
from htrkit.evaluation.seed_intervals import compute_seed_interval


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_intervals_of_two_seeds_cover_the_truth_about_95_percent_of_the_time(scenario):
    for coverage in measure_coverage(2, scenario, trial_count=300):
        assert 90 <= coverage <= 99


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.floats(0, 0.5), st.floats(0, 0.5))
def test_interval_contains_both_of_two_seeds(seed, seed_deviation, page_deviation):
    errors_by_seed, _, pages = simulate_systems(np.random.default_rng(seed), 2, seed_deviation, page_deviation)
    low, high = compute_seed_interval(errors_by_seed, pages)
    assert all(low <= errors.rate <= high for errors in errors_by_seed)

"""How often the report's intervals contain a known truth: `python -m benchmarks.interval_coverage`."""

import argparse

import numpy as np

from htrkit.evaluation.error_rates import ErrorCounts
from htrkit.evaluation.seed_intervals import average_errors, compute_seed_interval

TRUE_CER = 10.0
PAGE_COUNT, LINES_PER_PAGE = 12, 25
SCENARIOS = {"seeds": (0.2, 0.02), "both": (0.1, 0.3), "pages": (0.0, 0.3)}  # log deviations of seeds and of pages


def simulate_systems(
    rng: np.random.Generator, seed_count: int, seed_deviation: float, page_deviation: float
) -> tuple[list[ErrorCounts], list[ErrorCounts], list[str]]:
    """Return the errors by seed of two systems with an expected CER of `TRUE_CER`, and the page of each line."""

    def draw_factors(deviation: float, count: int) -> np.ndarray:
        return rng.lognormal(-(deviation**2) / 2, deviation, count)  # with a mean of 1

    lengths = rng.integers(20, 60, PAGE_COUNT * LINES_PER_PAGE).astype(float)
    expected_edits = TRUE_CER / 100 * lengths * draw_factors(page_deviation, PAGE_COUNT).repeat(LINES_PER_PAGE)
    first, second = (
        [
            ErrorCounts(rng.poisson(factor * expected_edits).astype(float), lengths)
            for factor in draw_factors(seed_deviation, seed_count)
        ]
        for _ in range(2)
    )
    return first, second, [f"page{index // LINES_PER_PAGE}" for index in range(len(lengths))]


def measure_coverage(seed_count: int, scenario: str, trial_count: int) -> tuple[float, float]:
    """Return the percentage of trials whose interval contains the true CER, and the true difference of zero."""
    rng, hits = np.random.default_rng(0), []
    for _ in range(trial_count):
        first, second, pages = simulate_systems(rng, seed_count, *SCENARIOS[scenario])
        low, high = compute_seed_interval(first, pages)
        difference_low, difference_high = compute_seed_interval(first, pages, second)
        hits.append((low <= TRUE_CER <= high, difference_low <= 0 <= difference_high))
    coverage, difference_coverage = 100 * np.mean(hits, axis=0)
    return coverage, difference_coverage


def measure_bootstrap_coverage(seed_count: int, scenario: str, trial_count: int) -> float:
    """The control: a bootstrap over the pages of the mean of the seeds, which ignores their variance."""
    rng, hit_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        errors, _, pages = simulate_systems(rng, seed_count, *SCENARIOS[scenario])
        low, high = average_errors(errors).compute_interval(pages)
        hit_count += low <= TRUE_CER <= high
    return 100 * hit_count / trial_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trial_count = parser.parse_args().trials
    print("variance from\tseeds\tCER\tdifference\tCER, pages alone")
    for scenario in SCENARIOS:
        for seed_count in (2, 3, 5):
            coverages = measure_coverage(seed_count, scenario, trial_count)
            control = measure_bootstrap_coverage(seed_count, scenario, trial_count)
            print(scenario, seed_count, *(f"{value:.1f}" for value in (*coverages, control)), sep="\t", flush=True)


if __name__ == "__main__":
    main()

"""95% intervals of an error rate, or of a difference of two, over both training seeds and test lines."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from htrkit.evaluation.error_rates import ErrorCounts, select_bootstrap_unit


def average_errors(errors: Sequence[ErrorCounts], weights: Sequence[float] | None = None) -> ErrorCounts:
    """Return the mean edits of each line. All of `errors` must cover the same lines."""
    return replace(errors[0], edits=np.average([item.edits for item in errors], axis=0, weights=weights))


def compute_seed_interval(
    errors_by_seed: Sequence[ErrorCounts], pages: Sequence[str], baseline_by_seed: Sequence[ErrorCounts] = ()
) -> list[float]:
    """Return the interval of the mean rate over seeds, or of its difference from the mean of `baseline_by_seed`.

    Seeds and pages are crossed random effects. Each variance component is scaled by the Student's t quantile of its
    own degrees of freedom (Banerjee's method), which, unlike Welch-Satterthwaite, keeps its coverage with two seeds.
    A difference is paired by page, and pools the seed variance of both systems. Without a second seed, this is the
    bootstrap over the lines alone.
    """
    systems = [errors_by_seed, baseline_by_seed] if baseline_by_seed else [errors_by_seed]
    means = list(map(average_errors, systems))
    estimate = means[0] - means[1] if baseline_by_seed else means[0]
    seed_degrees = sum(len(system) - 1 for system in systems)
    if not seed_degrees:
        return estimate.compute_interval(pages)
    from scipy.special import stdtrit  # slow import

    is_by_page = select_bootstrap_unit(pages) == "page"
    units = np.unique(pages, return_inverse=True)[1] if is_by_page else np.arange(len(pages))
    unit_degrees = max(1, int(units.max()))

    def compute_sampling_variance(errors: ErrorCounts) -> float:
        """The linearized variance of a ratio of sums over `units`."""
        residuals = np.bincount(units, 100 * errors.edits - errors.rate * errors.lengths) / errors.lengths.sum()
        return float(residuals @ residuals) * (unit_degrees + 1) / unit_degrees

    deviations = [errors - mean for system, mean in zip(systems, means, strict=True) for errors in system]
    scale = sum(1 / len(system) for system in systems) / seed_degrees
    # Both observed variances contain the interaction of seed and page, which must be counted once.
    interaction_variance = scale * sum(map(compute_sampling_variance, deviations))
    seed_variance = max(0.0, scale * sum(errors.rate**2 for errors in deviations) - interaction_variance)
    page_variance = max(interaction_variance, compute_sampling_variance(estimate))
    seed_quantile, page_quantile = stdtrit([seed_degrees, unit_degrees], 0.975)
    half_width = float(np.sqrt(seed_quantile**2 * seed_variance + page_quantile**2 * page_variance))
    lower = estimate.rate - half_width
    return [lower if baseline_by_seed else max(0.0, lower), estimate.rate + half_width]

"""Confidence intervals for held-out lines that are on too few pages to measure the variation between pages."""

import math
from collections.abc import Sequence
from typing import Any

from htrkit.evaluation.error_rates import select_bootstrap_unit
from htrkit.evaluation.predictions import Predictions

_PAGE_LOG_DEVIATION = 0.3  # standard deviation of the logarithm of a page's error rate within one collection
_NORMAL_QUANTILE = 1.96
_ZERO_COUNT_BOUND = 3  # the 95% upper bound of a Poisson mean when no event is observed


def widen_interval(rate: float, interval: Sequence[float], pages: Sequence[str], item_count: float) -> list[float]:
    """Add the typical variation between pages to an `interval` that was computed by resampling lines.

    `item_count` is the denominator of `rate`, which bounds the interval if no error was observed.
    """
    if not all(pages) or select_bootstrap_unit(pages) == "page":
        return list(interval)
    factor = math.exp(_NORMAL_QUANTILE * _PAGE_LOG_DEVIATION / math.sqrt(len(set(pages))))
    lower = rate - math.hypot(rate - interval[0], rate - rate / factor)
    upper = rate + math.hypot(interval[1] - rate, rate * factor - rate)
    return [max(0.0, lower), max(upper, 100 * _ZERO_COUNT_BOUND / item_count)]


def estimate_cer(predictions: Predictions) -> tuple[float, list[float]]:
    """Return the CER and the 95% interval of its mean over new pages."""
    errors, pages = predictions.count_errors(), predictions.pages
    return errors.rate, widen_interval(errors.rate, errors.compute_interval(pages), pages, errors.lengths.sum())


def compute_widened_metrics(predictions: Predictions, charset: str | None) -> dict[str, Any]:
    """Return `predictions.compute_metrics(charset)`, with `widen_interval` applied to each interval."""
    metrics, text = predictions.compute_metrics(charset), " ".join(predictions.references)
    for name, item_count in (("cer", len(text)), ("cer_line_mean", len(text)), ("wer", len(text.split()))):
        key = f"{name}_interval"
        metrics[key] = widen_interval(metrics[name], metrics[key], predictions.pages, item_count)
    return metrics

"""Masks over packed strips, and selection of the visible strips. No tensor shape depends on a random draw."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from htrkit.data import draws
from htrkit.data.batch import Batch
from htrkit_kernels import Packing, random_mask


def sample_random_mask(batch: Batch, ratio: float) -> Tensor:
    """Return bool [rows] that masks `ratio` of each line's strips, rounded down so that at least one is visible."""
    return random_mask(batch, ratio)


def sample_span_masks(batch: Batch, span_count: int, min_fraction: float, max_fraction: float) -> Tensor:
    """Return bool [span_count, rows]: independent spans, each `min_fraction` to `max_fraction` of its line's length.

    Spans can overlap. If they cover a whole line, one random strip is unmasked as its context.
    """
    packing = batch.packing
    width_draws, start_draws = draws.draw_per_line(batch, "spans", 2 * span_count).chunk(2)
    widths = (packing.lengths * (min_fraction + width_draws * (max_fraction - min_fraction))).round().clamp(min=1)
    starts = (start_draws * (packing.lengths - widths + 1)).floor()
    span_offsets = packing.positions - starts[:, packing.line]
    masks = (span_offsets >= 0) & (span_offsets < widths[:, packing.line]) & packing.valid
    is_fully_masked = count_per_line(masks.any(0), packing) == packing.lengths
    context_position = (draws.draw_per_line(batch, "spared", 1)[0] * packing.lengths).long()
    return masks & ~(is_fully_masked[packing.line] & (packing.positions == context_position[packing.line]))


def count_per_line(mask: Tensor, packing: Packing) -> Tensor:
    """bool [..., rows] → int64 [..., lines]: the number of true elements in each line."""
    return F.pad(mask.cumsum(-1), (1, 0))[..., packing.offsets].diff()


@dataclass(frozen=True)
class VisibleStrips:
    """The unmasked strips, repacked."""

    index: Tensor  # int64 [packing.rows]: unique row indices into the full batch
    packing: Packing


def select_visible_strips(
    packing: Packing, masked: Tensor, max_line_fraction: float, capacity: float = 1.0
) -> VisibleStrips:
    """Repack the unmasked strips into a static shape.

    `max_line_fraction` bounds the visible fraction of any line, before rounding up, and `capacity` that of the batch.
    Visible strips that exceed the capacity are dropped, as if they were masked.
    """
    is_visible = packing.valid & ~masked
    max_length = max(1, math.ceil(packing.longest * max_line_fraction))
    row_capacity = math.ceil(packing.rows * min(max_line_fraction, capacity)) + packing.lines
    row_count = min(packing.rows, packing.lines * max_length, row_capacity)
    index = (~is_visible).to(torch.uint8).argsort(stable=True)[:row_count]
    offsets = F.pad(count_per_line(is_visible, packing).cumsum(0).clamp(max=row_count), (1, 0)).int()
    return VisibleStrips(index, Packing(offsets, packing.positions[index], max_length))


def estimate_context_capacity(packing: Packing, span_count: int, min_fraction: float, max_fraction: float) -> float:
    """Return the expected fraction of a batch that `sample_span_masks` leaves visible, plus six standard deviations.

    Capacity for the worst case, in which all spans of every line coincide, would double the encoder's work.
    """
    mean, deviation = _simulate_context_fraction(span_count, min_fraction, max_fraction)
    rounding_margin = packing.lines * span_count / 2 / packing.rows
    return mean + 6 * deviation * math.sqrt(packing.longest / packing.rows) + rounding_margin


@cache
def _simulate_context_fraction(span_count: int, min_fraction: float, max_fraction: float) -> tuple[float, float]:
    """Return Monte Carlo estimates of the mean and standard deviation of one line's visible fraction."""
    rng = np.random.default_rng(0)
    widths = rng.uniform(min_fraction, max_fraction, (span_count, 2000, 1))
    span_offsets = np.linspace(0, 1, 256) - rng.uniform(0, 1 - widths)
    visible_fractions = 1 - ((span_offsets >= 0) & (span_offsets < widths)).any(0).mean(1)
    return float(visible_fractions.mean()), float(visible_fractions.std())

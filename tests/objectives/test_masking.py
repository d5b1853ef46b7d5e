from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from htrkit.objectives.masking import (
    count_per_line,
    estimate_context_capacity,
    sample_random_mask,
    sample_span_masks,
    select_visible_strips,
)
from tests.factories import make_noise_batch, make_small_objective

batch_strategy = st.builds(
    lambda widths, seed: make_noise_batch(widths, seed, buckets_per_octave=4),
    st.lists(st.integers(1, 400), min_size=1, max_size=6),
    st.integers(0, 999),
)


def assert_visible_strips_match_mask(visible, masked, packing):
    expected_index = (packing.valid & ~masked).nonzero().flatten()
    assert torch.equal(visible.index[visible.packing.valid], expected_index)
    assert visible.packing.lengths.min() >= 1
    assert visible.packing.lengths.max() <= visible.packing.longest
    assert not (masked & ~packing.valid).any()


@given(batch_strategy, st.sampled_from([0.5, 0.6, 0.75]))
def test_random_mask_covers_the_requested_ratio_of_each_line(batch, ratio):
    masked = sample_random_mask(batch, ratio)
    assert count_per_line(masked, batch.packing).tolist() == [
        length * round(ratio * 100) // 100 for length in batch.packing.lengths.tolist()
    ]
    assert_visible_strips_match_mask(select_visible_strips(batch.packing, masked, 1 - ratio), masked, batch.packing)


def test_random_mask_is_uniform_over_strips():
    masked = sample_random_mask(make_noise_batch([32] * 2000, texts=[""]), 0.75).view(2000, 8)
    assert (masked.float().mean(0) - 0.75).abs().max() < 0.04


@given(batch_strategy)
def test_spans_are_contiguous_and_leave_a_context_within_capacity(batch):
    spans, packing = sample_span_masks(batch, 4, 0.15, 0.25), batch.packing
    masked = spans.any(0)
    assert_visible_strips_match_mask(
        select_visible_strips(packing, masked, 0.85, estimate_context_capacity(packing, 4, 0.15, 0.25)), masked, packing
    )
    for span in spans:
        for line, length in zip(
            span.tensor_split(packing.offsets[1:].tolist()), packing.lengths.tolist(), strict=False
        ):
            if length > 20:
                assert 0.15 * length - 0.5 <= line.sum() <= 0.25 * length + 0.5
                assert (line.nonzero().flatten().diff() == 1).all()


def test_context_beyond_the_capacity_is_dropped():
    batch = make_noise_batch([40, 40])
    visible = select_visible_strips(batch.packing, torch.zeros(20, dtype=torch.bool), max_line_fraction=1, capacity=0.5)
    assert visible.packing.lengths.tolist() == [10, 2]


@pytest.mark.parametrize("method", ["mae", "simmim", "ijepa", "vjepa2"])
def test_masked_pixels_do_not_affect_the_prediction(method):
    objective, _ = make_small_objective(method)
    batch = make_noise_batch([90, 41, 64], buckets_per_octave=2)
    if method in ("mae", "simmim"):
        masked, predict = objective.reconstruct(batch)[1], lambda batch: objective.reconstruct(batch)[0]
    else:
        settings = objective.settings
        masked = sample_span_masks(batch, settings.spans, settings.shortest_span, settings.longest_span).any(0)
        predict = lambda batch: objective.predict_targets(batch, masked)  # noqa: E731

    def predict_with_inverted_rows(rows):
        modified = replace(batch, strips=torch.where(rows[:, None], ~batch.strips, batch.strips))
        return predict(modified)[masked]

    assert torch.equal(predict_with_inverted_rows(masked), predict(batch)[masked])
    assert not torch.allclose(predict_with_inverted_rows(~masked), predict(batch)[masked], atol=1e-4)

import math
from itertools import groupby, product

import pytest
import torch

from htrkit_kernels import ctc_loss
from htrkit_kernels.ctc_loss import compute_fused
from htrkit_kernels.launcher import TileConfig
from htrkit_kernels.sample_inputs import copy_inputs, make_ctc_loss_inputs
from htrkit_kernels.tiles import TILE_CANDIDATES
from htrkit_kernels.validation import run_forward_backward


def test_reference_equals_the_sum_over_all_alignments():
    inputs = make_ctc_loss_inputs(torch.float32, (0, 5, 3, 1, 4), (0, 2, 0, 2, 3), 3, padding_rows=2)
    logits, packing, targets, target_packing = inputs
    lines = logits.softmax(1).tensor_split(packing.offsets[1:].tolist())
    texts = targets.tensor_split(target_packing.offsets[1:].tolist())
    for loss, probabilities, text in zip(ctc_loss(*inputs).tolist(), lines, texts, strict=False):
        likelihood = sum(
            math.prod(frame[symbol] for frame, symbol in zip(probabilities.tolist(), path, strict=True))
            for path in product(range(3), repeat=len(probabilities))
            if [symbol for symbol, _ in groupby(path) if symbol != 2] == text.tolist()
        )
        assert loss == pytest.approx(-math.log(likelihood or 1), abs=1e-5)


@pytest.mark.parametrize(
    ("lengths", "target_lengths", "class_count", "padding_rows"),
    [
        ((0, 11, 1, 3, 0, 4, 6), (0, 5, 1, 0, 2, 5, 6), 3, 3),
        ((5, 2), (2, 1), 300, 0),
        ((3, 2), (0, 0), 5, 0),
        ((0, 0), (0, 1), 5, 0),
    ],
    ids=["repeats_and_impossible_lines", "several_class_blocks", "no_targets", "no_frames"],
)
def test_outputs_and_gradients_match_reference(
    assert_matches_reference, dtype, lengths, target_lengths, class_count, padding_rows
):
    inputs = make_ctc_loss_inputs(dtype, lengths, target_lengths, class_count, padding_rows)
    _, logits_grad = assert_matches_reference("ctc_loss", dtype, inputs)
    assert not logits_grad[sum(lengths) :].any()


def test_symbols_can_span_several_blocks(assert_matches_reference, monkeypatch):
    monkeypatch.setitem(TILE_CANDIDATES["ctc_loss"], "lattice", (TileConfig(1, 4),))
    assert_matches_reference("ctc_loss", torch.float32, make_ctc_loss_inputs(torch.float32, (12,), (8,), 9))


def test_loss_is_the_same_without_gradients(device):
    inputs = copy_inputs(make_ctc_loss_inputs(torch.float32, (6, 4), (2, 3), 9), device)
    expected = compute_fused(*inputs)
    with torch.no_grad():
        assert torch.equal(compute_fused(*inputs), expected)


def test_nan_reaches_only_the_loss_of_its_line(run_fused_op):
    inputs = make_ctc_loss_inputs(torch.float32, (6, 4), (2, 3), 9, padding_rows=1)
    inputs[0].detach()[[2, 10], 0] = torch.nan
    losses, logits_grad = run_fused_op("ctc_loss", inputs)
    assert losses.isnan().tolist() == [True, False] and logits_grad[6:].isfinite().all()


def test_meta_tensors_are_not_read():
    inputs = copy_inputs(make_ctc_loss_inputs(torch.bfloat16, (6, 4), (2, 3), 9), "meta")
    assert [result.shape for result in run_forward_backward(ctc_loss, inputs)] == [(2,), (10, 9)]

import pytest
import torch

from htrkit_kernels import strip_embed
from htrkit_kernels.sample_inputs import make_strip_embed_inputs


@pytest.mark.parametrize(
    ("row_count", "width", "has_index", "has_mask"),
    [(1, 64, False, False), (67, 131, True, False), (70, 96, False, True), (531, 7, True, True)],
)
def test_outputs_and_gradients_match_reference(assert_matches_reference, dtype, row_count, width, has_index, has_mask):
    inputs = make_strip_embed_inputs(dtype, row_count, width, has_index, has_mask)
    assert_matches_reference("strip_embed", dtype, inputs)


def test_empty_input_has_zero_gradients(assert_matches_reference):
    assert_matches_reference("strip_embed", torch.float32, make_strip_embed_inputs(torch.float32, 0, 64))


def test_white_strip_embedding_equals_the_bias():
    strips, weight, bias, *_ = make_strip_embed_inputs(torch.float32, 3, 64)
    assert torch.equal(strip_embed(strips.fill_(255), weight, bias), bias.expand(3, -1))

import pytest
import torch

from htrkit_kernels.sample_inputs import make_swiglu_inputs


@pytest.mark.parametrize(("row_count", "width"), [(1, 1), (42, 123), (3, 2048)])
def test_outputs_and_gradients_match_reference(assert_matches_reference, dtype, row_count, width):
    assert_matches_reference("swiglu", dtype, make_swiglu_inputs(dtype, row_count, width))


def test_large_gate_values_give_finite_results(assert_matches_reference):
    hidden = torch.tensor([[-1e4, -100, 100, 1e4, 1, 2, 3, 4]], requires_grad=True)
    assert_matches_reference("swiglu", torch.float32, (hidden,))


def test_noncontiguous_input_is_supported(assert_matches_reference):
    (hidden,) = make_swiglu_inputs(torch.float32, 10, 3)
    assert_matches_reference("swiglu", torch.float32, (hidden.T,))

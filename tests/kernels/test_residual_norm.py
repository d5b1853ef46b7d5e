import pytest
import torch

from htrkit_kernels.sample_inputs import make_residual_norm_inputs
from htrkit_kernels.validation import get_op_module


@pytest.mark.parametrize(("row_count", "width"), [(1, 64), (37, 96), (19, 123), (5, 768), (3, 2500)])
def test_outputs_and_gradients_match_reference(assert_matches_reference, dtype, row_count, width):
    assert_matches_reference("residual_norm", dtype, make_residual_norm_inputs(dtype, row_count, width))


def test_backward_program_accumulates_over_several_tiles(assert_matches_reference, monkeypatch):
    monkeypatch.setattr(get_op_module("residual_norm"), "_MAX_BACKWARD_PROGRAMS", 3)
    assert_matches_reference("residual_norm", torch.float32, make_residual_norm_inputs(torch.float32, 21, 768))

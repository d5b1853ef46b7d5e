import pytest
import torch

from htrkit_kernels.sample_inputs import make_masked_loss_inputs


@pytest.mark.parametrize("squared", [True, False])
@pytest.mark.parametrize("row_count", [1, 43])
def test_outputs_and_gradients_match_reference(assert_matches_reference, dtype, row_count, squared):
    assert_matches_reference("masked_loss", dtype, make_masked_loss_inputs(dtype, row_count, squared))


def test_arbitrary_pixel_count_is_supported(assert_matches_reference):
    prediction, strips, masked, _ = make_masked_loss_inputs(torch.float32, 9)
    assert_matches_reference("masked_loss", torch.float32, (prediction[:, :77], strips[:, :77], masked, True))


@pytest.mark.parametrize("squared", [True, False])
def test_unmasked_rows_are_not_read(run_fused_op, squared):
    prediction, _, masked, _ = inputs = make_masked_loss_inputs(torch.float32, 20, squared)
    expected = run_fused_op("masked_loss", inputs)
    prediction.detach()[~masked] = torch.nan
    assert all(map(torch.equal, run_fused_op("masked_loss", inputs), expected))


def test_absolute_error_gradient_is_zero_at_zero_error(run_fused_op):
    prediction, strips, *_ = inputs = make_masked_loss_inputs(torch.float32, 5, squared=False)
    prediction.detach().zero_()
    strips.zero_()
    assert not any(result.any() for result in run_fused_op("masked_loss", inputs))

from dataclasses import replace

import pytest
import torch

from htrkit_kernels import AdamWBuffers, adamw, torch_compat
from htrkit_kernels.sample_inputs import copy_inputs, make_adamw_step_inputs
from htrkit_kernels.validation import compute_max_relative_error, run_forward_backward


@pytest.mark.parametrize(
    ("element_count", "has_ema", "step"), [(1, False, 1), (2048, True, 1), (1531, True, 120), (1024, False, 1_000_000)]
)
def test_buffers_match_reference_and_grads_are_zeroed(assert_matches_reference, dtype, element_count, has_ema, step):
    inputs = make_adamw_step_inputs(dtype, element_count, has_ema, step)
    _, grads, *_ = assert_matches_reference("adamw_step", dtype, inputs)
    assert not grads.any()


def test_copies_equal_rounded_weights_and_ema(run_fused_op):
    inputs = make_adamw_step_inputs(torch.bfloat16, 1024, has_ema=True)
    weights, _, _, _, weights_copy, ema, ema_copy = run_fused_op("adamw_step", inputs)
    assert torch.equal(weights_copy, weights.bfloat16())
    assert torch.equal(ema_copy, ema.bfloat16())


def test_steps_on_a_slice_match_torch_and_modify_only_the_slice(device):
    inputs = copy_inputs(make_adamw_step_inputs(torch.float32, 3072), device)
    buffers, learning_rate, step, divisor, momentum, betas, weight_decay = inputs
    tensors = (buffers.weights, buffers.grads, buffers.mean.zero_(), buffers.variance.zero_())
    sliced_buffers = AdamWBuffers(*(tensor[1024:2048] for tensor in tensors))
    expected = buffers.weights.double()
    expected_slice = expected[1024:2048]
    optimizer = torch.optim.AdamW([expected_slice], learning_rate.item(), betas, weight_decay=weight_decay)
    for step_count in (1, 2, 3):
        expected_slice.grad = sliced_buffers.grads.normal_().double() / divisor
        optimizer.step()
        step.fill_(step_count)
        adamw.compute_fused(sliced_buffers, learning_rate, step, divisor, momentum, betas, weight_decay)
    assert compute_max_relative_error([buffers.weights], [expected]) < 1e-6


def test_buffers_of_different_lengths_are_rejected():
    buffers, *other_inputs = make_adamw_step_inputs(torch.float32, 1024)
    with pytest.raises(ValueError, match=r"buffers\.mean must be contiguous with shape \(1024,\); got shape \(10,\)"):
        adamw.compute_fused(replace(buffers, mean=buffers.mean[:10]), *other_inputs)


@pytest.mark.parametrize("step", [1, 120])
def test_public_api_fallback_is_bitwise_equal(monkeypatch, device, step):
    inputs = make_adamw_step_inputs(torch.bfloat16, 1531, has_ema=True, step=step)
    expected = run_forward_backward(adamw.compute_reference, copy_inputs(inputs, device))
    monkeypatch.setattr(torch_compat, "_private_fused_adamw", None)
    _, _, step_tensor, *_ = fallback_inputs = copy_inputs(inputs, device)
    assert all(map(torch.equal, run_forward_backward(adamw.compute_reference, fallback_inputs), expected))
    assert step_tensor.item() == step

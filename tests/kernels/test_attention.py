import math
from itertools import pairwise

import pytest
import torch

from htrkit_kernels import attention, attention_padding, launcher
from htrkit_kernels.sample_inputs import copy_inputs, make_attention_inputs
from htrkit_kernels.validation import compute_max_relative_error, get_op_module, run_forward_backward

RAGGED_BATCH = {"lengths": (0, 70, 1, 0, 33, 0), "padding_rows": 3, "has_gaps": True}
SHAPES = {
    "one strip": {"lengths": (1,), "head_count": 1, "head_dim": 64},
    "full tiles": {"lengths": (64, 64), "head_count": 1, "head_dim": 16},
    "ragged": {**RAGGED_BATCH, "head_count": 3, "head_dim": 32},
    "causal": {**RAGGED_BATCH, "head_count": 2, "head_dim": 64, "causal": True},
    "window": {"lengths": (2, 131), "head_count": 1, "head_dim": 32, "window": 1},
    "window with gaps": {**RAGGED_BATCH, "head_count": 1, "head_dim": 64, "window": 9},
    "short window, several heads": {**RAGGED_BATCH, "head_count": 3, "head_dim": 32, "window": 8},
    "causal window": {"lengths": (140,), "head_count": 1, "head_dim": 32, "window": 33, "causal": True},
    "only padding": {"lengths": (0, 0), "head_count": 2, "head_dim": 32, "padding_rows": 5},
}
parametrize_shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def compute_naive_attention(qkv, gains, packing, window, causal, rope_base):
    """Compute attention from its definition, line by line, independently of the reference implementation."""
    row_count, _, head_count, head_dim = qkv.shape
    output = qkv.new_zeros(row_count, head_count, head_dim) + 0 * (qkv.sum() + gains.sum())
    for start, end in pairwise(packing.offsets.tolist()):
        positions = packing.positions[start:end].double()
        rotation = qkv.new_zeros(end - start, head_dim, head_dim)
        for i in range(0, head_dim, 2):
            angles = positions / rope_base ** (i / head_dim)
            rotation[:, i, i] = rotation[:, i + 1, i + 1] = angles.cos()
            rotation[:, i + 1, i], rotation[:, i, i + 1] = angles.sin(), -angles.sin()
        centered = qkv[start:end, :2] - qkv[start:end, :2].mean(-1, keepdim=True)
        normalized = centered / (centered.square().mean(-1, keepdim=True) + 1e-6).sqrt() * gains[:, None]
        q, k = torch.einsum("tij,tphj->pthi", rotation, normalized)
        distances = positions[None, :] - positions[:, None]
        is_masked = (distances.abs() > (window or math.inf)) | (distances > (0 if causal else math.inf))
        scores = torch.einsum("qhi,khi->hqk", q, k).masked_fill(is_masked, -math.inf) / math.sqrt(head_dim)
        output[start:end] = torch.einsum("hqk,khi->qhi", scores.softmax(-1), qkv[start:end, 2])
    return output.flatten(1)


def compute_expected_results(inputs):
    return run_forward_backward(compute_naive_attention, copy_inputs(inputs, "cpu", to_float64=True))


@pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu branch", "device branch"])
@pytest.mark.parametrize(
    "shape",
    [*SHAPES.values(), {"lengths": (9, 200, 3, 120, 190), "head_count": 4, "head_dim": 16}],
    ids=[*SHAPES, "several buckets"],
)
def test_reference_matches_naive_attention(monkeypatch, shape, is_cpu):
    monkeypatch.setattr(attention_padding, "is_cpu", lambda device: is_cpu)
    inputs = make_attention_inputs(torch.float32, **shape)
    results = run_forward_backward(attention, copy_inputs(inputs, "cpu", to_float64=True))
    assert compute_max_relative_error(results, compute_expected_results(inputs)) < 1e-10


@parametrize_shapes
def test_reference_runs_on_the_meta_device(shape):
    """The meta device raises on any operation that would synchronize a GPU with the host."""
    qkv, gains, *_ = inputs = copy_inputs(make_attention_inputs(torch.bfloat16, **shape), "meta")
    output, qkv_grad, gains_grad = run_forward_backward(attention, inputs)
    assert output.shape == (len(qkv), shape["head_count"] * shape["head_dim"])
    assert (qkv_grad.shape, gains_grad.shape) == (qkv.shape, gains.shape)


@parametrize_shapes
def test_outputs_and_gradients_match_reference(assert_matches_reference, dtype, shape):
    assert_matches_reference("attention", dtype, make_attention_inputs(dtype, **shape))


@pytest.mark.parametrize("sign", [1, -1])
def test_softmax_is_stable_for_scores_that_overflow_exp(run_fused_op, sign):
    qkv, gains, *_ = inputs = make_attention_inputs(torch.float32, (40,), 1, 32)
    gains.detach().fill_(6)
    qkv.detach()[:, :2, 0, -1] = torch.tensor([20, 20 * sign])
    # Scores near ± 190 have two fewer fractional digits in fp32, hence the larger tolerance.
    assert compute_max_relative_error(run_fused_op("attention", inputs), compute_expected_results(inputs)) < 1e-3


def test_lines_are_independent_and_padding_rows_are_zero(run_fused_op):
    qkv, *_ = inputs = make_attention_inputs(torch.float32, (5, 20, 7), 2, 32, padding_rows=70)
    expected_results = run_fused_op("attention", inputs)
    qkv.detach()[:5] = qkv.detach()[25:] = torch.nan
    for result, expected in zip(run_fused_op("attention", inputs)[:2], expected_results[:2], strict=True):
        assert torch.equal(result[5:25], expected[5:25])
        assert not result[32:].any()


def test_windowed_cost_is_linear_in_line_length(run_fused_op, device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("counts tl.dot calls in the interpreter")
    from triton.runtime.interpreter import interpreter_builder

    dot_counts, original_dot = [], interpreter_builder.create_dot

    def count_dot_call(*operands):
        dot_counts[-1] += 1
        return original_dot(*operands)

    monkeypatch.setattr(interpreter_builder, "create_dot", count_dot_call)
    for length in (128, 192, 256):
        dot_counts.append(0)
        run_fused_op("attention", make_attention_inputs(torch.float32, (length,), 1, 16, window=4))
    assert dot_counts[2] - dot_counts[1] == dot_counts[1] - dot_counts[0] > 0


def test_interpreter_tile_sizes_match_naive_attention(device):
    qkv, *_ = inputs = make_attention_inputs(torch.float32, (300, 5), 1, 32, window=50, padding_rows=2)
    assert launcher.is_interpreted(qkv)
    results = run_forward_backward(get_op_module("attention").compute_fused, inputs)
    assert compute_max_relative_error(results, compute_expected_results(inputs)) < 1e-5

"""Each private torch API, and its fallback, must equal the public API."""

import pytest
import torch
import torch.nn.functional as F

from htrkit.runtime import torch_compat


@pytest.mark.parametrize("use_private_api", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("batch_shape", [(1,), (37,), (3, 5)])
def test_cpu_linear_matches_the_float64_reference(monkeypatch, use_private_api, has_bias, batch_shape):
    if use_private_api and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch build has no oneDNN linear operator")
    monkeypatch.setattr(torch_compat, "_USE_ONEDNN", use_private_api)
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(*batch_shape, 33), torch.randn(19, 33), torch.randn(19)
    actual = torch_compat.compute_cpu_linear(inputs, weight, bias if has_bias else None)
    expected = F.linear(inputs.double(), weight.double(), bias.double() if has_bias else None)
    assert actual.shape == expected.shape
    assert (actual - expected).norm() / expected.norm() < 1e-6


@pytest.mark.parametrize("use_private_api", [False, True])
@pytest.mark.parametrize("shapes", [[], [(3,), (4, 5), ()]])
def test_in_place_addition_matches_elementwise_addition(monkeypatch, use_private_api, shapes):
    if use_private_api and not hasattr(torch, "_foreach_add_"):
        pytest.skip("this torch build has no _foreach_add_")
    monkeypatch.setattr(torch_compat, "_USE_FOREACH", use_private_api)
    destinations, sources = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    expected = [destination + source for destination, source in zip(destinations, sources, strict=True)]
    torch_compat.add_tensors_in_place(destinations, sources)
    torch.testing.assert_close(destinations, expected, rtol=0, atol=0)

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from htrkit.models import convolution
from tests.factories import compute_relative_error

STRIDES = st.tuples(st.integers(1, 2), st.integers(1, 2))


@given(st.integers(1, 2), st.integers(1, 5), st.integers(1, 30), st.integers(1, 9), STRIDES)
def test_gradients_equal_those_of_conv2d(batch_size, in_channels, width, height, stride):
    torch.manual_seed(0)
    layer = convolution.Conv3x3(in_channels, 4, stride)
    images = torch.randn(batch_size, in_channels, width, height).to(memory_format=torch.channels_last).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_HAS_SLOW_WEIGHT_GRADIENT", True)
        patch.setattr(convolution, "_PATCH_ELEMENTS_PER_CHUNK", 200)
        actual, expected = (
            torch.autograd.grad(output.square().sum(), (images, layer.weight))
            for output in (layer(images), F.conv2d(images, layer.weight, None, stride, 1))
        )
    assert max(map(compute_relative_error, actual, expected)) < 1e-5

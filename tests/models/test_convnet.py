import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from htrkit.data.batch import pack_images
from htrkit.models.crnn import ConvolutionSettings, CrnnEncoder
from htrkit.runtime.seeding import seed_torch


@pytest.fixture(scope="module")
def encoder():
    with seed_torch(0):
        encoder = CrnnEncoder(ConvolutionSettings(convnet=True, channels=8, width=16))
        for module in encoder.modules():
            if isinstance(module, torch.nn.BatchNorm2d):  # so that a gap between lines has nonzero activations
                torch.nn.init.normal_(module.bias)
    return encoder.requires_grad_(False).eval()


@settings(max_examples=12)
@given(widths=st.lists(st.integers(1, 90), min_size=2, max_size=4), buckets_per_octave=st.sampled_from([0, 1]))
def test_features_of_a_line_do_not_depend_on_its_batch(encoder, widths, buckets_per_octave):
    random = np.random.default_rng(0)
    images = [random.integers(0, 256, (64, width), np.uint8) for width in widths]
    batch = pack_images(images, np.arange(len(images)), buckets_per_octave=buckets_per_octave)
    expected = torch.cat([encoder.encode_batch(pack_images([image], np.arange(1))) for image in images])
    torch.testing.assert_close(encoder.encode_batch(batch)[: len(expected)], expected, atol=2e-5, rtol=0)


def test_folded_normalization_equals_batch_normalization():
    with seed_torch(0):
        encoder = CrnnEncoder(ConvolutionSettings(convnet=True, channels=8, width=16))
    for module in encoder.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # the running statistics become those of the last batch
    batch = pack_images([np.random.default_rng(0).integers(0, 256, (64, 900), np.uint8)], np.arange(1))
    expected = encoder.train().encode_batch(batch)
    torch.testing.assert_close(encoder.eval().encode_batch(batch), expected, atol=0.01, rtol=0)

"""The ops on packed images: `add_background`, `normalize_contrast`, `augment` and `random_mask`."""

from dataclasses import replace

import pytest
import torch

from htrkit.imaging import constants as imaging_constants
from htrkit_kernels import constants
from htrkit_kernels.augment import compute_reference as compute_reference_augment
from htrkit_kernels.normalize_contrast import compute_reference as compute_reference_contrast
from htrkit_kernels.sample_inputs import INPUT_FACTORIES
from htrkit_kernels.validation import compute_max_relative_error

FP32 = torch.float32
SMALL_SHAPE = {"widths": (9, 0, 1, 6), "padding_rows": 2}


def test_strip_dimensions_equal_those_of_htrkit():
    expected = imaging_constants.HEIGHT, imaging_constants.STRIP_WIDTH
    assert expected == (constants.LINE_HEIGHT, constants.STRIP_WIDTH)


@pytest.mark.parametrize("op", ["add_background", "normalize_contrast", "augment", "random_mask"])
def test_output_matches_reference(assert_matches_reference, op):
    assert_matches_reference(op, FP32, INPUT_FACTORIES[op](FP32, **SMALL_SHAPE))


def test_augmentation_reference_is_the_same_with_static_shapes(monkeypatch):
    inputs = INPUT_FACTORIES["augment"](FP32, range(30, 54), 3, strength=2.0)
    expected = compute_reference_augment(*inputs)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(compute_reference_augment(*inputs), expected)


def test_contrast_equals_the_fp32_reference_exactly(run_fused_op):
    inputs = INPUT_FACTORIES["normalize_contrast"](FP32, (530, 40, 7))  # the first line has several blocks of strips
    assert torch.equal(run_fused_op("normalize_contrast", inputs)[0].cpu(), compute_reference_contrast(*inputs))


@pytest.mark.parametrize(("ratio", "expected_count"), [(0.0, 0), (0.29, 29), (0.7, 70), (0.999, 99)])
def test_mask_has_the_exact_count(assert_matches_reference, ratio, expected_count):
    images, _ = INPUT_FACTORIES["random_mask"](FP32, (400,), 2)
    (masked,) = assert_matches_reference("random_mask", FP32, (replace(images, keys=-images.keys), ratio))
    assert masked.sum() == expected_count


def test_validation_accepts_only_rare_differences_of_one_gray_level():
    expected = torch.full((1000,), 100, dtype=torch.uint8)

    def compute_error(pixel_count, difference):
        return compute_max_relative_error([expected + difference * (torch.arange(1000) < pixel_count)], [expected])

    assert compute_error(10, 1) == 0
    assert compute_error(1, 2) == 2 and compute_error(500, 1) == 1

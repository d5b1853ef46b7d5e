import numpy as np
import pytest
from PIL import Image

from htrkit.core.errors import InvalidInputError
from htrkit.imaging.decoding import read_line_image
from tests.factories import render_test_line
from tests.page_factories import save_image_variant


@pytest.mark.parametrize("variant", ["16-bit", "transparent", "rotated", "inverted", "P", "RGB", "CMYK"])
def test_image_variants_decode_to_the_8_bit_original(variant, tmp_path):
    expected = render_test_line("abcde")
    assert np.array_equal(read_line_image(save_image_variant(expected, variant, tmp_path / "a.TIF")), expected)


@pytest.mark.parametrize(
    ("size", "reason"), [((5000, 3), "thin"), ((1, 1), "thin"), ((1500, 2000), "whole page"), ((9000, 16), "limit")]
)
def test_invalid_line_size_is_rejected_with_a_reason(size, reason, tmp_path):
    Image.new("L", size, 255).save(tmp_path / "a.png")
    with pytest.raises(InvalidInputError, match=reason):
        read_line_image(tmp_path / "a.png")


def test_wide_line_is_scaled_without_cropping(tmp_path):
    Image.new("1", (8000, 128), 1).save(tmp_path / "a.png")
    assert read_line_image(tmp_path / "a.png").shape == (64, 4000)

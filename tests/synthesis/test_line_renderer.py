import string
from dataclasses import replace
from random import Random

import cv2
import numpy as np
import pytest
from fontTools.feaLib.builder import addOpenTypeFeaturesFromString
from fontTools.ttLib.tables._g_l_y_f import Glyph
from hypothesis import given, settings
from hypothesis import strategies as st

from htrkit import UserError
from htrkit.imaging.constants import HEIGHT
from htrkit.synthesis.font_lists import list_starter_font_files
from htrkit.synthesis.font_validation import validate_font
from htrkit.synthesis.fonts import load_fonts
from htrkit.synthesis.line_renderer import sample_style

WORD_LISTS = st.lists(st.text(string.ascii_letters + "ÉÅçg,.'(", min_size=1, max_size=9), min_size=1, max_size=8)


@pytest.fixture(scope="module")
def fonts():
    return load_fonts(list_starter_font_files(), worker_count=1)[0]


def render_line(font, text, seed=0):
    random = Random(seed)
    return sample_style(font, random).render_line(text, "fr", random)


def count_connected_components(image):
    return cv2.connectedComponents(np.ascontiguousarray(image < 200).astype(np.uint8))[0] - 1


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(words=WORD_LISTS, seed=st.integers(0, 10**6))
def test_ink_never_reaches_the_edge(fonts, words, seed):
    image = render_line(fonts[seed % len(fonts)], " ".join(words), seed)
    assert image.shape[0] == HEIGHT
    assert image.min() < 200
    assert image[[0, -1]].min() == image[:, [0, -1]].min() == 255


def test_each_letter_and_diacritic_is_a_separate_component(write_modified_font):
    font = validate_font(write_modified_font(lambda *_: None))
    assert [count_connected_components(render_line(font, "o é i ü", seed)) for seed in range(20)] == [8] * 20


def test_styles_differ_in_size_and_weight(fonts):
    lines = [render_line(fonts[0], "minimum", seed) for seed in range(30)]
    widths, ink_densities = [line.shape[1] for line in lines], [(255 - line).mean() for line in lines]
    assert max(widths) > 1.3 * min(widths)
    assert max(ink_densities) > 1.5 * min(ink_densities)


def test_a_ligature_is_used_unless_it_is_blank(write_modified_font):
    def add_ligatures(font, cmap):
        font["glyf"][cmap["#"]] = Glyph()
        rules = f"sub {cmap['o']} {cmap['o']} by {cmap['ü']}; sub {cmap['i']} {cmap['i']} by {cmap['#']};"
        addOpenTypeFeaturesFromString(font, f"feature liga {{ {rules} }} liga;")

    font = validate_font(write_modified_font(add_ligatures))
    assert count_connected_components(render_line(font, "oo")) == 3
    assert count_connected_components(render_line(font, "o ii")) == 5


def test_missing_character_raises_instead_of_rendering_notdef(fonts):
    with pytest.raises(UserError, match="cannot render"):
        render_line(replace(fonts[0], charset="a字"), "a字")


def test_text_over_the_maximum_width_raises_instead_of_being_truncated(fonts):
    with pytest.raises(UserError, match="too long"):
        render_line(fonts[0], "mmm " * 400 + "m")

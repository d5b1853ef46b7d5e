import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htrkit.core.bidi import (
    compute_visual_indices,
    convert_to_logical_order,
    convert_to_visual_order,
    mirror_characters,
)


def transliterate(text):
    """Map A, B, C to Hebrew letters, X, Y to Arabic letters and ^ to a vowel point."""
    return text.translate(str.maketrans("ABCXY^", "\u05d0\u05d1\u05d2\u0628\u062a\u05b8"))


@pytest.mark.parametrize(
    ("logical", "visual"),
    [
        ("plain (text) 12", "plain (text) 12"),
        ("AB 1948 CA.", ".AC 1948 BA"),
        ("AB (C) 3.5%", "3.5% (C) BA"),
        ("AB^C", "CB^A"),
        ("one AB C two three.", "one C BA two three."),
        ("ibm AB CA", "AC BA ibm"),
        ("AB CA A unix (bsd)", "unix (bsd) A AC BA"),
        ("XY 1990-2000", "2000-1990 YX"),
        ("XY 50%", "%50 YX"),
        ("X\u200cY \u0661\u0662", "\u0661\u0662 YX\u200c"),
    ],
)
def test_orders_convert_in_both_directions(logical, visual):
    assert convert_to_visual_order(transliterate(logical)) == transliterate(visual)
    assert convert_to_logical_order(transliterate(visual)) == transliterate(logical)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text(transliterate("ABXY^ab12 .-()\n\u202e\u2067")) | st.text())
def test_visual_order_is_a_permutation_with_mirroring(text):
    indices = compute_visual_indices(text)
    assert sorted(indices) == list(range(len(text)))
    for index, character in zip(indices, convert_to_visual_order(text), strict=True):
        assert character in (text[index], mirror_characters(text[index]))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(["AB", "XY"]),
    st.lists(st.sampled_from(["W", "W,", "(W)", "«W W»", "W^W.", "12", "3.50", "7%", "14-18", "1/2", "(4)", "-"])),
)
def test_right_to_left_line_with_numbers_round_trips(word, tokens):
    text = transliterate(" ".join(["W", *tokens]).replace("W", word))
    assert convert_to_logical_order(convert_to_visual_order(text)) == text

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htrkit.document.geometry import create_box
from htrkit.document.page import TextLine, Word
from htrkit.document.word_boxes import compute_word_boxes
from htrkit.inference.alignment import align_best_path, align_text, find_word_slices
from htrkit.writers.html import format_word

CHARSET = "ab c"


def build_probabilities(path):
    """`path` has a character per frame, with "-" for the blank."""
    return np.eye(len(CHARSET) + 1, dtype=np.float32)[[(CHARSET + "-").index(symbol) for symbol in path]]


def align_path(probabilities):
    return align_best_path(probabilities, CHARSET, 4 * len(probabilities))


def test_words_span_their_frames_and_not_the_margins():
    spans, confidences = align_text("ab c", align_path(build_probabilities("----aa-b- ----c-----")))
    assert spans[0, 0] * 20 == pytest.approx(2.5) and spans[1, 1] * 20 == pytest.approx(10)
    assert spans[3] * 20 == pytest.approx([12, 17])
    assert confidences.tolist() == [1] * 4


def test_confidence_falls_for_a_rival_symbol_but_not_for_a_shifted_boundary():
    probabilities = build_probabilities("-a--b---a-")
    probabilities[2] = [0.4, 0, 0, 0, 0.6]  # "a" may last longer
    probabilities[5] = [0, 0, 0, 0.3, 0.7]  # a "c" may be missing
    probabilities[8] = [0.6, 0, 0, 0.4, 0]
    assert align_path(probabilities).confidences == pytest.approx([1, 0.7, 0.6])
    assert align_text("abc", align_path(probabilities))[1] == pytest.approx([1, 0.7, 0.4])


@given(st.text("abx ", min_size=1).map(str.split).filter(bool), st.text(CHARSET + "-", min_size=1))
def test_words_of_any_text_are_ordered_and_inside_the_line(words, path):
    text = " ".join(words)
    spans, confidences = align_text(text, align_path(build_probabilities(path)))
    edges = [0, *(edge for word in find_word_slices(text) for edge in (spans[word].min(), spans[word].max())), 1]
    assert (np.diff(edges) >= 0).all() and ((confidences >= 0) & (confidences <= 1)).all()


def test_boxes_follow_the_writing_direction():
    line = TextLine("l", None, create_box(10, 100, 30, 300), np.float32([[25, 300], [25, 100]]))
    (box,) = compute_word_boxes(line, np.float32([[0, 0.25]]), (400, 400))
    assert box == pytest.approx(np.float32([[10, 300], [10, 250], [30, 250], [30, 300]]))


def test_doubtful_characters_are_marked_with_their_combining_marks():
    word = Word("<q\u0303ue", create_box(0, 0, 1, 1), (0.9, 0.9, 0.2, 0.3, 0.9))
    assert format_word(word) == "&lt;<mark>q\u0303u</mark>e"


def test_right_to_left_words_are_located_from_the_right():
    alignment = align_best_path(build_probabilities("-c- -b-a-"), "אב ג", 36)
    spans, confidences = align_text("אב ג", alignment)
    assert spans[0, 0] > spans[1, 0] > spans[3, 1] and confidences.tolist() == [1] * 4

import string
import unicodedata
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from htrkit.data.line import SPLITS
from htrkit.text.line_sampler import LineSampler

PARAGRAPH = st.lists(st.sampled_from(["a", "be", "sea", "deed", "Yes."]), min_size=1, max_size=30).map(" ".join)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.lists(PARAGRAPH, min_size=1, max_size=12))
def test_lines_end_at_word_boundaries_and_splits_are_disjoint(paragraphs):
    sampler, random, charset = LineSampler.from_paragraphs(paragraphs), Random(0), set(string.printable)
    lines = [{sampler.sample_line(split, charset, random) for _ in range(4)} - {None} for split in SPLITS]
    assert len(set().union(*lines)) == sum(map(len, lines))
    for line in set().union(*lines):
        assert any(f" {line} " in f" {paragraph} " for paragraph in paragraphs)


def test_held_out_lines_share_no_words_with_training_lines():
    sampler, random = LineSampler.from_paragraphs([" ".join(f"w{index}" for index in range(5000))]), Random(0)
    words = [
        {word for _ in range(300) for word in sampler.sample_line(split, set("w 0123456789"), random).split()}
        for split in SPLITS
    ]
    assert len(set().union(*words)) == sum(map(len, words))


def test_text_without_spaces_is_never_split_before_a_combining_mark():
    sampler, random = LineSampler.from_paragraphs(["กี่ปีนี้" * 70]), Random(0)
    lines = [sampler.sample_span("train", random) for _ in range(200)]
    assert max(map(len, lines)) < 110
    assert all(unicodedata.category(line[0]) == "Lo" for line in lines)

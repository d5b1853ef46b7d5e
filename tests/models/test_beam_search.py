from collections import defaultdict
from itertools import groupby, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htrkit.models import beam_search
from htrkit.models.ngram_model import train_ngram_model

CHARSET = " ab"
corpora_strategy = st.lists(st.lists(st.text("ab ?", max_size=12), min_size=1, max_size=4), min_size=1, max_size=3)


def compute_log_probability(ngrams, symbols):
    state, total = ngrams.create_initial_states(1), 0.0
    for symbol in symbols:
        (score,), state = ngrams.advance_states(state, np.array([symbol]))
        total += score
    return total, state


@given(corpora_strategy, st.integers(1, 5), st.lists(st.integers(0, 3), max_size=6))
def test_next_symbol_probabilities_sum_to_one(texts, order, context):
    ngrams = train_ngram_model(texts, CHARSET, order)
    log_probs, _ = ngrams.advance_states(compute_log_probability(ngrams, context)[1].repeat(4, 0), np.arange(4))
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-5)


def test_mixture_favors_the_corpus_closest_to_the_held_out_text():
    ngrams = train_ngram_model([["abab abab"] * 9, ["aabb bbaa"] * 9], CHARSET, 3)
    assert ngrams.fit_mixture(["abab"]).mixture[0] > 0.9
    assert ngrams.fit_mixture(["bbaa aabb"]).mixture[1] > 0.9


@pytest.mark.parametrize("seed", range(8))
def test_unpruned_beam_search_equals_exhaustive_search(seed, monkeypatch):
    for limit in ("_BEAM_WIDTH", "_BEAM_THRESHOLD", "_SYMBOL_THRESHOLD"):
        monkeypatch.setattr(beam_search, limit, 1000)
    log_probs = np.log(np.random.default_rng(seed).dirichlet(np.ones(4), (5, 3))).astype(np.float32)
    ngrams, lengths = train_ngram_model([["abba ab bab"]], CHARSET, 3), np.array([5, 1, 4])
    for line, decoded in enumerate(beam_search.BeamSearch(ngrams, 0.7, 0.9).decode_paths(log_probs, lengths)):
        probabilities = defaultdict(float)
        for path in product(range(4), repeat=lengths[line]):
            text = tuple(symbol for symbol, _ in groupby(path) if symbol != 3)
            probabilities[text] += np.exp(log_probs[range(len(path)), line, path].sum())
        text_scores = {
            text: np.log(probability) + 0.7 * compute_log_probability(ngrams, [*text, 0])[0] + 0.9 * len(text)
            for text, probability in probabilities.items()
        }
        assert tuple(decoded) == max(text_scores, key=text_scores.get)

"""A character language model: a mixture of Kneser-Ney n-gram models, one per corpus, that share one trie.

The trie is a sorted array of keys `parent * symbol_count + symbol`, and a node is an index into it. A state holds the
node of each suffix of the current text, so one binary search advances any number of hypotheses at every order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from htrkit.core.array_types import Indices
from htrkit.core.bidi import convert_to_visual_order

Floats = NDArray[np.float32]

_DISCOUNTS = np.array([0.0, 0.8, 1.2, 1.5])  # for counts of 0, 1, 2, and 3 or more
_EM_ITERATIONS = 30


@dataclass(frozen=True)
class NgramModel:
    """The names of the array fields are tensor names in stored weights."""

    charset: str
    order: int
    keys: Indices  # [nodes]; the first is the root, and the last is a sentinel for every unseen n-gram
    shares: Floats  # [nodes, corpora]: the discounted probability of a node, given its parent
    backoffs: Floats  # [nodes, corpora]: the interpolation weight of the next lower order
    mixture: Floats  # [corpora]

    @property
    def boundary_symbol(self) -> int:
        """The symbol before and after a line: the space, since most lines break between words."""
        return int(_encode_symbols(self.charset, " ")[0])

    def create_initial_states(self, count: int) -> Indices:
        """Return states [count, order] for the start of a line."""
        states = np.full((count, self.order), len(self.keys) - 1)
        states[:, 0] = 0
        return self.advance_states(states, np.full(count, self.boundary_symbol))[1]

    def advance_states(self, states: Indices, symbols: Indices) -> tuple[Floats, Indices]:
        """Return each symbol's log probability given its state, and the next states."""
        children = self._find_children(states, symbols[:, None])
        next_states = np.concatenate([states[:, :1], children[:, :-1]], axis=1)
        return np.log(self._compute_corpus_probabilities(states, children) @ self.mixture), next_states

    def fit_mixture(self, texts: Sequence[str]) -> "NgramModel":
        """Return a copy whose mixture maximizes the likelihood of `texts`, which must be held out of every corpus."""
        symbols = _encode_symbols(self.charset, _join_lines(texts))
        nodes = np.full((len(symbols) + 1, self.order + 1), len(self.keys) - 1)
        nodes[:, 0] = 0
        for length in range(self.order):
            nodes[1:, length + 1] = self._find_children(nodes[:-1, length], symbols)
        probabilities, mixture = self._compute_corpus_probabilities(nodes[:-1, :-1], nodes[1:, 1:]), self.mixture
        for _ in range(_EM_ITERATIONS):
            mixture = (probabilities * mixture / (probabilities @ mixture)[:, None]).mean(0)
        return replace(self, mixture=mixture)

    def _find_children(self, nodes: Indices, symbols: Indices) -> Indices:
        query_keys = nodes * (len(self.charset) + 1) + symbols
        indices = np.searchsorted(self.keys, query_keys)
        return np.where(self.keys[indices] == query_keys, indices, len(self.keys) - 1)

    def _compute_corpus_probabilities(self, states: Indices, children: Indices) -> Floats:
        """Return [states, corpora], interpolated from the uniform distribution up to the highest order."""
        probabilities = np.full((len(states), len(self.mixture)), 1 / (len(self.charset) + 1), np.float32)
        for discounted, backoff in zip(self.shares.take(children.T, 0), self.backoffs.take(states.T, 0), strict=True):
            probabilities = discounted + backoff * probabilities
        return probabilities


def train_ngram_model(corpora: Sequence[Sequence[str]], charset: str, order: int) -> NgramModel:
    """Estimate a model with uniform mixture weights. Each corpus is a list of lines."""
    encoded_corpora = [_encode_symbols(charset, _join_lines(corpus)) for corpus in corpora]
    corpus_count, symbol_count = len(corpora), len(charset) + 1
    symbols = np.concatenate(encoded_corpora)
    corpus_indices = np.repeat(np.arange(corpus_count), list(map(len, encoded_corpora)))
    keys, counts = [np.array([-1])], [np.zeros((1, corpus_count), np.int64)]
    context_nodes = np.zeros(len(symbols), np.int64)  # the node of the n-gram that ends just before each position
    suffix_indices = context_nodes[:0]
    for length in range(order):
        level_keys, first_positions, key_indices = np.unique(
            context_nodes * symbol_count + symbols, return_index=True, return_inverse=True
        )
        level_counts = np.bincount(
            key_indices * corpus_count + corpus_indices, minlength=len(level_keys) * corpus_count
        ).reshape(-1, corpus_count)
        if length:  # lower orders use continuation counts: the number of distinct preceding symbols
            counts[-1] = np.stack(
                [np.bincount(suffix_indices[first_positions], column > 0, len(keys[-1])) for column in level_counts.T],
                1,
            )
        context_nodes, suffix_indices = np.roll(key_indices + sum(map(len, keys)), 1), key_indices
        keys.append(level_keys)
        counts.append(level_counts)
    node_counts, parents = np.concatenate(counts[1:]).astype(np.int64), np.concatenate(keys[1:]) // symbol_count
    discounts = _DISCOUNTS[node_counts.clip(max=3)]
    count_totals, discount_totals = (
        np.stack([np.bincount(parents, column, len(node_counts) + 2) for column in values.T], 1)
        for values in (node_counts, discounts)
    )
    discounted = np.pad((node_counts - discounts) / count_totals[parents].clip(min=1), ((1, 1), (0, 0)))
    backoffs = np.where(count_totals > 0, discount_totals / count_totals.clip(min=1), 1)
    return NgramModel(
        charset,
        order,
        np.concatenate([*keys, [np.iinfo(np.int64).max]]),
        discounted.astype(np.float32),
        backoffs.astype(np.float32),
        np.full(corpus_count, 1 / corpus_count, np.float32),
    )


def _join_lines(lines: Sequence[str]) -> str:
    """Join `lines` in visual order, in which the beam search extends its hypotheses."""
    return " ".join(["", *map(convert_to_visual_order, lines), ""])


def _encode_symbols(charset: str, text: str) -> Indices:
    """Map each character to its index in `charset`, and unknown characters to `len(charset)`."""
    lookup_table = np.full(0x110000, len(charset), np.int32)
    lookup_table[list(map(ord, charset))] = np.arange(len(charset))
    return lookup_table[np.frombuffer(text.encode("utf-32-le"), np.uint32)].astype(np.int64)

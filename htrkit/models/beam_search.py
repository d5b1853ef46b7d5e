"""CTC beam search with a character language model, vectorized over the hypotheses of all lines."""

from dataclasses import dataclass

import numpy as np

from htrkit.core.array_types import Indices
from htrkit.models.ngram_model import Floats, NgramModel

_BEAM_WIDTH = 12  # hypotheses per line
_BEAM_THRESHOLD = 7.0  # nats; prunes hypotheses this far below the best of their line
_SYMBOL_THRESHOLD = 6.0  # nats; prunes symbols this far below the best of their frame
_MAX_CANDIDATES = 8  # symbols per frame
_HASH_MULTIPLIER = np.int64(0x2545F4914F6CDD1D)


@dataclass(frozen=True)
class BeamSearch:
    ngrams: NgramModel
    weight: float  # multiplies the language model's log probability
    bonus: float  # insertion bonus per character, which offsets the language model's bias toward short texts

    def decode_paths(self, log_probs: Floats, lengths: Indices) -> list[Indices]:
        """Return each line's best symbol sequence, given `log_probs` [frames, lines, symbols + 1]."""
        blank, line_count = log_probs.shape[2] - 1, len(lengths)
        # Each of these arrays has one element per hypothesis.
        line, score = np.arange(line_count), np.zeros(line_count, np.float32)
        text_hash, last_symbol = line * _HASH_MULTIPLIER, np.full(line_count, blank)
        state = self.ngrams.create_initial_states(line_count)
        backpointers = []
        step_offsets, symbols, symbol_scores = _select_candidates(log_probs, lengths)
        for offsets in step_offsets:
            candidate_counts = np.diff(offsets)[line]
            parent = np.repeat(np.arange(len(line)), candidate_counts)
            candidate = (
                np.arange(len(parent)) + (offsets[line] - np.cumsum(candidate_counts) + candidate_counts)[parent]
            )
            emits = (symbols[candidate] != blank) & (symbols[candidate] != last_symbol[parent])
            line, last_symbol, state = line[parent], symbols[candidate], state[parent]
            score = score[parent] + symbol_scores[candidate]
            text_hash = np.where(emits, (text_hash[parent] + last_symbol + 1) * _HASH_MULTIPLIER, text_hash[parent])
            text_hash ^= emits * ((text_hash >> 32) & 0xFFFFFFFF)
            language_score, state[emits] = self.ngrams.advance_states(state[emits], last_symbol[emits])
            score[emits] += self.weight * language_score + self.bonus

            selected, score = _merge_and_prune(line, text_hash * 2 + (last_symbol == blank), score)
            line, text_hash = line[selected], text_hash[selected]
            last_symbol, state = last_symbol[selected], state[selected]
            backpointers.append((parent[selected], np.where(emits[selected], last_symbol, blank)))

        score += self.weight * self.ngrams.advance_states(state, np.full(len(line), self.ngrams.boundary_symbol))[0]
        best_indices = np.lexsort((-score, line))[np.searchsorted(line, np.arange(line_count))]
        reversed_symbols = []
        for parent, emitted in reversed(backpointers):
            reversed_symbols.append(emitted[best_indices])
            best_indices = parent[best_indices]
        return [path[path != blank] for path in np.stack(reversed_symbols[::-1], 1)]


def _select_candidates(log_probs: Floats, lengths: Indices) -> tuple[list[Indices], Indices, Floats]:
    """Return each step's offsets [lines + 1] into the candidates, the candidate symbols and their log probabilities.

    Every line is padded with at least one blank frame, which merges the blank and non-blank endings of each text.
    """
    log_probs = np.concatenate([log_probs, log_probs[:1]])
    frame_count, line_count, symbol_count = log_probs.shape
    log_probs[np.arange(frame_count)[:, None] >= lengths] = np.append(np.full(symbol_count - 1, -np.inf), 0)
    is_candidate = log_probs >= log_probs.max(2, keepdims=True) - _SYMBOL_THRESHOLD
    # A frame that repeats the previous frame's single candidate changes no hypothesis, so its line skips it.
    single_candidate = np.where(np.count_nonzero(is_candidate, axis=2) == 1, is_candidate.argmax(2), -1)
    is_redundant = (single_candidate >= 0) & (np.diff(single_candidate, axis=0, prepend=-1) == 0)
    step_counts = frame_count - is_redundant.sum(0)
    frames = np.argsort(is_redundant, axis=0, kind="stable")[: step_counts.max()]
    frames[np.arange(len(frames))[:, None] >= step_counts] = frame_count - 1

    # A group is one (step, line) pair, as a flat index into `frames`.
    groups, symbols = np.divmod(np.flatnonzero(is_candidate[frames, np.arange(line_count)]), symbol_count)
    scores = log_probs[frames.ravel()[groups], groups % line_count, symbols]
    selected = np.lexsort((-scores, groups))[np.arange(len(groups)) - np.searchsorted(groups, groups) < _MAX_CANDIDATES]
    offsets = np.searchsorted(groups[selected], np.arange(frames.size + 1))
    step_offsets = [offsets[start : start + line_count + 1] for start in range(0, frames.size, line_count)]
    return step_offsets, symbols[selected], scores[selected]


def _merge_and_prune(line: Indices, merge_key: Indices, score: Floats) -> tuple[Indices, Floats]:
    """Sum the hypotheses that share a `merge_key`. Return the indices and scores of each line's best, sorted."""
    order = np.argsort(merge_key)
    group_starts = np.flatnonzero(np.append(True, np.diff(merge_key[order]) != 0))
    indices, totals = order[group_starts], np.logaddexp.reduceat(score[order], group_starts)
    order = np.lexsort((-totals, line[indices]))
    indices, totals = indices[order], totals[order]
    best_index = np.searchsorted(line[indices], line[indices])
    selected = (np.arange(len(indices)) - best_index < _BEAM_WIDTH) & (totals > totals[best_index] - _BEAM_THRESHOLD)
    return indices[selected], totals[selected]

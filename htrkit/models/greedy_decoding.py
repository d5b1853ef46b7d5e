"""Batched greedy decoding. Finished lines are removed from the batch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

DecodedSequence = tuple[list[int], float]  # tokens without the end token, and the log probability including it


def decode_greedily(
    logits: Tensor,
    compute_next_logits: Callable[[Tensor], Tensor],
    reorder_cache: Callable[[Tensor], None],
    end_token: int,
    max_lengths: list[int],
) -> list[DecodedSequence]:
    """Decode from `logits` [lines, vocabulary] until each line emits `end_token` or has `max_lengths` tokens.

    `compute_next_logits` receives the latest token of each active line. `reorder_cache` receives the batch indices
    of the lines that remain active, in their new order.
    """
    sequences: list[list[int]] = [[] for _ in max_lengths]
    scores, active_lines = [0.0] * len(max_lengths), list(range(len(max_lengths)))
    while True:
        log_probs, tokens = logits.float().log_softmax(1).max(1)
        is_active = []
        for line, token, log_prob in zip(active_lines, tokens.tolist(), log_probs.tolist(), strict=True):
            scores[line] += log_prob
            sequences[line] += [token] * (token != end_token)
            is_active.append(token != end_token and len(sequences[line]) < max_lengths[line])
            if len(sequences[line]) == max_lengths[line]:
                scores[line] = -math.inf  # a repetition loop has high token probabilities, but is wrong
        if not (active_count := sum(is_active)):
            return list(zip(sequences, scores, strict=True))
        if active_count < len(active_lines):
            # Swap-remove: trailing lines replace the finished ones, so that no other cache entry is copied.
            trailing_indices = (index for index in range(active_count, len(active_lines)) if is_active[index])
            order = [index if is_active[index] else next(trailing_indices) for index in range(active_count)]
            active_lines, indices = [active_lines[index] for index in order], torch.tensor(order, device=tokens.device)
            tokens = tokens[indices]
            reorder_cache(indices)
        logits = compute_next_logits(tokens)

"""The Triton kernels of `ctc_loss`.

`lattice` [directions, max_length, target_count] holds the log forward variable (direction 0) and the log backward
variable (direction 1) of each frame and target symbol. Both include the frame's own emission, so the backward
recursion is the forward recursion on the reversed line. Blank states are not stored: a frame's posteriors sum to 1.

The variables reach magnitudes in the thousands, where fp32 would leave errors of 1e-3 in the gradient. They are
therefore fp64, while exponentials and logarithms, which apply only to differences, are fp32.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels.tile_ops import compute_dot, get_block_indices, load_fp32, load_line_bounds, store_rounded

LOG_ZERO = tl.constexpr(-1e30)  # finite, so that the difference of two unreachable states is not NaN

_UNSPECIALIZED_PARAMETERS = ["max_length", "target_count", "class_count"]


@triton.jit(do_not_specialize=["row_count", "class_count"])
def logsumexp_kernel(logits_ptr, logsumexp_ptr, row_count, class_count, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    rows = get_block_indices(tl.program_id(0), BLOCK_M)
    maximum = tl.full((BLOCK_M,), LOG_ZERO, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, class_count, BLOCK_N):
        classes = start + tl.arange(0, BLOCK_N)[None, :]
        mask = (rows[:, None] < row_count) & (classes < class_count)
        logits = tl.where(mask, load_fp32(logits_ptr + rows[:, None] * class_count + classes, mask), LOG_ZERO)
        new_maximum = tl.maximum(maximum, tl.max(logits, 1))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(logits - new_maximum[:, None]), 1)
        maximum = new_maximum
    tl.store(logsumexp_ptr + rows, maximum + tl.log(total), mask=rows < row_count)


@triton.jit
def _load_log_probs(logit_ptrs, logsumexp, mask):
    log_probs = load_fp32(logit_ptrs, mask) - logsumexp
    return tl.where(log_probs < LOG_ZERO, LOG_ZERO, log_probs).to(tl.float64)  # unlike tl.maximum, keeps NaN


@triton.jit
def _add_in_log_space(a, b):
    difference = (a - b).to(tl.float32)
    return tl.where(difference > 0, a, b) + tl.log(1 + tl.exp(-tl.abs(difference))).to(tl.float64)


@triton.jit(do_not_specialize=["line_count", "direction_count", *_UNSPECIALIZED_PARAMETERS])
def ctc_lattice_kernel(
    logits_ptr,
    offsets_ptr,
    targets_ptr,
    target_offsets_ptr,
    logsumexp_ptr,
    lattice_ptr,
    log_likelihoods_ptr,
    losses_ptr,
    line_count,
    direction_count,
    max_length,
    target_count,
    class_count,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Run the recursion for BLOCK_M (direction, line) pairs, in blocks of BLOCK_N symbols.

    Lane i holds the states of symbol i and of the blank before it. It reads the state of symbol i - 1, which another
    thread of this program wrote, from `lattice`.
    """
    sequences = get_block_indices(tl.program_id(0), BLOCK_M)[:, None]
    lines, directions = sequences % line_count, sequences // line_count
    is_reversed, is_sequence = directions > 0, directions < direction_count
    first_row, frame_count = load_line_bounds(offsets_ptr, lines)
    first_target, symbol_count = load_line_bounds(target_offsets_ptr, lines)
    frame_count = tl.where(is_sequence, tl.minimum(frame_count, max_length), 0)
    stride = tl.where(is_reversed, -1, 1)
    first_frame = tl.where(is_reversed, frame_count - 1, 0)
    first_target += tl.where(is_reversed, symbol_count - 1, 0)
    max_frame_count = tl.max(frame_count)

    for start in range(0, tl.max(symbol_count) + 1, BLOCK_N):
        lanes = start + tl.arange(0, BLOCK_N)[None, :]
        columns = first_target + stride * lanes
        has_symbol, has_previous = lanes < symbol_count, (lanes > 0) & (lanes <= symbol_count)
        symbols = tl.load(targets_ptr + columns, mask=has_symbol, other=0)
        is_repeat = symbols == tl.load(targets_ptr + columns - stride, mask=has_previous, other=0)
        symbols = tl.minimum(tl.maximum(symbols, 0), class_count - 1)  # an invalid target must not read out of bounds
        symbol_state = tl.full((BLOCK_M, BLOCK_N), LOG_ZERO, tl.float64)
        # The log probability of the paths that can enter the blank state in the next frame.
        blank_inflow = tl.where(lanes == 0, 0.0, symbol_state)
        blank_state = blank_inflow
        for step in range(0, max_frame_count):
            is_active = step < frame_count
            frames = first_frame + stride * step
            logsumexp = load_fp32(logsumexp_ptr + first_row + frames, is_active)
            row_ptrs = logits_ptr + (first_row + frames) * class_count
            symbol_log_probs = _load_log_probs(row_ptrs + symbols, logsumexp, is_active & has_symbol)
            blank_log_probs = _load_log_probs(row_ptrs + class_count - 1, logsumexp, is_active)
            symbol_inflow = _add_in_log_space(symbol_state, tl.where(is_repeat, blank_state, blank_inflow))
            symbol_state, blank_state = symbol_inflow + symbol_log_probs, blank_inflow + blank_log_probs
            state_ptrs = lattice_ptr + (directions * max_length + frames) * target_count + columns
            tl.store(state_ptrs, symbol_state, mask=is_active & has_symbol)
            tl.debug_barrier()  # orders the store before the neighboring lane's load
            previous_state = tl.load(state_ptrs - stride, mask=is_active & has_previous, other=LOG_ZERO)
            blank_inflow = tl.where(is_active, _add_in_log_space(blank_state, previous_state), blank_inflow)

        # After the last frame, the inflow of the last blank is the sum over both final states.
        is_final = (lanes == symbol_count) & (directions == 0)
        output_indices = tl.broadcast_to(lines, (BLOCK_M, BLOCK_N))
        tl.store(log_likelihoods_ptr + output_indices, blank_inflow, mask=is_final)
        losses = tl.where(blank_inflow < LOG_ZERO / 2, 0.0, -blank_inflow).to(tl.float32)
        tl.store(losses_ptr + output_indices, losses, mask=is_final)


@triton.jit(do_not_specialize=["losses_grad_stride", *_UNSPECIALIZED_PARAMETERS])
def ctc_grad_kernel(
    logits_ptr,
    offsets_ptr,
    targets_ptr,
    target_offsets_ptr,
    logsumexp_ptr,
    lattice_ptr,
    log_likelihoods_ptr,
    losses_grad_ptr,
    logits_grad_ptr,
    losses_grad_stride,
    max_length,
    target_count,
    class_count,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Store softmax - posterior for BLOCK_M frames and BLOCK_N classes. The grid is (lines, frames, classes)."""
    line = tl.program_id(0)
    first_row, frame_count = load_line_bounds(offsets_ptr, line)
    log_likelihood = tl.load(log_likelihoods_ptr + line)
    if (tl.program_id(1) * BLOCK_M >= frame_count) | (log_likelihood < LOG_ZERO / 2):
        return
    first_target, symbol_count = load_line_bounds(target_offsets_ptr, line)
    frames = get_block_indices(tl.program_id(1), BLOCK_M)[:, None]
    frame_mask = frames < tl.minimum(frame_count, max_length)
    classes = tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row_offsets = (first_row + frames) * class_count
    logsumexp = load_fp32(logsumexp_ptr + first_row + frames, frame_mask)

    # Each symbol's posterior is added to its class and subtracted from the blank. A matmul needs no atomics for that.
    is_blank = (classes == class_count - 1).to(tl.float32)
    posteriors = tl.zeros((BLOCK_M, BLOCK_N), tl.float32) + is_blank
    for start in range(0, symbol_count, BLOCK_K):
        lanes = start + tl.arange(0, BLOCK_K)
        symbols = tl.load(targets_ptr + first_target + lanes, mask=lanes < symbol_count, other=0)
        symbols = tl.minimum(tl.maximum(symbols, 0), class_count - 1).to(tl.int32)
        mask = frame_mask & (lanes < symbol_count)[None, :]
        column_ptrs = lattice_ptr + first_target + lanes[None, :]
        forward_state = tl.load(column_ptrs + frames * target_count, mask=mask, other=LOG_ZERO)
        backward_state = tl.load(column_ptrs + (frames + max_length) * target_count, mask=mask, other=LOG_ZERO)
        log_probs = _load_log_probs(logits_ptr + row_offsets + symbols[None, :], logsumexp, mask)
        symbol_posteriors = tl.exp((forward_state + backward_state - log_probs - log_likelihood).to(tl.float32))
        posteriors = compute_dot(symbol_posteriors, (symbols[:, None] == classes).to(tl.float32) - is_blank, posteriors)

    output_mask = frame_mask & (classes < class_count)
    softmax = tl.exp(load_fp32(logits_ptr + row_offsets + classes, output_mask) - logsumexp)
    loss_grad = tl.load(losses_grad_ptr + line * losses_grad_stride)
    store_rounded(logits_grad_ptr + row_offsets + classes, (softmax - posteriors) * loss_grad, output_mask)

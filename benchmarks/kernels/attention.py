"""Every baseline includes QK-norm and RoPE. Padding, masks and RoPE tables are built outside the timed region."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pad_sequence

from benchmarks.kernels.case import BenchmarkCase, Implementation, MinimumCost, ProblemSize
from htrkit_kernels.attention import get_rope_table
from htrkit_kernels.constants import NORM_EPSILON
from htrkit_kernels.sample_inputs import make_attention_inputs


def encode_qkv(qkv, gains, rope_table):
    """Map `qkv` [lines, length, 3, heads, head_dim] to q, k and v, each [lines, heads, length, head_dim]."""
    q, k, v = qkv.unbind(2)
    cosine, sine = rope_table[:, :, None].unbind(-1)

    def apply_norm_and_rope(x, gain):
        even, odd = F.layer_norm(x.float(), gain.shape, gain, None, NORM_EPSILON).unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack((even * cosine - odd * sine, even * sine + odd * cosine), -1).flatten(-2).to(v.dtype)

    return [x.transpose(1, 2) for x in (apply_norm_and_rope(q, gains[0]), apply_norm_and_rope(k, gains[1]), v)]


def compute_eager(qkv, gains, rope_table, attention_mask):
    q, k, v = encode_qkv(qkv, gains, rope_table)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    scores = scores if attention_mask is None else scores.masked_fill(~attention_mask, -1e4)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def compute_sdpa(qkv, gains, rope_table, attention_mask):
    output = F.scaled_dot_product_attention(*encode_qkv(qkv, gains, rope_table), attention_mask)
    return output.transpose(1, 2).flatten(2)


def compute_flex(qkv, gains, rope_table, block_mask):
    return flex_attention(*encode_qkv(qkv, gains, rope_table), block_mask=block_mask).transpose(1, 2).flatten(2)


def convert_to_padded(qkv, gains, packing, window, causal, rope_base):
    """For lines of equal length and no window the mask is None, which lets SDPA use its fastest backend."""
    lengths = packing.lengths.tolist()
    rope_table = get_rope_table(packing, qkv.shape[-1], rope_base, torch.float32)
    qkv, rope_table = (pad_sequence(x.detach().split(lengths), batch_first=True) for x in (qkv, rope_table))
    positions = torch.arange(packing.longest, device=qkv.device)
    attention_mask = (positions < packing.lengths[:, None])[:, None, None]
    if window:
        attention_mask = attention_mask & ((positions[:, None] - positions).abs() <= window)
    return qkv.requires_grad_(), gains, rope_table, None if attention_mask.all() else attention_mask


def convert_to_packed(qkv, gains, packing, window, causal, rope_base):
    line_indices = packing.line

    def is_attended(batch_index, head_index, query_index, key_index):
        is_same_line = line_indices[query_index] == line_indices[key_index]
        return is_same_line & ((query_index - key_index).abs() <= window) if window else is_same_line

    block_mask = create_block_mask(is_attended, None, None, packing.rows, packing.rows, device=qkv.device)
    rope_table = get_rope_table(packing, qkv.shape[-1], rope_base, torch.float32)
    return qkv.detach()[None].requires_grad_(), gains, rope_table[None], block_mask


BASELINES = (
    Implementation("eager", compute_eager, convert_inputs=convert_to_padded),
    Implementation("sdpa", compute_sdpa, convert_inputs=convert_to_padded),
    Implementation("compile sdpa", compute_sdpa, is_compiled=True, convert_inputs=convert_to_padded),
    Implementation("compile flex", compute_flex, is_compiled=True, convert_inputs=convert_to_packed),
)


def generate_cases(size: ProblemSize) -> Iterator[BenchmarkCase]:
    ragged_lengths = [256 - index * 37 % 161 for index in range(size.line_count)]  # on average two thirds of 256
    variants = {
        "canvas": ([256] * size.line_count, 0),
        "ragged": (ragged_lengths, 0),
        "visible quarter": ([64] * size.line_count, 0),
        "window 64": ([size.row_count // 2] * 2, 64),
    }
    for name, (lengths, window) in variants.items():
        inputs = make_attention_inputs(size.dtype, lengths, size.width // 64, 64, window)
        score_count = sum(
            length * (2 * window + 1) - window * (window + 1) if window else length * length for length in lengths
        )
        output_bytes, flops = inputs[0].nbytes / 3, 4 * score_count * size.width
        costs = MinimumCost(4 * output_bytes, flops), MinimumCost(8 * output_bytes, 2.5 * flops)
        yield BenchmarkCase(f"{name}, {sum(lengths)} × {size.width}", inputs, BASELINES, *costs)

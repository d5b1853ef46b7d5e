"""Attention within each line of a packed batch, with fused QK-norm and RoPE and one output frame per strip."""

import torch
import torch.nn.functional as F
from torch import Tensor

from htrkit_kernels import attention_padding
from htrkit_kernels.attention_op import MAX_LINE_COUNT, SUPPORTED_HEAD_DIMS, launch_forward
from htrkit_kernels.constants import NORM_EPSILON
from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.packing import Packing


def attention(
    qkv: Tensor, gains: Tensor, packing: Packing, window: int = 0, causal: bool = False, rope_base: float = 10_000.0
) -> Tensor:
    """Map `qkv` [T, 3, heads, head_dim] to [T, heads * head_dim]. Padding rows have zero output and zero gradient.

    Queries and keys pass through a LayerNorm over head_dim with weights `gains` [2, head_dim] and no bias; then
    channels (2i, 2i + 1) are rotated by position * rope_base^(-2i / head_dim). If `window` is nonzero, a row
    attends only to positions within ± `window`.
    """
    use_kernel = should_use_kernel("attention", qkv, _get_unsupported_reason(qkv, packing))
    return (compute_fused if use_kernel else compute_reference)(qkv, gains, packing, window, causal, rope_base)


def _get_unsupported_reason(qkv: Tensor, packing: Packing) -> str | None:
    _, _, head_count, head_dim = qkv.shape
    if head_dim not in SUPPORTED_HEAD_DIMS:
        return f"heads of {head_dim} channels"
    if packing.lines > MAX_LINE_COUNT or packing.longest * 3 * head_count * head_dim >= 2**31:
        return f"{packing.lines} lines of up to {packing.longest} rows"
    return None


def get_rope_table(packing: Packing, head_dim: int, rope_base: float, dtype: torch.dtype) -> Tensor:
    """Return the cosine and sine for each channel pair, [rows, head_dim / 2, 2], cached on `packing`."""
    cache_key = ("rope_table", head_dim, rope_base, dtype)
    if cache_key not in packing.cache:
        even_channels = torch.arange(0, head_dim, 2, device=packing.positions.device, dtype=dtype)
        frequencies = rope_base ** (even_channels / -head_dim)
        angles = packing.positions[:, None] * frequencies
        packing.cache[cache_key] = torch.stack((angles.cos(), angles.sin()), -1)
    return packing.cache[cache_key]


def encode_heads(heads: Tensor, gain: Tensor, rotation: Tensor) -> Tensor:
    """Apply QK-norm and RoPE to `heads` [..., head_dim]. `rotation` is complex, [..., head_dim / 2]."""
    normalized = F.layer_norm(heads.to(rotation.dtype.to_real()), gain.shape, gain, None, NORM_EPSILON)
    rotated = torch.view_as_complex(normalized.unflatten(-1, (-1, 2))) * rotation
    return torch.view_as_real(rotated).flatten(-2).to(heads.dtype)


def compute_fused(qkv: Tensor, gains: Tensor, packing: Packing, window: int, causal: bool, rope_base: float) -> Tensor:
    rope_table = get_rope_table(packing, qkv.shape[3], rope_base, torch.float32)
    tensors = (tensor.contiguous() for tensor in (qkv, gains, rope_table, packing.offsets, packing.positions))
    return launch_forward(*tensors, packing.longest, window, causal)[0]


def compute_reference(
    qkv: Tensor, gains: Tensor, packing: Packing, window: int, causal: bool, rope_base: float
) -> Tensor:
    row_count, _, head_count, head_dim = qkv.shape
    cache_key = (head_count, head_dim, window, causal, rope_base, qkv.dtype)
    if cache_key not in packing.cache:
        layout = attention_padding.build_padded_layout(packing, head_count, window)
        rope_table = get_rope_table(packing, head_dim, rope_base, torch.promote_types(qkv.dtype, torch.float32))
        rotation = torch.view_as_complex(rope_table).index_select(0, layout.slot_to_row)
        packing.cache[cache_key] = layout, rotation, layout.build_attention_biases(window, causal, qkv.dtype)
    layout, rotation, biases = packing.cache[cache_key]

    q, k, v = layout.pad_qkv(qkv)
    q, k = encode_heads(q, gains[0] * head_dim**-0.5, rotation), encode_heads(k, gains[1], rotation)
    buckets = layout.split_queries(q), layout.split_keys(k), layout.split_keys(v)
    outputs = []
    for bias, q, k, v in zip(biases, *buckets, strict=True):
        if attention_padding.is_cpu(qkv.device):  # on a CPU, scaled_dot_product_attention is 4x slower in bf16
            output = torch.baddbmm(bias, q, k.mT).softmax(-1) @ v
        else:
            output = F.scaled_dot_product_attention(q[None], k[None], v[None], bias[None], scale=1.0)
        outputs.append(output.reshape(-1, head_dim))
    return layout.unpad_outputs(outputs).view(row_count, head_count * head_dim)

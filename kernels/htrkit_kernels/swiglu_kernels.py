"""The Triton kernel of `swiglu`."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels.tile_ops import get_block_indices, load_fp32, store_rounded


@triton.jit(do_not_specialize=["row_count"])
def swiglu_kernel(
    hidden_ptr, activation_grad_ptr, output_ptr, row_count, WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    """Store the activation if `activation_grad_ptr` is None, and otherwise the gradient of `hidden`."""
    offsets = get_block_indices(tl.program_id(0), BLOCK_SIZE)
    mask = offsets < tl.cast(row_count, tl.int64) * WIDTH
    gate_offsets = offsets + offsets // WIDTH * WIDTH
    gate = load_fp32(hidden_ptr + gate_offsets, mask)
    value = load_fp32(hidden_ptr + gate_offsets + WIDTH, mask)
    gate_sigmoid = tl.sigmoid(gate)
    if activation_grad_ptr is None:
        store_rounded(output_ptr + offsets, gate * gate_sigmoid * value, mask)
    else:
        scaled_grad = load_fp32(activation_grad_ptr + offsets, mask) * gate_sigmoid
        store_rounded(output_ptr + gate_offsets, scaled_grad * value * (1 + gate * (1 - gate_sigmoid)), mask)
        store_rounded(output_ptr + gate_offsets + WIDTH, scaled_grad * gate, mask)

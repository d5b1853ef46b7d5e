"""Triton device functions shared by the kernels. All arithmetic is fp32: the interpreter has no bf16 arithmetic."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from htrkit_kernels import constants

IS_INTERPRETED = tl.constexpr(False)  # `launcher` overrides this during an interpreted launch
NORM_EPSILON = tl.constexpr(constants.NORM_EPSILON)


@triton.jit
def get_block_indices(block_index, BLOCK_SIZE: tl.constexpr):
    """Return the int64 element indices of block `block_index`."""
    return block_index.to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)


@triton.jit
def make_vectorized_range(SIZE: tl.constexpr, VECTOR_SIZE: tl.constexpr):
    """Return arange(0, SIZE) with VECTOR_SIZE elements per thread for every dtype, which avoids layout conversions."""
    return tl.multiple_of(tl.max_contiguous(tl.arange(0, SIZE), min(VECTOR_SIZE, SIZE)), VECTOR_SIZE)


@triton.jit
def load_fp32(pointers, mask):
    return tl.load(pointers, mask=mask, other=0).to(tl.float32)


@triton.jit
def load_line_bounds(offsets_ptr, line):
    """Return the first row (int64) and the row count (int32) of `line`, from `Packing.offsets`."""
    first_row = tl.load(offsets_ptr + line)
    return first_row.to(tl.int64), (tl.load(offsets_ptr + line + 1) - first_row).to(tl.int32)


@triton.jit
def cast_to_pointer_dtype(x, pointer):
    """Round fp32 `x` to the element dtype of `pointer`."""
    if IS_INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:  # the interpreter truncates; a GPU rounds to even
        bits = x.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(pointer.dtype.element_ty)


@triton.jit
def store_rounded(pointers, x, mask):
    tl.store(pointers, cast_to_pointer_dtype(x, pointers), mask=mask)


@triton.jit
def compute_dot(a, b, accumulator):
    """Return `a @ b + accumulator`; `accumulator` may be None. fp32 operands use IEEE precision, not TF32."""
    if IS_INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def normalize_rows(x, mask, WIDTH: tl.constexpr):
    """Return `x` with zero mean and unit variance per row, and 1 / std. `x` must be zero where `mask` is false."""
    centered = tl.where(mask, x - tl.sum(x, 1)[:, None] * (1.0 / WIDTH), 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) * (1.0 / WIDTH) + NORM_EPSILON)[:, None]
    return centered * inverse_std, inverse_std


@triton.jit
def normalize_rows_backward(grad, normalized, inverse_std, WIDTH: tl.constexpr):
    """Backpropagate `grad` through `normalized, inverse_std = normalize_rows(x)`."""
    projection = tl.sum(grad, 1)[:, None] + normalized * tl.sum(grad * normalized, 1)[:, None]
    return (grad - projection * (1.0 / WIDTH)) * inverse_std

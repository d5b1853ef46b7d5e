"""Cross-compile the ops' kernel launches for several GPU architectures. HTRKIT_ALL_SHAPES=1 runs the full sweep."""

import os
import re
import subprocess
from dataclasses import dataclass
from itertools import product

import pytest
import torch

from htrkit_kernels import launcher
from htrkit_kernels.sample_inputs import INPUT_FACTORIES, copy_inputs, make_residual_norm_inputs
from htrkit_kernels.validation import get_op_module, run_forward_backward

triton = pytest.importorskip("triton")

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 120: 99}  # per program, by architecture
BF16, FP32 = torch.bfloat16, torch.float32
WIDTHS = (64, 96, 128, 192, 256, 384, 768, 1024)
BOOLEANS = (False, True)
IMAGE_OPS = ("add_background", "normalize_contrast", "augment", "random_mask")

# Kernels are not specialized on the row, line or head count, so small values suffice.
DEFAULT_CASES = [
    ("strip_embed", BF16, {"row_count": 9, "width": 768, "has_index": True}),
    ("strip_embed", FP32, {"row_count": 9, "width": 96}),
    ("masked_loss", BF16, {"row_count": 9}),
    ("attention", BF16, {"lengths": (9,), "head_count": 12, "head_dim": 64}),
    ("attention", BF16, {"lengths": (9,), "head_count": 4, "head_dim": 32, "window": 8}),
    ("attention", FP32, {"lengths": (9,), "head_count": 12, "head_dim": 64, "causal": True}),
    ("residual_norm", BF16, {"row_count": 9, "width": 768}),
    ("residual_norm", FP32, {"row_count": 9, "width": 96}),
    ("swiglu", BF16, {"row_count": 9, "width": 2048}),
    ("adamw_step", BF16, {"element_count": 1024, "has_ema": True}),
    ("ctc_loss", BF16, {"lengths": (9,), "target_lengths": (3,), "class_count": 100}),
    *((op, FP32, {"widths": (9, 5)}) for op in IMAGE_OPS),
]
SWEEP_AXES = {
    "strip_embed": {"row_count": [9], "width": (64, 96, 192, 1024), "has_index": BOOLEANS, "has_mask": BOOLEANS},
    "masked_loss": {"row_count": [9], "squared": BOOLEANS},
    "attention": {"lengths": [(9,)], "head_count": [12], "head_dim": (32, 64), "causal": BOOLEANS},
    "residual_norm": {"row_count": [9], "width": WIDTHS},
    "swiglu": {"row_count": [9], "width": (128, 344, 2048, 4096)},
    "adamw_step": {"element_count": [1024], "has_ema": BOOLEANS},
    "ctc_loss": {"lengths": [(9,)], "target_lengths": [(3,)], "class_count": [100]},
    **{op: {"widths": [(9, 5)]} for op in IMAGE_OPS},
    "augment": {"widths": [(9, 5)], "has_excluded": BOOLEANS},
}
# These ops gather their inputs or read unaligned rows, and have no bf16 matmul.
GATHERING_OPS = {"ctc_loss", "augment", "random_mask"}
SWEEP_CASES = [
    (op, dtype, dict(zip(axes, values, strict=True)))
    for op, axes in SWEEP_AXES.items()
    for dtype, *values in product((BF16, FP32), *axes.values())
]
BF16_SHAPES = {
    op: shape for op, dtype, shape in DEFAULT_CASES if (dtype == BF16 or op in IMAGE_OPS) and op != "adamw_step"
}


@dataclass(frozen=True)
class FakeDriver:
    """The subset of Triton's driver interface that compilation uses."""

    architecture: int

    def get_current_device(self):
        return self

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.architecture, 32)


def compile_op(architecture, op, inputs):
    """Return the compiled kernels of the forward and backward pass of `op`, without running them."""
    binaries = []

    def compile_kernel(kernel, grid, tile, arguments):
        binaries.append(kernel.warmup(*arguments, grid=grid, **tile.compiler_options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", FakeDriver(architecture))
        patch.setattr(launcher, "is_interpreted", lambda tensor: False)
        patch.setattr(launcher, "run_kernel", compile_kernel)
        run_forward_backward(get_op_module(op).compute_fused, copy_inputs(inputs, "cpu"))
    assert binaries
    return binaries


def get_stack_bytes(binary, temporary_directory):
    cubin_path = temporary_directory / "kernel.cubin"
    cubin_path.write_bytes(binary.asm["cubin"])
    resource_usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin_path], text=True)
    return int(re.search(r"STACK:(\d+)", resource_usage)[1])


def get_compilation_cases():
    """Outside the full sweep, `ctc_loss` and the image ops compile for sm_80 only, which saves 15 seconds."""
    if os.environ.get("HTRKIT_ALL_SHAPES"):
        return [(*case, architecture) for case in SWEEP_CASES for architecture in SHARED_MEMORY_KIB]
    return [
        (*case, architecture)
        for case in DEFAULT_CASES
        for architecture in ((80,) if case[0] in ("ctc_loss", *IMAGE_OPS) else SHARED_MEMORY_KIB)
    ]


@pytest.mark.parametrize(("op", "dtype", "shape", "architecture"), get_compilation_cases(), ids=str)
def test_kernel_fits_in_shared_memory_without_spills(tmp_path, architecture, op, dtype, shape):
    for binary in compile_op(architecture, op, INPUT_FACTORIES[op](dtype, **shape)):
        ptx = binary.asm["ptx"]
        assert binary.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024, binary.name
        assert get_stack_bytes(binary, tmp_path) == 0, binary.name
        assert not re.search(r"\.tf32|\b(atom|red)\.", ptx), binary.name
        if op in GATHERING_OPS:
            continue
        assert re.search(r"ld\.global\S*\.v[248]|cp\.async\.cg", ptx), f"{binary.name} has no vectorized loads"
        if dtype == BF16 and "tt.dot" in binary.asm["ttir"]:
            assert ("wgmma" if architecture == 90 else "mma.sync") in ptx, binary.name


@pytest.mark.parametrize("row_count", [1, 1024])
@pytest.mark.parametrize(("op", "shape"), BF16_SHAPES.items(), ids=str)
def test_batch_shape_does_not_cause_recompilation(op, shape, row_count):
    overrides = {"row_count": row_count}
    if op == "attention":
        overrides = {"lengths": (row_count,) * min(row_count, 16), "head_count": 1, "window": 1}
    elif op == "ctc_loss":
        overrides = {"lengths": (row_count,), "target_lengths": (row_count,), "class_count": 16 + row_count}
    elif op in IMAGE_OPS:
        overrides = {"widths": (row_count,) * min(row_count, 16)}
    expected_binaries = compile_op(80, op, INPUT_FACTORIES[op](BF16, **shape))
    binaries = compile_op(80, op, INPUT_FACTORIES[op](BF16, **shape | overrides))
    assert [binary.hash for binary in binaries] == [binary.hash for binary in expected_binaries]


def test_one_process_can_alternate_between_interpreter_and_compiler():
    compute_fused = get_op_module("residual_norm").compute_fused
    inputs = make_residual_norm_inputs(BF16, 3, 40)  # no other test uses this width, so the binary is not cached
    expected = run_forward_backward(compute_fused, inputs)
    for binary in compile_op(80, "residual_norm", inputs):
        assert "cvt.rn.bf16" in binary.asm["ptx"]  # hardware rounding, not the interpreter's emulation
    assert all(map(torch.equal, run_forward_backward(compute_fused, inputs), expected))

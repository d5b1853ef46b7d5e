import os
import subprocess
import sys

import pytest
import torch

import htrkit_kernels
from htrkit_kernels import KernelError, launcher, select
from htrkit_kernels import selection as selection_module
from htrkit_kernels.dispatch import OPS
from htrkit_kernels.sample_inputs import INPUT_FACTORIES, copy_inputs, make_attention_inputs, make_swiglu_inputs
from htrkit_kernels.swiglu import compute_reference as compute_reference_swiglu
from htrkit_kernels.validation import VALIDATION_CASES, get_op_module

CPU = torch.device("cpu")


@pytest.fixture
def validated_device(device, monkeypatch):
    """The GPU if one is available; otherwise the CPU, patched so that `select` validates kernels on it."""
    monkeypatch.setattr(selection_module, "_is_gpu", lambda device: True)
    return device


@pytest.fixture
def validate_only_swiglu(monkeypatch):
    monkeypatch.setattr(selection_module, "load_or_tune_tiles", lambda op, device: None)
    for op in set(OPS) - {"swiglu"}:
        monkeypatch.setitem(VALIDATION_CASES, op, [])


def count_kernel_launches(op, inputs):
    launches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "run_kernel", lambda *launch: launches.append(launch))
        getattr(htrkit_kernels, op)(*inputs)
    return len(launches)


def test_cpu_uses_reference_unless_triton_is_requested():
    pytest.importorskip("triton")
    for choice, expected in (("triton", "triton"), ("auto", "torch"), ("triton", "triton"), ("torch", "torch")):
        selection = select(choice, CPU)
        assert selection.kernels == expected
        for op in OPS:
            dtype, shape = VALIDATION_CASES[op][-1]
            assert selection.reasons[op].startswith(expected)
            assert bool(count_kernel_launches(op, INPUT_FACTORIES[op](dtype, **shape))) == (expected == "triton")


def test_unknown_choice_is_rejected():
    with pytest.raises(ValueError, match="auto, triton or torch"):
        select("cuda", CPU)


def test_reference_implementations_import_neither_triton_nor_dynamo():
    script = """
import sys, torch, htrkit_kernels as kernels
from htrkit_kernels.sample_inputs import INPUT_FACTORIES
from htrkit_kernels.validation import VALIDATION_CASES
kernels.select("auto", torch.device("cpu"))
for op, cases in VALIDATION_CASES.items():
    dtype, shape = cases[-1]
    result = getattr(kernels, op)(*INPUT_FACTORIES[op](dtype, **shape))
    if torch.is_tensor(result) and result.requires_grad:
        result.sum().backward()
assert not {"triton", "torch._dynamo"} & set(sys.modules)
sys.modules["triton"] = None
print(kernels.select("auto", torch.device("cuda")).reasons["attention"])
kernels.select("triton", torch.device("cpu"))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.startswith("torch: Triton is not installed"), process.stderr
    assert "KernelError" in process.stderr.splitlines()[-1]


def test_kernels_run_with_triton_interpret_set(device):
    script = f"""
import torch
from htrkit_kernels.validation import validate_kernel
print(validate_kernel("masked_loss", torch.device("{device}")))
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert process.stdout == "None\n", process.stderr


def test_all_kernels_pass_validation_and_the_result_is_cached(validated_device, monkeypatch):
    random_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(validated_device.type):
        selection = select("auto", validated_device)
    assert selection.kernels == "triton", selection.reasons
    assert torch.equal(torch.get_rng_state(), random_state)
    monkeypatch.setattr(selection_module, "validate_kernel", lambda op, device: "validated again")
    assert select("auto", validated_device) == selection


def raise_compilation_error(hidden):
    raise RuntimeError("out of shared memory")


def compute_nondeterministic_swiglu(hidden):
    output = compute_reference_swiglu(hidden)
    return output * (1 + 1e-6 * torch.rand_like(output))


@pytest.mark.parametrize(
    ("faulty_kernel", "expected_reason"),
    [
        (lambda hidden: compute_reference_swiglu(hidden) * 1.001, "differs from its reference"),
        (lambda hidden: compute_reference_swiglu(hidden) * torch.nan, "reference implementation by nan"),
        (lambda hidden: compute_reference_swiglu(hidden * 0 + hidden.detach()), "differs from its reference"),
        (compute_nondeterministic_swiglu, "is nondeterministic"),
        (raise_compilation_error, "RuntimeError: out of shared memory"),
    ],
    ids=["value", "nan", "gradient", "race", "exception"],
)
def test_faulty_kernel_falls_back_to_reference(
    validated_device, validate_only_swiglu, monkeypatch, faulty_kernel, expected_reason
):
    monkeypatch.setattr(get_op_module("swiglu"), "compute_fused", faulty_kernel)
    selection = select("auto", validated_device)
    assert selection.kernels == "mixed"
    assert selection.reasons["swiglu"].startswith("torch") and expected_reason in selection.reasons["swiglu"]
    (hidden,) = copy_inputs(make_swiglu_inputs(torch.float32, 30, 4), validated_device)
    assert torch.equal(htrkit_kernels.swiglu(hidden), compute_reference_swiglu(hidden))
    with pytest.raises(KernelError, match=f"swiglu.*{expected_reason}"):
        select("triton", validated_device)


def test_unsupported_shape_falls_back_or_raises(validated_device, validate_only_swiglu):
    inputs = copy_inputs(make_attention_inputs(torch.float32, (5,), 2, 24), validated_device)
    select("auto", validated_device)
    assert not count_kernel_launches("attention", inputs)
    select("triton", validated_device)
    with pytest.raises(KernelError, match="heads of 24 channels"):
        htrkit_kernels.attention(*inputs)

"""Kernels run on the GPU if one is available, and otherwise in the interpreter with memory access checks."""

import numpy as np
import pytest
import torch

from htrkit_kernels import launcher, select, tiles
from htrkit_kernels.sample_inputs import copy_inputs
from htrkit_kernels.validation import (
    TOLERANCES,
    compute_max_relative_error,
    get_op_module,
    run_forward_backward,
    run_reference,
)


@pytest.fixture(scope="session")
def triton_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(autouse=True)
def isolate_caches_and_selection(tmp_path, triton_cache_directory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(triton_cache_directory))
    monkeypatch.setattr(tiles, "_choices", {})
    yield
    select("torch", torch.device("cpu"))


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def device():
    pytest.importorskip("triton")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def run_fused_op(device, monkeypatch):
    """A function (op, inputs) → outputs and gradients, with GPU tile sizes and NaN in uninitialized memory."""
    monkeypatch.setattr(launcher, "is_interpreted", lambda tensor: False)
    if device.type == "cpu":
        install_memory_access_checks(monkeypatch)
    torch.use_deterministic_algorithms(True, warn_only=True)  # makes `torch.empty` fill its result with NaN
    yield lambda op, inputs: run_forward_backward(get_op_module(op).compute_fused, copy_inputs(inputs, device))
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def assert_matches_reference(run_fused_op):
    """A function that compares a kernel's values with the float64 reference, and its dtypes and shapes too."""

    def compare_with_reference(op, dtype, inputs):
        compute_reference = get_op_module(op).compute_reference
        results = run_fused_op(op, inputs)
        expected = run_reference(op, inputs)
        assert compute_max_relative_error(results, expected) <= TOLERANCES[dtype]
        same_dtype_results = run_forward_backward(compute_reference, copy_inputs(inputs, "cpu"))
        assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in same_dtype_results]
        return results

    return compare_with_reference


def install_memory_access_checks(monkeypatch):
    """Fail any launch that accesses memory out of bounds, or stores to one address twice (a data race on a GPU)."""
    from triton.runtime.interpreter import interpreter_builder

    original_run_kernel = launcher.run_kernel
    original_load, original_store = interpreter_builder.create_masked_load, interpreter_builder.create_masked_store
    address_ranges, stored_addresses = [], []

    def check_bounds(pointers, mask):
        addresses = pointers.data[mask.data]
        if addresses.size:
            min_address, max_address = addresses.min(), addresses.max()
            is_in_bounds = any(start <= min_address and max_address < end for start, end in address_ranges)
            assert is_in_bounds, "out-of-bounds access"
        return addresses

    def load_with_checks(pointers, mask, *other_arguments):
        check_bounds(pointers, mask)
        return original_load(pointers, mask, *other_arguments)

    def store_with_checks(pointers, value, mask, *other_arguments):
        stored_addresses.append(check_bounds(pointers, mask))
        return original_store(pointers, value, mask, *other_arguments)

    def run_kernel_with_checks(kernel, grid, tile, arguments):
        address_ranges[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in arguments if torch.is_tensor(x)]
        stored_addresses[:] = [np.empty(0, np.uint64)]
        original_run_kernel(kernel, grid, tile, arguments)
        assert np.diff(np.sort(np.concatenate(stored_addresses))).all(), "two stores to one address"

    monkeypatch.setattr(launcher, "run_kernel", run_kernel_with_checks)
    monkeypatch.setattr(interpreter_builder, "create_masked_load", load_with_checks)
    monkeypatch.setattr(interpreter_builder, "create_masked_store", store_with_checks)

"""Custom op registration, and the absence of host synchronization that CUDA graph capture requires."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from htrkit_kernels import launcher
from htrkit_kernels.draws import get_noise_table
from htrkit_kernels.sample_inputs import INPUT_FACTORIES, copy_inputs
from htrkit_kernels.validation import get_op_module, run_forward_backward

IMAGE_OPS = ("add_background", "normalize_contrast", "augment", "random_mask")
SMALL_SHAPES = {
    "strip_embed": {"row_count": 5, "width": 24, "has_index": True, "has_mask": True},
    "masked_loss": {"row_count": 5},
    "attention": {"lengths": (5,), "head_count": 1, "head_dim": 32, "window": 2, "padding_rows": 2},
    "residual_norm": {"row_count": 5, "width": 24},
    "swiglu": {"row_count": 5, "width": 24},
    "adamw_step": {"element_count": 1024, "has_ema": True},
    "ctc_loss": {"lengths": (3,), "target_lengths": (2,), "class_count": 5},
    **{op: {"widths": (5, 2)} for op in IMAGE_OPS},
}
parametrize_ops = pytest.mark.parametrize("op", SMALL_SHAPES)


class SynchronizationCheckMode(TorchDispatchMode):
    """Record all op calls, including those inside the custom ops, and raise on any that synchronizes the host."""

    def __init__(self, device):
        super().__init__()
        self.backend_keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device.type.upper()))
        self.custom_op_calls, self.aten_ops = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.namespace == "htrkit":
            self.custom_op_calls.append((function, args))
            with self:
                return function.redispatch(self.backend_keys, *args, **kwargs)
        self.aten_ops.append(function)
        is_data_dependent = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if is_data_dependent or function is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"{function} synchronizes the host")
        return function(*args, **kwargs)


def trace_op(op, device):
    inputs = copy_inputs(INPUT_FACTORIES[op](torch.bfloat16, **SMALL_SHAPES[op]), device)
    get_noise_table(torch.empty(0, device=device).device)  # created once per process
    with SynchronizationCheckMode(device) as trace:
        run_forward_backward(get_op_module(op).compute_fused, inputs)
    return trace


@parametrize_ops
def test_opcheck_passes(op, device):
    function, arguments = trace_op(op, device).custom_op_calls[0]
    if op not in IMAGE_OPS:
        torch.library.opcheck(function, arguments)
    else:  # the slow autograd checks do not apply to ops on pixels
        torch.library.opcheck(function, arguments, test_utils=("test_schema", "test_faketensor"))


@parametrize_ops
def test_meta_tensors_launch_no_kernel(op, monkeypatch):
    monkeypatch.setattr(launcher, "run_kernel", lambda *launch: pytest.fail("a kernel was launched"))
    inputs = copy_inputs(INPUT_FACTORIES[op](torch.bfloat16, **SMALL_SHAPES[op]), "meta")
    assert all(result.is_meta for result in run_forward_backward(get_op_module(op).compute_fused, inputs))


@parametrize_ops
def test_ops_do_not_synchronize_the_host(op, device, monkeypatch):
    monkeypatch.setattr(launcher, "run_kernel", lambda *launch: None)
    trace = trace_op(op, device)
    if op != "adamw_step":  # it allocates nothing
        suffixes = ("", "_backward") if hasattr(torch.ops.htrkit, f"{op}_backward") else ("",)
        assert [function.name() for function, _ in trace.custom_op_calls] == [f"htrkit::{op}{x}" for x in suffixes]
        assert {torch.ops.aten.new_empty.default, torch.ops.aten.new_zeros.default} & set(trace.aten_ops)


def test_preprocessing_augmentation_and_masking_need_at_most_10_launches(device, monkeypatch):
    launches = []
    monkeypatch.setattr(launcher, "run_kernel", lambda *launch: launches.append(launch))
    for op in IMAGE_OPS:
        launches += [function for function in trace_op(op, device).aten_ops if "empty" not in function.name()]
    assert len(launches) <= 10, launches


@pytest.mark.parametrize("synchronize", [lambda x: x.sum().item(), lambda x: x.nonzero(), lambda x: x[x > 0]])
def test_host_synchronization_is_detected(synchronize, device, monkeypatch):
    monkeypatch.setattr(launcher, "run_kernel", lambda kernel, grid, tile, arguments: synchronize(arguments[0]))
    with pytest.raises(RuntimeError, match="synchronizes the host"):
        trace_op("swiglu", device)

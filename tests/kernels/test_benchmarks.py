"""The benchmark baselines compute the same function as the ops. No test here depends on timing."""

import json
from importlib import import_module

import pytest
import torch

from benchmarks import measure
from benchmarks.kernels.__main__ import main
from benchmarks.kernels.case import ProblemSize
from htrkit_kernels.dispatch import OPS
from htrkit_kernels.sample_inputs import copy_inputs
from htrkit_kernels.validation import compute_max_relative_error, get_op_module, run_forward_backward


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("op", OPS)
def test_baselines_match_reference(op):
    size = ProblemSize(torch.float32, line_count=2, width=64)
    for case in import_module(f"benchmarks.kernels.{op}").generate_cases(size):
        reference_inputs = copy_inputs(case.inputs, "cpu", to_float64=True)
        expected = run_forward_backward(get_op_module(op).compute_reference, reference_inputs)
        for baseline in case.baselines:
            inputs = baseline.convert_inputs(*copy_inputs(case.inputs, "cpu"))
            if op == "attention":  # its baselines use other layouts, so only the outputs are compared
                output = baseline.function(*(x.detach() if torch.is_tensor(x) else x for x in inputs))
                lengths = case.inputs[2].lengths
                output = output[torch.arange(output.shape[1]) < lengths[:, None]] if len(output) > 1 else output[0]
                assert compute_max_relative_error([output], expected[:1]) < 1e-5, baseline.name
            else:
                tolerance = 1e-3 if op == "ctc_loss" else 1e-4  # torch's CTC recursion runs in fp32
                assert compute_max_relative_error(run_forward_backward(baseline.function, inputs), expected) < tolerance


def test_peak_memory_counts_only_simultaneous_allocations(device):
    def allocate_tensors():
        for _ in range(3):
            torch.empty(1 << 16, device=device).clone()

    assert measure.measure_peak_bytes(allocate_tensors, device) == 2 * 4 << 16


def test_benchmark_continues_after_a_failure(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(measure, "measure_hardware_limits", lambda device, dtype: measure.HardwareLimits(1e11, 1e10))
    monkeypatch.setattr(get_op_module("masked_loss"), "compute_reference", lambda *inputs: 1 / 0)
    json_path = tmp_path / "new" / "kernels.json"
    assert main(["--op", "masked_loss", "--device", "cpu", "--json", str(json_path)]) == 1
    reference_result, eager_result = json.loads(json_path.read_text())["results"]
    assert "ZeroDivisionError" in reference_result["failure"]
    assert reference_result["failure"] in capsys.readouterr().out
    assert eager_result["contender"] == "eager" and eager_result["failure"] is None and eager_result["peak_bytes"]

"""What a step of each workload would ask of a GPU, counted on a CPU: python -m benchmarks.workloads.operations DATA

The code takes its GPU branches, and Triton launches are counted instead of executed.
"""

import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.workloads.definitions import WORKLOADS
from htrkit.data import sampling, strip_table
from htrkit.runtime.context import ExecutionContext
from htrkit.training import loop
from htrkit.training.optimizer import Optimizer
from htrkit.training.prefetch import prefetch_steps
from htrkit.training.step import TrainingStep
from htrkit_kernels import launcher, select

NAMES = ["mae", "probe-linear", "probe", "crnn", "crnn-default", "vlm", "vlm-default"]
HOST_READS = {"cpu", "tolist", "item", "__int__", "__float__", "__bool__", "nonzero", "bincount", "ctc_loss"}
STEP_COUNT = 500


class JobCaptured(BaseException):
    pass


class OperationCounter(TorchDispatchMode):
    """Counts torch operations, except views and allocations. A custom op counts through its launches."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not (function.is_view or function.namespace == "htrkit" or "empty" in function.__name__)
        return function(*args, **kwargs or {})


class HostReadCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in HOST_READS
        return function(*args, **kwargs or {})


def capture_job(name, data, output):
    def raise_job(_, job, optimizer, context, use_stream):
        if job.spec.name == "lm":
            return initialize_loop(_, job, optimizer, context, use_stream)
        raise JobCaptured(job, context)

    initialize_loop = loop._TrainingLoop.__init__
    try:
        with patch.object(loop._TrainingLoop, "__init__", raise_job):
            WORKLOADS[name](data, "tiny", None, output=output, device="cpu", precision="fp32")
    except JobCaptured as captured:
        return captured.args


def count_operations(name, data, output):
    launches = []
    with ExitStack() as stack:
        stack.enter_context(patch.object(ExecutionContext, "buckets_per_octave", 8))
        stack.enter_context(patch.object(sampling, "load_strip_table", strip_table.StripTable))
        job, context = capture_job(name, data, output)
        optimizer = Optimizer(job.spec.model, job.settings, torch.float32, job.spec.lr_multipliers)
        step = TrainingStep(job.spec.model, optimizer, context)
        select("triton", context.device)
        stack.enter_context(patch.object(torch.Tensor, "is_cpu", False))
        stack.enter_context(patch.object(launcher, "run_kernel", lambda *_: launches.append(None)))
        batches = job.spec.load_batches(0)
        with OperationCounter() as operations, HostReadCounter() as host_reads:
            step(batches)
        with closing(
            prefetch_steps(partial(job.spec.load_step, flatten=True), 0, max_workers=1, pin_memory=False)
        ) as loader:
            next(loader)
            start_time, shape_keys = time.thread_time(), set()
            for batches, _ in islice(loader, STEP_COUNT):
                shape_keys.add(batches.shape_key)
                batches.buffer.clone()  # stands for the copy into the graph's inputs
            milliseconds = 1e3 * (time.thread_time() - start_time) / STEP_COUNT
    return operations.count + len(launches), host_reads.count, len(shape_keys), f"{milliseconds:.2f}"


def main(data):
    print(f"| workload | operations | host reads | shapes in {STEP_COUNT} steps | CPU-ms on the training thread |")
    for name in NAMES:
        with tempfile.TemporaryDirectory() as output:
            print("|", " | ".join(map(str, [name, *count_operations(name, data, Path(output))])), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The execution context: device, precision, kernel selection and distributed rank."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import loky
import torch

from htrkit.core.console import log_message
from htrkit.core.errors import UserError, require_choice
from htrkit.core.formatting import format_count
from htrkit.runtime.distributed import DistributedContext, initialize_distributed
from htrkit_kernels import KernelError, Selection, select

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class ExecutionContext:
    device: torch.device
    precision: str
    selection: Selection
    distributed: DistributedContext = field(default_factory=DistributedContext)

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return (
            f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {format_count(torch.get_num_threads(), 'thread')}"
        )

    @property
    def default_size(self) -> str:
        return "tiny" if self.device.type == "cpu" else "base"

    @property
    def buckets_per_octave(self) -> int:
        """Padded batch sizes per power of two. Each costs a CUDA graph on a GPU, but only a matmul plan on a CPU."""
        return 32 if self.device.type == "cpu" else 8

    def autocast(self) -> AbstractContextManager[object]:
        device_type = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(device_type, torch.bfloat16, enabled=self.precision == "bf16", cache_enabled=False)

    def with_fp32(self) -> "ExecutionContext":
        """Return a copy in fp32, where a line's result does not depend on its batch."""
        return replace(self, precision="fp32")

    def without_distributed(self) -> "ExecutionContext":
        """Return a copy for work that runs on one rank, without collectives."""
        return replace(self, distributed=DistributedContext())

    def require_single_process(self, task_name: str) -> "ExecutionContext":
        if self.distributed.world_size > 1:
            raise UserError(f"{task_name} runs in one process; start it without torchrun")
        return self

    def log_summary(self) -> None:
        log_message(f"  with {self}")
        if self.device.type == "cuda":  # only there is a reference implementation slower than it needs to be
            for op, reason in self.selection.reasons.items():
                if not reason.startswith("triton"):
                    log_message(f"  {op} runs on {reason}")

    def __str__(self) -> str:
        world_size = self.distributed.world_size
        ranks = f" × {world_size} ranks" if world_size > 1 else ""
        return f"{self.device} ({self.device_name}){ranks}, {self.precision}, {self.selection.kernels} kernels"


def create_execution_context(device: str = "auto", precision: str = "auto", kernels: str = "auto") -> ExecutionContext:
    """Resolve the `--device`, `--precision` and `--kernels` options, and join torchrun's process group if any."""
    require_choice("precision", precision, ("auto", *PRECISIONS))
    require_choice("kernels", kernels, ("auto", "triton", "torch"))
    selected_device = _resolve_device(device)
    if selected_device.type == "cuda":
        torch.cuda.set_device(selected_device)
    elif "OMP_NUM_THREADS" not in os.environ:  # torch counts the host's cores and ignores a container's CPU quota
        torch.set_num_threads(min(torch.get_num_threads(), loky.cpu_count()))
    if precision == "auto":
        precision = "bf16" if has_fast_bf16(selected_device) else "fp32"
    try:
        selection = select(kernels, selected_device)
    except KernelError as error:
        raise UserError(f"--kernels triton cannot run here: {error}; use --kernels auto") from error
    return ExecutionContext(selected_device, precision, selection, initialize_distributed(selected_device))


def has_fast_bf16(device: torch.device) -> bool:
    """Whether `device` has bf16 instructions. Emulated bf16 is about 100 times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = name.partition(":")
    require_choice("device", device_type if device_type == "cuda" else name, ("auto", "cpu", "cuda"))
    if device_type != "cuda":
        return torch.device("cpu")
    index = index or os.environ.get("LOCAL_RANK", "0")
    if not index.isdecimal() or int(index) >= torch.cuda.device_count():
        raise UserError(
            f"no GPU {index}: torch detects {torch.cuda.device_count()}; use --device cpu, or see `htrkit doctor`"
        )
    return torch.device("cuda", int(index))

"""Process groups under torchrun. Rank 0 owns the clock and the run directory, and broadcasts to the other ranks."""

import atexit
import gc
import os
import weakref
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # if imported after initialization, its default arguments keep the default group alive

Value = TypeVar("Value")

_COLLECTIVE_TIMEOUT = timedelta(hours=1)  # must exceed the time rank 0 spends on probing and checkpointing


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    host_group: Any = None  # weak reference to a gloo group, whose collectives do not synchronize with the GPU

    @property
    def is_main_rank(self) -> bool:
        return self.rank == 0

    def broadcast_object(self, value: Value) -> Value:
        """Broadcast `value` from rank 0 and return it on every rank."""
        objects = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(objects, 0, self.host_group())
        return objects[0]

    def synchronize_clock_and_stop(self, seconds: float, stop_requested: bool) -> tuple[float, bool]:
        """Return rank 0's `seconds`, and whether `stop_requested` is true on any rank."""
        if self.world_size == 1:
            return seconds, stop_requested
        message = torch.tensor([seconds if self.is_main_rank else 0.0, stop_requested], dtype=torch.float64)
        dist.all_reduce(message, group=self.host_group())
        return float(message[0]), bool(message[1])

    def is_true_on_any_rank(self, value: bool) -> bool:
        """Also a barrier."""
        return self.synchronize_clock_and_stop(0, value)[1]


@cache
def initialize_distributed(device: torch.device) -> DistributedContext:
    """Join the process group that torchrun's environment describes. Without one, return a single-rank context."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "MASTER_ADDR" not in os.environ:
        return DistributedContext()
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
        atexit.register(_destroy_process_groups)
    host_group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
    return DistributedContext(dist.get_rank(), dist.get_world_size(), weakref.ref(host_group))


def _destroy_process_groups() -> None:
    """A group's threads exit with its last reference. A thread that outlives the interpreter can abort the process."""
    gc.collect()
    dist.destroy_process_group()

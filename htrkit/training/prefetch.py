"""Build batches ahead of the GPU in forked processes, so that loading does not hold the training thread's GIL."""

import os
import signal
import sys
from collections.abc import Callable, Generator
from itertools import count
from typing import Any, TypeVar

import cv2
import loky
import torch
from torch.utils.data import DataLoader, Dataset

from htrkit.training.signals import STOP_SIGNALS

Item = TypeVar("Item")

_STEPS_PER_WORKER = 4  # prefetched


class _StepDataset(Dataset[Item]):
    def __init__(self, load_step: Callable[[int], Item]) -> None:
        self._load_step = load_step

    def __getitem__(self, step: int) -> Item:
        return self._load_step(step)


def prefetch_steps(
    load_step: Callable[[int], Item], first_step: int, max_workers: int, pin_memory: bool
) -> Generator[Item, None, None]:
    """Yield `load_step(step)` from `first_step` on. It must return host tensors, and must not use CUDA."""
    cores_per_rank = loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    worker_count = max(1, min(max_workers, cores_per_rank - 1)) if sys.platform == "linux" else 0  # closures need fork
    options: dict[str, Any] = {"multiprocessing_context": "fork", "prefetch_factor": _STEPS_PER_WORKER}
    loader = DataLoader(
        _StepDataset(load_step),
        batch_size=None,
        sampler=count(first_step),
        num_workers=worker_count,
        pin_memory=pin_memory,
        worker_init_fn=_initialize_worker,
        generator=torch.Generator(),  # otherwise the loader advances the default generator
        **(options if worker_count else {}),
    )
    yield from loader


def _initialize_worker(_: int) -> None:
    """A scheduler signals every process of a job, but the workers must outlive the loop's final checkpoint."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    cv2.setNumThreads(0)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

"""Seeded weight initialization and dropout that leave the caller's random state unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import torch

_GENERATOR_LOCK = Lock()  # torch modules draw from one generator that all threads share


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Seed the default CPU generator inside the block, and restore its state on exit."""
    with _GENERATOR_LOCK, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def seed_device(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the default generator of `device` inside the block. A CUDA graph reads that seed whenever it is replayed."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    previous_state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(previous_state)

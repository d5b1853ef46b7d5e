"""Run small training jobs concurrently, one per core. A small LSTM gains little from intra-op parallelism."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event
from typing import TypeVar

import torch

from htrkit.runtime.context import ExecutionContext

Item = TypeVar("Item")
Value = TypeVar("Value")


def map_in_threads(
    function: Callable[[Item, Callable[[], None]], Value], items: Sequence[Item], context: ExecutionContext
) -> Generator[Value, None, None]:
    """Yield `function(item, check_canceled)` in order. `check_canceled` raises once the generator is closed."""
    thread_count, canceled = torch.get_num_threads(), Event()

    def check_canceled() -> None:
        if canceled.is_set():
            raise CancelledError

    if context.device.type == "cpu":
        pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
    else:
        pool = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(context.device,))
    try:
        yield from pool.map(lambda item: function(item, check_canceled), items)
    finally:
        canceled.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)

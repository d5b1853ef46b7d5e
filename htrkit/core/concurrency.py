"""Parallel maps with bounded memory, over worker processes or threads."""

import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from typing import TypeVar

import cv2
import loky

from htrkit.core.errors import AbortedError, UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 256
_MAX_PREFETCH_THREADS = 16  # each thread may hold a decoded page image


def resolve_worker_count(requested_count: int | None) -> int:
    """Return `requested_count` after validation, or the number of usable CPUs if it is None."""
    if requested_count is not None and not 1 <= requested_count <= MAX_WORKERS:
        raise UserError(f"--workers {requested_count}: expected an integer from 1 to {MAX_WORKERS}")
    return requested_count or loky.cpu_count()


def map_with_prefetch(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` in input order, computed by a thread pool with two items prefetched per thread."""
    thread_count = min(_MAX_PREFETCH_THREADS, os.cpu_count() or 1)
    pending: deque[Future[Result]] = deque()
    # Pillow's warnings about unusual metadata and large images are harmless.
    with warnings.catch_warnings(), ThreadPoolExecutor(thread_count) as pool:
        warnings.filterwarnings("ignore", module="PIL")
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_in_processes(function: Callable[[Item], Result], tasks: Iterable[Item], worker_count: int) -> Iterator[Result]:
    """Yield `function(task)` in completion order, consuming `tasks` lazily. Workers exit when their parent does."""
    if worker_count <= 1:
        previous_thread_count = cv2.getNumThreads()
        cv2.setNumThreads(0)  # a line image is too small to benefit from multithreading
        try:
            yield from map(function, tasks)
        finally:
            cv2.setNumThreads(previous_thread_count)
        return
    # Unlike multiprocessing, loky neither forks a multithreaded parent nor re-imports its main script.
    pool = loky.ProcessPoolExecutor(
        worker_count, initializer=_initialize_worker, initargs=(os.getpid(),), env={"OPENBLAS_NUM_THREADS": "1"}
    )
    pending: set[Future[Result]] = set()
    try:
        with pool:
            for task in tasks:
                if len(pending) > worker_count:
                    completed, pending = wait(pending, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in completed)
                pending.add(pool.submit(function, task))
            yield from (future.result() for future in as_completed(pending))
    except loky.BrokenProcessPool as error:
        raise AbortedError(
            "a worker process was killed, possibly out of memory; rerun the command with fewer --workers"
        ) from error


def _initialize_worker(parent_pid: int) -> None:
    def exit_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles SIGINT
    cv2.setNumThreads(0)
    threading.Thread(target=exit_when_orphaned, daemon=True).start()

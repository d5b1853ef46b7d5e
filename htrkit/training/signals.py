"""Deferral of the signals that stop a run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Record SIGINT and a cluster's preemption signals in the yielded list, so that the loop can stop between steps.

    On exit, a handler that the caller had installed, such as a scheduler's requeue handler, receives its signal.
    """
    received: list[int] = []
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda signal_number, _: received.append(signal_number))
        for signal_number in (STOP_SIGNALS if threading.current_thread() is threading.main_thread() else [])
    }
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        for signal_number in dict.fromkeys(received):
            if callable(handler := previous_handlers[signal_number]) and handler is not signal.default_int_handler:
                handler(signal_number, None)

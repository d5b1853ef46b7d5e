"""Log messages and progress reporting. All output goes to stderr, and is animated only on a TTY."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_INTERVAL_SECONDS = 15


def escape_control_characters(text: str) -> str:
    """Escape control characters (except newline), bidirectional overrides and surrogates in `text`."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_tsv_row(fields: Iterable[str]) -> str:
    """Join `fields` with tabs, escaping the tabs and newlines inside them."""
    return "\t".join(escape_control_characters(field).replace("\n", "\\n") for field in fields)


def is_main_process() -> bool:
    """Return whether this process is rank 0 of a torchrun job, or is not distributed."""
    return os.environ.get("RANK", "0") == "0"


def log_message(message: str) -> None:
    """Print `message` to stderr, in the main process only."""
    if is_main_process():
        print(escape_control_characters(message), file=sys.stderr, flush=True)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def track_progress(title: str, initial_fraction: float = 0.0) -> Iterator[Callable[[float, str], None]]:
    """Yield `update(fraction, detail)`, which drives a progress bar on a TTY and logs periodically otherwise."""
    start_time = last_log_time = time.monotonic()

    def format_status(fraction: float, detail: str) -> str:
        if fraction <= initial_fraction:
            return detail
        remaining_seconds = (time.monotonic() - start_time) * max(0.0, 1 - fraction) / (fraction - initial_fraction)
        return f"{fraction:.0%}  {format_duration(remaining_seconds)} left  {detail}"

    def log_status(fraction: float, detail: str) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            log_message(f"{title}: {format_status(fraction, detail)}")

    if not (sys.stderr.isatty() and is_main_process()):
        yield log_status
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        TextColumn("{task.fields[status]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as progress_bar:
        task_id = progress_bar.add_task(escape_control_characters(title), total=1.0, completed=0, status="")
        yield lambda fraction, detail: progress_bar.update(
            task_id, completed=fraction, status=escape_control_characters(format_status(fraction, detail))
        )

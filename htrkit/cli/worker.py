"""Entry points of the processes that run study jobs. The executors refer to this module by name.

`python -m htrkit.cli.worker` serves one local slot. It runs jobs in sequence, so that Python, torch and CUDA are
initialized only once. Each line on stdin is a JSON list of a log path and the command-line arguments, and a newline on
stdout acknowledges a successful job. The process exits when a job fails, so that no state leaks into the next job,
and when stdin closes, so that it does not outlive a killed study.
"""

import gc
import json
import os
import sys
import threading
from pathlib import Path
from queue import SimpleQueue

import torch

from htrkit.cli import app, main
from htrkit.runtime.allocator import configure_allocator, release_freed_memory

_STDIN_FD, _STDOUT_FD, _STDERR_FD = 0, 1, 2


def run_command(arguments: list[str]) -> None:
    """Run one command in this process, propagating its exceptions. The SLURM executor calls this."""
    configure_allocator()
    app(arguments, prog_name="htrkit", standalone_mode=False)


def _read_requests(request_queue: SimpleQueue[bytes]) -> None:
    with open(_STDIN_FD, "rb", buffering=0) as stdin:
        for line in stdin:
            request_queue.put(line)
    os._exit(1)


def _serve_requests() -> None:
    request_queue, acknowledgment_fd = SimpleQueue[bytes](), os.dup(_STDOUT_FD)
    threading.Thread(target=_read_requests, args=[request_queue], daemon=True).start()
    while True:
        log_path, *sys.argv[1:] = json.loads(request_queue.get())
        with Path(log_path).open("wb") as log_file:
            for file_descriptor in (_STDOUT_FD, _STDERR_FD):
                os.dup2(log_file.fileno(), file_descriptor)
        try:
            main()
        except SystemExit as system_exit:
            if system_exit.code:
                raise
        sys.stdout.flush()
        gc.collect()
        torch.cuda.empty_cache()
        release_freed_memory()
        os.write(acknowledgment_fd, b"\n")


if __name__ == "__main__":
    _serve_requests()

"""The states of the user's SLURM jobs, from one `squeue` call that all waiting threads share.

submitit's own watcher reports a SUSPENDED job as finished and a PREEMPTED job as running, and needs `sacct`.
"""

import getpass
import subprocess
import threading
import time
from contextlib import suppress

PURGED_STATE = "NO LONGER QUEUED"
FINAL_STATES = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
    | {PURGED_STATE}
)

_COMMAND_TIMEOUT_SECONDS = 120


class SlurmQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._states: dict[str, str] | None = None
        self._query_time = float("-inf")

    def get_state(self, job_id: str, not_before: float) -> str:
        """Return the state at or after the `time.monotonic` value `not_before`, or "UNKNOWN" if `squeue` fails."""
        with self._lock:
            if self._query_time < not_before:
                self._query_time, self._states = time.monotonic(), _query_states()
            return "UNKNOWN" if self._states is None else self._states.get(job_id, PURGED_STATE)


def _query_states() -> dict[str, str] | None:
    command = ["squeue", "--noheader", "--all", "--states=all", f"--user={getpass.getuser()}", "--format=%i %T"]
    with suppress(subprocess.SubprocessError):
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_COMMAND_TIMEOUT_SECONDS)
        return {fields[0]: fields[1] for line in output.stdout.splitlines() if len(fields := line.split()) == 2}
    return None

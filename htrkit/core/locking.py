"""An exclusive lock on a directory that a dead process cannot hold, with or without `flock`."""

import errno
from pathlib import Path

import filelock

from htrkit.core.console import log_message
from htrkit.core.errors import UserError

LOCK_FILE = ".htrkit-lock"

_LEASE_FILE = ".htrkit-lease"
_LEASE_SECONDS = 60.0  # exceeds the default attribute cache timeout of an NFS client for a recently changed file
_HEARTBEATS_PER_LEASE = 12
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire_directory_lock(directory: Path) -> filelock.BaseFileLock:
    """Return the acquired lock. Raise `UserError` if a live process holds it."""
    try:
        lock = filelock.FileLock(directory / LOCK_FILE, timeout=0, fallback_to_soft=False)
        try:
            lock.acquire()
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            return _acquire_lease(directory / _LEASE_FILE)
    except filelock.Timeout as timeout:
        raise UserError(
            f"{directory}: another htrkit process holds the lock {timeout.lock_file}; "
            "wait for it to exit, or specify another -o"
        ) from None
    return lock


def _acquire_lease(path: Path) -> filelock.BaseFileLock:
    """Acquire a lease that its holder renews periodically, waiting for that of a dead process to expire."""
    heartbeat_interval = _LEASE_SECONDS / _HEARTBEATS_PER_LEASE
    lease = filelock.SoftFileLease(path, lease_duration=_LEASE_SECONDS, heartbeat_interval=heartbeat_interval)
    try:
        lease.acquire(timeout=heartbeat_interval / 10)
    except filelock.Timeout:
        log_message(f"{path}: waiting about {_LEASE_SECONDS:.0f} seconds to see whether its process is still running")
        lease.acquire(timeout=_LEASE_SECONDS + 2 * heartbeat_interval)
    return lease

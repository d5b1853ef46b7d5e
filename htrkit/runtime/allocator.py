"""Process-wide glibc malloc tuning for CPU tensors. Both functions do nothing on other C libraries."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def configure_allocator() -> None:
    """Keep freed blocks in the heap. By default glibc unmaps each large tensor, and the next step page-faults on it."""
    if libc := _load_glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Return free heap pages to the system. Batches of varying shape fragment the heap, which stays resident."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

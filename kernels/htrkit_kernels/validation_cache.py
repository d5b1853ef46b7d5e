"""On-disk cache of validation results, keyed by check name, device model and software versions."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from uuid import uuid4

import platformdirs
import torch

# Only torch's own allocator raises OutOfMemoryError. The driver, Triton, cuBLAS and cuDNN raise RuntimeError.
_OUT_OF_MEMORY_MESSAGE = re.compile(r"out[ _]of[ _]memory|ALLOC(ATION)?_FAILED|allocate memory", re.IGNORECASE)


def check_once(name: str, device: torch.device, check: Callable[[], str | None]) -> str | None:
    """Return the cached result of `check`, running it on a cache miss. The result is a failure reason, or None.

    An exception raised by `check` is converted to a failure reason.
    """
    entry = read_cache_entry(name, device)
    if "fault" in entry:
        return entry["fault"]
    try:
        failure_reason = check()
    except Exception as error:
        failure_reason = describe_error(error)
        if is_out_of_memory(error):  # transient, so not cached
            return failure_reason
    write_cache_entry(name, device, {"check": name, "card": get_device_name(device), "fault": failure_reason})
    return failure_reason


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or an error that led to it, reports exhausted device or host memory."""
    if error is None:
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY_MESSAGE.search(str(error)):
        return True
    return is_out_of_memory(error.__cause__ or error.__context__)


def read_cache_entry(name: str, device: torch.device) -> dict[str, Any]:
    """Return the cache entry of the check `name`, which is empty if it is missing or corrupt."""
    try:
        return dict(json.loads(get_cache_path(name, device).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def write_cache_entry(name: str, device: torch.device, entry: dict[str, Any]) -> None:
    cache_path = get_cache_path(name, device)
    # The ranks of one job write concurrently, hence the atomic rename. An unwritable cache only repeats the check.
    with suppress(OSError):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = cache_path.with_suffix(f".{uuid4().hex}")
        temporary_path.write_text(json.dumps(entry))
        temporary_path.replace(cache_path)


def get_cache_path(name: str, device: torch.device) -> Path:
    # A result obtained under TRITON_INTERPRET does not apply to the compiled kernels.
    key = (name, get_device_name(device), torch.__version__, _get_package_versions(), os.getenv("TRITON_INTERPRET"))
    digest = hashlib.sha256(repr(key).encode())
    for source_path in sorted(Path(__file__).parent.rglob("*.py")):  # a checkout changes without a version change
        digest.update(source_path.read_bytes())
    return platformdirs.user_cache_path("htrkit") / "checks" / f"{digest.hexdigest()[:24]}.json"


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"


def describe_error(error: BaseException) -> str:
    """Summarize `error` in one line. Triton's compiler errors quote the source first and state the cause last."""
    message_lines = str(error).strip().splitlines() or [""]
    summary = message_lines[-1] if type(error).__module__.startswith("triton") else message_lines[0]
    return f"{type(error).__name__}: {summary.strip()[:200]}"


def _get_package_versions() -> dict[str, str]:
    versions = {}
    for package in ("htrkit", "triton"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions

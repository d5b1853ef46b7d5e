"""Tensors and JSON metadata in one safetensors file. Loading executes no code and verifies a checksum."""

import errno
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from htrkit.core.errors import UserError
from htrkit.core.filesystem import write_atomically
from htrkit.storage.run_directory import FORMAT_VERSION


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    name_by_address = {tensor.data_ptr(): name for name, tensor in stored.items()}  # safetensors rejects tied weights
    stored = {
        name: tensor if name_by_address[tensor.data_ptr()] == name else tensor.clone()
        for name, tensor in stored.items()
    }
    header = {"format": FORMAT_VERSION, "crc32": compute_checksum(stored), **metadata}
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            save_file(stored, temporary_path, {"htrkit": json.dumps(header)})
        except SafetensorError as error:  # safetensors wraps I/O errors in its own type
            raise OSError(errno.ENOSPC, str(error), str(path)) from error
        temporary_path.chmod(default_mode)  # safetensors creates the file with mode 0600, ignoring the umask


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata."""
    with _open_tensor_file(path) as (file, metadata):
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if metadata["crc32"] != compute_checksum(tensors):
            raise ValueError("checksum mismatch")
    return tensors, metadata


def read_checksum(path: Path) -> int:
    """Return the stored checksum, without reading the tensors."""
    with _open_tensor_file(path) as (_, metadata):
        return metadata["crc32"]


@contextmanager
def _open_tensor_file(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["htrkit"])
            if metadata["format"] > FORMAT_VERSION:
                raise UserError(f"{path}: format {metadata['format']} is newer than this release reads; upgrade htrkit")
            yield file, metadata
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path}: corrupt ({error}); restore it from a backup, or delete it and repeat the run with --force"
        ) from error


def select_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def compute_checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum

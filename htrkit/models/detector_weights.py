"""The line detector's weights file."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath
from htrkit.models.line_detector import DetectorSettings, LineDetector
from htrkit.storage.run_directory import WEIGHTS_FILE, RunDirectory
from htrkit.storage.tensor_file import load_tensors, save_tensors

BUILTIN_DETECTOR = "detector"  # the name by which commands refer to the detector in the package
_BUILTIN_PATH = Path(str(files("htrkit") / "pretrained" / "detector.safetensors"))
_METADATA_KEY = "detector"


@dataclass(frozen=True)
class StoredDetector:
    detector: LineDetector
    fingerprint: str


def save_detector(path: Path, detector: LineDetector, origin: Mapping[str, Any]) -> None:
    """Convolution kernels are stored in fp16, which halves the file."""
    tensors = {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in detector.state_dict().items()}
    save_tensors(path, tensors, {_METADATA_KEY: asdict(detector.settings), "origin": origin})


def read_detector(model: StrPath | None) -> StoredDetector:
    """Read a run directory or a weights file. None and BUILTIN_DETECTOR select the built-in detector."""
    path = _BUILTIN_PATH if model is None or is_builtin_detector(model) else Path(model)
    if not path.is_file():
        RunDirectory(path).read_record()
        path /= WEIGHTS_FILE
        if not path.exists():
            raise UserError(f"{model}: has no weights yet; run its command again to resume it")
    tensors, metadata = load_tensors(path)
    if _METADATA_KEY not in metadata:
        raise UserError(f"{model}: is not a line detector; specify a run of `htrkit train-detector`, or omit it")
    with torch.random.fork_rng(devices=[]):  # faster than the meta device, whose first use imports the compiler
        detector = LineDetector(
            DetectorSettings(**{key: tuple(value) for key, value in metadata[_METADATA_KEY].items()})
        )
    state = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    detector.load_state_dict(state, assign=True)
    return StoredDetector(detector, f"{metadata['crc32']:08x}")


def is_builtin_detector(model: StrPath) -> bool:
    """An existing path of the same name takes precedence."""
    return str(model) == BUILTIN_DETECTOR and not Path(model).exists()

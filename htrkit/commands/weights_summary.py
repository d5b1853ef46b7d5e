"""The part of `htrkit inspect` that describes a weights file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The first of these metadata keys that a file has determines its kind.
_KINDS_BY_KEY = {
    "ctc": "CTC recognizer",
    "decoder": "vision-language recognizer",
    "trocr": "TrOCR recognizer",
    "detector": "line detector",
    "language": "language model",
    "encoder": "encoder",
}


@dataclass(frozen=True)
class WeightsSummary:
    path: Path
    kind: str
    bytes: int
    values: int  # number of tensor elements, excluding n-grams
    charset: str | None
    ngrams: str  # "embedded" in this file, "separate" in a file beside it, or "none"
    origin: dict[str, Any]  # training metadata


def summarize_weights(path: Path) -> WeightsSummary:
    # These import torch, which inspecting a run does not need.
    from htrkit.data.training_history import TRAINING_KEY, VALIDATION_KEY
    from htrkit.models.serialization import read_weights
    from htrkit.storage.tensor_file import load_tensors
    from htrkit.tasks.pretraining_overlap import omit_signatures

    tensors, metadata = load_tensors(path)
    is_recognizer = "ctc" in metadata and "encoder" in metadata
    has_ngrams = is_recognizer and "beam" in read_weights(path).metadata
    hidden_keys = (TRAINING_KEY, VALIDATION_KEY, "tokenizer")
    return WeightsSummary(
        path,
        next((kind for key, kind in _KINDS_BY_KEY.items() if key in metadata), "tensor file"),
        path.stat().st_size,
        sum(tensor.numel() for name, tensor in tensors.items() if not name.startswith("ngrams.")),
        metadata.get("ctc", {}).get("charset"),
        "embedded" if "beam" in metadata else "separate" if has_ngrams else "none",
        {key: value for key, value in omit_signatures(metadata.get("origin", {})).items() if key not in hidden_keys},
    )

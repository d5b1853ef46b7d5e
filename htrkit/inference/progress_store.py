"""The record of the groups that `transcribe` has completed, from which it resumes."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from htrkit.core.archives import get_file_signature
from htrkit.core.errors import SkippedItem
from htrkit.core.filesystem import write_atomically
from htrkit.document.line_group import LineGroup
from htrkit.inference.inputs import InputGroup


@dataclass
class GroupSummary:
    recognized_count: int = 0
    preserved_count: int = 0
    character_count: int = 0  # in the recognized lines
    log_probability: float = 0.0  # of the recognized lines
    has_page_image: bool = False  # the group is a page whose image was decoded
    region_types: list[str] = field(default_factory=list)
    skipped: list[SkippedItem] = field(default_factory=list)


@dataclass
class GroupRecord:
    signature: str  # of everything that determines the output
    summary: GroupSummary
    fragment: str = ""
    identity: str = ""  # of the command and the page, whatever the state of the model and of the page's text


_RECORD_ADAPTER = TypeAdapter(GroupRecord)


def summarize_group(group: LineGroup) -> GroupSummary:
    predictions = [(len(line.text or ""), line.confidence) for line in group.lines if line.confidence is not None]
    return GroupSummary(
        recognized_count=len(predictions),
        preserved_count=sum(bool(line.text) and line.confidence is None for line in group.lines),
        character_count=sum(length for length, _ in predictions),
        log_probability=sum(length * math.log(max(confidence, 1e-6)) for length, confidence in predictions),
        has_page_image=group.image_size is not None,
        region_types=list(group.region_types),
        skipped=list(group.skipped),
    )


def compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


def compute_signature(group: InputGroup, settings_digest: str) -> str:
    files = [(path.absolute(), _get_signature_if_readable(path)) for path in group.paths]
    return compute_digest(settings_digest, group.name, group.frame_index, files)


def _get_signature_if_readable(path: Path) -> object:
    try:
        return get_file_signature(path)
    except OSError:
        return None


def read_record(path: Path) -> GroupRecord | None:
    """Return None if the record is missing or corrupt: its group is then recognized again."""
    try:
        return _RECORD_ADAPTER.validate_python(json.loads(path.read_bytes()))
    except (OSError, ValueError, ValidationError):
        return None


def write_record(path: Path, record: GroupRecord) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(_RECORD_ADAPTER.dump_python(record)), "ascii")

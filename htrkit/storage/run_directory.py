"""The run directory: its file names, record and lock. This module does not import torch, so results load quickly."""

import json
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath, list_visible_entries, lock_directory, remove_outputs, write_text
from htrkit.core.output_ledger import OutputState, get_output_state, require_replaceable
from htrkit.core.serialization import read_json, require_same_settings, write_json
from htrkit.core.version import __version__

FORMAT_VERSION = 1

RECORD_FILE = "run.json"
RESULT_FILE = "result.json"
METRICS_FILE = "metrics.jsonl"
WEIGHTS_FILE = "weights.safetensors"
NGRAMS_FILE = "ngrams.safetensors"
STATE_FILE = "state.safetensors"
TOKENIZER_FILE = "tokenizer.json"
RECONSTRUCTIONS_FILE = "reconstructions.png"
BASIS_FILE = "basis.safetensors"
SPECTRUM_FILE = "spectrum.png"
EIGEN_IMAGES_FILE = "eigen-images.png"
SWEEP_FILE = "sweep.png"

HEADS_DIRECTORY = "heads"
PREDICTIONS_DIRECTORY = "predictions"
MILESTONES_DIRECTORY = "milestones"
TENSORBOARD_DIRECTORY = "tensorboard"
TOKENS_DIRECTORY = "tokens"
STAGES_DIRECTORY = "stages"
NEXT_ROUND_DIRECTORY = "next"
STATES_DIRECTORY = "states"  # one checkpoint per stage, while stages train concurrently

_EVENT_FILE_PREFIX = "events.out.tfevents."
# Every file that a run can write. Other files in a run directory are never deleted.
_OUTPUT_PATTERNS = (
    RESULT_FILE,
    METRICS_FILE,
    WEIGHTS_FILE,
    NGRAMS_FILE,
    STATE_FILE,
    TOKENIZER_FILE,
    RECONSTRUCTIONS_FILE,
    BASIS_FILE,
    SPECTRUM_FILE,
    EIGEN_IMAGES_FILE,
    SWEEP_FILE,
    f"{HEADS_DIRECTORY}/*.safetensors",
    f"{PREDICTIONS_DIRECTORY}/*.jsonl",
    f"{MILESTONES_DIRECTORY}/step-*.safetensors",
    f"{TENSORBOARD_DIRECTORY}/**/{_EVENT_FILE_PREFIX}*",
    f"{TOKENS_DIRECTORY}/*.u16",
    f"{STATES_DIRECTORY}/*.safetensors",
    f"{STAGES_DIRECTORY}/0/*.safetensors",  # the starting model, which is not a nested run
)
_NESTED_RUN_PATTERNS = (f"{STAGES_DIRECTORY}/[0-9]*", NEXT_ROUND_DIRECTORY)


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def read_record(self) -> dict[str, Any]:
        """Return run.json: the resolved `settings`, plus `about`, `inputs` and `versions`, which are not compared."""
        if not self.path.exists():
            raise UserError(
                f"{self.path}: no such run; `htrkit report` lists the runs, and `htrkit pretrain` creates one"
            )
        if not (self.path / RECORD_FILE).exists():
            raise UserError(
                f"{self.path}: not a run (no {RECORD_FILE}); specify the output directory of a training command"
            )
        return read_json(self.path / RECORD_FILE, FORMAT_VERSION)

    def read_result_json(self) -> dict[str, Any] | None:
        return read_json(self.path / RESULT_FILE) if (self.path / RESULT_FILE).exists() else None

    def write_result(self, result: Mapping[str, Any]) -> None:
        """Write `result` without its `path` key, so that the directory can be moved."""
        write_json(self.path / RESULT_FILE, {key: value for key, value in result.items() if key != "path"})

    def read_rows(self, name: StrPath) -> list[dict[str, Any]]:
        """Read a JSON Lines file. A missing file has no rows."""
        path = self.path / name
        try:
            return [json.loads(row) for row in path.read_bytes().splitlines()] if path.exists() else []
        except ValueError as error:
            raise UserError(f"{path}: corrupt ({error}); restore it from a backup, or delete it") from error

    def write_rows(self, name: StrPath, rows: Iterable[Mapping[str, Any]]) -> None:
        write_text(self.path / name, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def list_run_outputs(directory: Path) -> list[Path]:
    """Return the files of the run in `directory` and of its nested runs, each run's record last.

    Raise `UserError` if one of them has changed since htrkit wrote it, or is another program's.
    """
    record_path = directory / RECORD_FILE
    if not record_path.exists():
        return []
    has_no_ledger = get_output_state(record_path) is OutputState.UNRECORDED and _has_keys(
        record_path.read_bytes(), {"format", "settings", "about", "inputs", "versions"}
    )

    def is_legacy_output(path: Path) -> bool:
        if path.name.startswith(_EVENT_FILE_PREFIX):  # written by TensorBoard, so never recorded
            return True
        if has_no_ledger and path.parent == directory / PREDICTIONS_DIRECTORY:
            return all(_has_keys(row, {"id", "text"}) for row in path.read_bytes().splitlines()[:1])
        return has_no_ledger

    paths = [path for pattern in _OUTPUT_PATTERNS for path in sorted(directory.glob(pattern))]
    require_replaceable([record_path, *paths], True, is_legacy_output)
    nested_runs = [path for pattern in _NESTED_RUN_PATTERNS for path in sorted(directory.glob(pattern))]
    return [*paths, *(path for run in nested_runs for path in list_run_outputs(run)), record_path]


def clear_run(directory: Path, keep_record: bool = False) -> None:
    """Delete the files that `list_run_outputs` returns, and the subdirectories that this leaves empty."""
    paths = list_run_outputs(directory)
    remove_outputs(paths[:-1] if keep_record else paths, directory)


def _has_keys(json_text: bytes, keys: set[str]) -> bool:
    try:
        return keys <= json.loads(json_text).keys()
    except (ValueError, AttributeError):
        return False


@contextmanager
def open_run(
    directory: Path,
    settings: Mapping[str, Any],
    inputs: Mapping[str, list[Path]],
    force: bool,
    metadata: Mapping[str, Any],
) -> Iterator[RunDirectory]:
    """Lock `directory`, and create a run with `settings` in it or resume the one that has the same settings."""
    run = RunDirectory(directory)
    with lock_directory(directory, [path for paths in inputs.values() for path in paths]):
        has_record = (directory / RECORD_FILE).exists()
        if not has_record and list_visible_entries(directory):
            raise UserError(f"{directory}: contains files that are not a run; specify another -o")
        if has_record and not force:
            require_same_settings(directory, run.read_record().get("settings", {}), settings)
        else:
            clear_run(directory, keep_record=True)
            versions = {"htrkit": __version__, "python": platform.python_version(), "torch": version("torch")}
            record = {"settings": settings, "about": metadata, "inputs": inputs, "versions": versions}
            write_json(directory / RECORD_FILE, {"format": FORMAT_VERSION, **record})
        yield run

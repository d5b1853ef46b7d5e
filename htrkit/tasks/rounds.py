"""Rounds of `htrkit train` in one run directory, which holds the old model until the new one is complete.

The first round trains in the run directory. A later round, or a restart with `force`, trains in a nested run. When that
finishes, it is renamed and its outputs are moved over the old ones. A killed process's moves are completed by the next.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from htrkit.core.errors import UserError
from htrkit.core.filesystem import lock_directory, move_output, remove_outputs, remove_path
from htrkit.core.serialization import require_same_settings
from htrkit.storage.results import TrainResult, read_result
from htrkit.storage.run_directory import (
    NEXT_ROUND_DIRECTORY,
    NGRAMS_FILE,
    RECORD_FILE,
    RESULT_FILE,
    STAGES_DIRECTORY,
    WEIGHTS_FILE,
    RunDirectory,
    list_run_outputs,
)
from htrkit.storage.tensor_file import load_tensors
from htrkit.tasks.run_lifecycle import RunSpec, execute_run

STARTING_WEIGHTS = Path(STAGES_DIRECTORY, "0", WEIGHTS_FILE)  # a round's copy of the recognizer that it starts from

_COMPLETED_DIRECTORY = ".completed"
_REPLACEMENT_ORDER = (WEIGHTS_FILE, NGRAMS_FILE, RESULT_FILE, RECORD_FILE)  # other files move after the first two


@dataclass(frozen=True)
class Round:
    run_directory: Path
    directory: Path  # where the round trains: `run_directory`, or a run nested in it
    number: int = 1
    starting_weights: Path | None = None  # None selects `--encoder` or the default
    record: dict[str, Any] = field(default_factory=dict)  # run.json of the round if it is stored, else of its parent
    is_stored: bool = False

    @property
    def is_legacy(self) -> bool:
        """Whether the round was stored by a release without rounds, whose splits and stages it must retain."""
        return self.is_stored and "round" not in self.record["about"]


def plan_round(run_directory: Path, fingerprints: Collection[str], dataset_name: str, force: bool) -> Round:
    """Find the stored round for the datasets with `fingerprints`, or else plan a new round."""
    if (run_directory / _COMPLETED_DIRECTORY).exists():
        with lock_directory(run_directory):
            _promote_completed_round(run_directory)
    pending_directory, weights_path = run_directory / NEXT_ROUND_DIRECTORY, run_directory / WEIGHTS_FILE
    if not (run_directory / RECORD_FILE).exists():
        return Round(run_directory, run_directory)
    if force:
        is_nested = weights_path.exists() and (pending_directory.exists() or not _is_resumable(run_directory))
        return Round(run_directory, pending_directory if is_nested else run_directory)
    for directory in (run_directory, pending_directory):
        record = RunDirectory(directory).read_record() if (directory / RECORD_FILE).exists() else {}
        has_same_data = set(record.get("settings", {}).get("data", "").split("+")) == set(fingerprints)
        if has_same_data and (stored_round := _load_round(run_directory, directory, record)):
            return stored_round

    record, result = RunDirectory(run_directory).read_record(), read_result(RunDirectory(run_directory))
    if not isinstance(result, TrainResult):
        return Round(run_directory, run_directory, record=record, is_stored=True)  # reported as a settings mismatch
    if result.finished or (weights_path.exists() and any(stage.kept and stage.steps for stage in result.stages)):
        return Round(run_directory, pending_directory, record["about"].get("round", 1) + 1, weights_path, record)
    require_same_settings(run_directory, {"dataset": record["about"]["dataset"]}, {"dataset": dataset_name})
    return Round(run_directory, run_directory)


def _load_round(run_directory: Path, directory: Path, record: dict[str, Any]) -> Round | None:
    """Return None if the round was killed before it had copied its starting model."""
    starting_weights = directory / STARTING_WEIGHTS if record["about"].get("starting_model") else None
    if starting_weights and not starting_weights.exists():
        if not read_result(RunDirectory(directory)).finished:
            return None
        starting_weights = directory / WEIGHTS_FILE  # the stages were deleted; this has the same architecture
    return Round(run_directory, directory, record["about"].get("round", 1), starting_weights, record, is_stored=True)


def execute_round(
    training_round: Round, run_spec: RunSpec, execute: Callable[[RunDirectory, TrainResult], TrainResult]
) -> TrainResult:
    """Create or resume the round. `run_spec.force` does not restart a round that the same forced command began."""
    run_directory, directory = training_round.run_directory, training_round.directory
    metadata = {**run_spec.metadata, "round": training_round.number, "forced": run_spec.force}
    restarts = not training_round.is_stored and not (run_spec.force and _was_started_by(directory, run_spec))
    run_spec = replace(run_spec, directory=directory, metadata=metadata, force=restarts)
    if directory == run_directory:
        return execute_run(run_spec, TrainResult, execute)
    with lock_directory(run_directory, [path for paths in run_spec.inputs.values() for path in paths]):
        list_run_outputs(run_directory)  # raises now, not after training, if an old output must not be replaced
        result = execute_run(run_spec, TrainResult, execute)
        directory.rename(run_directory / _COMPLETED_DIRECTORY)
        _promote_completed_round(run_directory)
    return replace(result, path=run_directory)


def _is_resumable(directory: Path) -> bool:
    """Return whether `directory` is an unfinished run with no corrupt file."""
    with suppress(UserError):
        if not read_result(RunDirectory(directory)).finished:
            for path in directory.rglob("*.safetensors"):
                load_tensors(path)
            return True
    return False


def _was_started_by(directory: Path, run_spec: RunSpec) -> bool:
    with suppress(UserError):
        record = RunDirectory(directory).read_record()
        require_same_settings(directory, record.get("settings", {}), run_spec.settings)
        return bool(record["about"].get("forced")) and _is_resumable(directory)
    return False


def _promote_completed_round(run_directory: Path) -> None:
    """Move the completed round's outputs into `run_directory`. It can be repeated after a kill at any point."""
    source = run_directory / _COMPLETED_DIRECTORY
    if (source / WEIGHTS_FILE).exists():
        replaced_paths = [run_directory / name for name in _REPLACEMENT_ORDER if (source / name).exists()]
        remove_outputs([path for path in list_run_outputs(run_directory) if path not in replaced_paths], run_directory)
    file_names = [str(path.relative_to(source)) for path in source.rglob("[!.]*") if path.is_file()]
    other_names = [name for name in file_names if name not in _REPLACEMENT_ORDER]
    for name in (*_REPLACEMENT_ORDER[:2], *other_names, *_REPLACEMENT_ORDER[2:]):
        if (source / name).exists():
            (run_directory / name).parent.mkdir(parents=True, exist_ok=True)
            move_output(source / name, run_directory / name)
    remove_path(source)

"""The lifecycle of a run: lock, compare settings, resume or skip, write the result, delete the training state."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from htrkit.core.console import log_message
from htrkit.core.filesystem import remove_path
from htrkit.runtime.context import ExecutionContext, create_execution_context
from htrkit.runtime.distributed import DistributedContext
from htrkit.storage.lineage import ANCESTORS_KEY, trace_ancestors
from htrkit.storage.results import Result, read_result
from htrkit.storage.run_directory import STATE_FILE, STATES_DIRECTORY, RunDirectory, open_run
from htrkit.tasks.options import TrainingOptions

ResultT = TypeVar("ResultT", bound=Result)


@dataclass(frozen=True)
class RunSpec:
    directory: Path
    settings: Mapping[str, Any]  # everything that determines the result; must match for a run to resume
    inputs: Mapping[str, list[Path]]
    metadata: Mapping[str, Any]  # stored, but not compared
    force: bool = False  # overwrite an existing run
    temporary_names: tuple[str, ...] = ()  # entries of `directory` that are deleted once the result is written


def create_context(options: TrainingOptions) -> ExecutionContext:
    return create_execution_context(options.device, options.precision, options.kernels)


def execute_run(
    run_spec: RunSpec,
    result_type: type[ResultT],
    execute: Callable[[RunDirectory, ResultT], ResultT],
    *,
    is_complete: Callable[[ResultT], bool] = lambda result: result.finished,
) -> ResultT:
    """Create or resume a run, holding the lock on its directory, and return its final result.

    `execute` receives the run and its stored, possibly partial result. It is not called if `is_complete` accepts that
    result. If it raises, the training state is retained, so that the next call resumes.
    """
    ancestors = trace_ancestors(run_spec.directory, run_spec.settings, run_spec.inputs, run_spec.metadata)
    metadata = {**run_spec.metadata, ANCESTORS_KEY: ancestors}
    with open_run(run_spec.directory, run_spec.settings, run_spec.inputs, run_spec.force, metadata) as run:
        stored_result = read_result(run)
        assert isinstance(stored_result, result_type)
        if is_complete(stored_result):
            log_message(f"{run.path}: already done")
            return stored_result
        result = replace(execute(run, stored_result), finished=True)
        run.write_result(asdict(result))
        for name in (STATE_FILE, STATES_DIRECTORY, *run_spec.temporary_names):
            remove_path(run.path / name)
        return result


def execute_distributed_run(
    run_spec: RunSpec,
    result_type: type[ResultT],
    execute: Callable[[RunDirectory, ResultT], ResultT],
    execute_replica: Callable[[], object],
    distributed: DistributedContext,
) -> ResultT:
    """Call `execute_run` on rank 0, which alone opens the run, and `execute_replica` on the other ranks.

    Rank 0 first broadcasts the result of a finished run, or None if training is required.
    """

    def start_replicas_and_execute(run: RunDirectory, result: ResultT) -> ResultT:
        distributed.broadcast_object(None)
        return execute(run, result)

    if distributed.is_main_rank:
        return distributed.broadcast_object(execute_run(run_spec, result_type, start_replicas_and_execute))
    result: ResultT | None = distributed.broadcast_object(None)
    if result is None:
        execute_replica()
        result = distributed.broadcast_object(None)
    assert result is not None
    return result

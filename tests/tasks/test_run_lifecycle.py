from dataclasses import asdict, replace

import pytest

from htrkit.core.errors import AbortedError
from htrkit.storage.results import PretrainResult
from htrkit.storage.run_directory import STATE_FILE, TOKENS_DIRECTORY
from htrkit.tasks.run_lifecycle import RunSpec, execute_run


@pytest.fixture
def run_spec(tmp_path):
    return RunSpec(tmp_path / "run", {"command": "pretrain"}, {}, {}, temporary_names=(TOKENS_DIRECTORY,))


def increment_steps(run, result):
    return replace(result, steps=result.steps + 1)


def test_state_and_temporary_files_are_retained_until_the_run_finishes(run_spec):
    temporary_paths = [run_spec.directory / STATE_FILE, run_spec.directory / TOKENS_DIRECTORY]

    def abort_after_five_steps(run, result):
        for path in temporary_paths:
            path.touch()
        run.write_result(asdict(replace(result, steps=5)))
        raise AbortedError("aborted")

    with pytest.raises(AbortedError):
        execute_run(run_spec, PretrainResult, abort_after_five_steps)
    assert all(path.exists() for path in temporary_paths)
    result = execute_run(run_spec, PretrainResult, increment_steps)
    assert (result.steps, result.finished) == (6, True)
    assert not any(path.exists() for path in temporary_paths)


def test_finished_run_is_executed_again_only_if_is_complete_rejects_it(run_spec):
    expected = execute_run(run_spec, PretrainResult, increment_steps)
    assert execute_run(run_spec, PretrainResult, increment_steps) == expected
    assert execute_run(run_spec, PretrainResult, increment_steps, is_complete=lambda _: False).steps == 2

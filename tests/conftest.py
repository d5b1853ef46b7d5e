import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import htrkit
from htrkit.cli import main
from htrkit_kernels import select
from tests.factories import SMALL_CRNN_SETTINGS, SMALL_SETTINGS, write_line_source

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolate_threads_and_cache(tmp_path_factory):
    """Use one thread, since parallel test processes would oversubscribe the CPU, and a temporary cache directory."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("HTRKIT_STATE_DIRECTORY", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolate_provenance_record(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HTRKIT_STATE_DIRECTORY", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(autouse=True)
def restore_reference_kernels():
    yield
    select("torch", torch.device("cpu"))


@pytest.fixture(scope="session")
def shared_data_directory():
    """The directory of real handwriting, fonts and books next to the checkout. Skips the test if it is absent."""
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.exists():
        pytest.skip("shared/data does not exist next to the checkout")
    return path


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    """A small dataset that a linear head can learn to read."""
    directory = tmp_path_factory.mktemp("lines")
    return htrkit.import_lines(write_line_source(directory / "source"), output=directory / "lines").path


@pytest.fixture(scope="session")
def encoder_run(dataset_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoder") / "mae"
    return htrkit.pretrain(
        "mae", dataset_directory, size="tiny", steps=10, settings=SMALL_SETTINGS, output=directory
    ).path


@pytest.fixture(scope="session")
def crnn_result(dataset_directory, tmp_path_factory):
    """A recognizer that reads the lines of `render_test_line`."""
    directory = tmp_path_factory.mktemp("crnn") / "run"
    return htrkit.finetune("crnn", dataset_directory, steps=250, settings=SMALL_CRNN_SETTINGS, output=directory)


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs the CLI in-process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["htrkit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(
            exit_code=exit_info.value.code or 0, stdout=stdout, stderr=stderr, json=lambda: json.loads(stdout)
        )

    return run_command

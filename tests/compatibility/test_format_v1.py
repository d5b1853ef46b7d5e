"""Datasets and runs written at commit 31a5b0b still load, transcribe and resume, and public names are unchanged.

A failure here means that users' stored files or scripts would break. Never regenerate the fixtures to fix one.
"""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest

import htrkit
from tests.compatibility import snapshots
from tests.compatibility.commands import (
    DATASET_COMMANDS,
    OTHER_COMMANDS,
    RUN_COMMANDS,
    UNFINISHED_RUNS,
    create_dataset,
    resume_training,
    run_command,
    run_training,
)

EXPECTED = json.loads(lzma.decompress((snapshots.FIXTURE_DIRECTORY / "expected.json.xz").read_bytes()))
RELATIVE_TOLERANCE = 2e-3  # CPUs and releases sum in different orders, and Adam amplifies the rounding


def assert_close(actual, expected, name):
    error = np.linalg.norm(np.subtract(actual, expected))
    assert error <= RELATIVE_TOLERANCE * np.linalg.norm(expected), name


def assert_contains(actual, expected, path=""):
    """Compare two JSON values, allowing additional keys in `actual`."""
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert_contains(actual[key], item, f"{path}.{key}")
    elif isinstance(expected, list):
        for actual_item, item in zip(actual, expected, strict=True):
            assert_contains(actual_item, item, path)
    else:
        assert actual == expected, path


def assert_format_retained(directory, expected_files):
    actual_files = snapshots.describe_directory(directory)
    assert not expected_files.keys() - actual_files.keys()
    for file_name, expected_names in expected_files.items():
        assert not set(expected_names) - set(actual_files[file_name]), file_name


def skip_if_extra_is_missing(run_name):
    if run_name == "trocr":
        pytest.importorskip("transformers")


@pytest.mark.parametrize("name", DATASET_COMMANDS)
def test_stored_dataset_decodes_to_the_same_lines(name):
    assert snapshots.summarize_dataset(f"data/{name}") == EXPECTED["lines"][name]


def test_render_accepts_its_stored_dataset():
    create_dataset("rendered", "data")
    assert snapshots.summarize_dataset("data/rendered") == EXPECTED["lines"]["rendered"]


@pytest.mark.parametrize("name", DATASET_COMMANDS)
def test_new_dataset_retains_its_format_and_json_keys(name):
    output = create_dataset(name, "new")
    assert not set(EXPECTED["json_keys"][name]) - snapshots.collect_key_paths(output)
    assert_format_retained(f"new/{name}", EXPECTED["formats"][name])


@pytest.mark.parametrize("name", RUN_COMMANDS)
def test_finished_run_returns_its_stored_result_without_training(name):
    skip_if_extra_is_missing(name)
    result_path = Path("runs", name, "result.json")
    stored_result, modification_time = json.loads(result_path.read_bytes()), result_path.stat().st_mtime_ns
    assert_contains(run_training(name, "runs"), stored_result)
    assert_contains(run_command(f"inspect runs/{name}"), stored_result)
    assert result_path.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize("name", EXPECTED["features"])
def test_stored_encoder_computes_the_same_features(name):
    assert_close(snapshots.summarize_features(f"runs/{name}"), EXPECTED["features"][name], name)


@pytest.mark.parametrize("name", EXPECTED["transcriptions"])
def test_stored_recognizer_transcribes_the_same_text(name):
    skip_if_extra_is_missing(name)
    expected = [[text, pytest.approx(confidence, rel=1e-3)] for text, confidence in EXPECTED["transcriptions"][name]]
    assert snapshots.transcribe_test_lines(f"runs/{name}") == expected


@pytest.mark.parametrize("name", UNFINISHED_RUNS)
def test_unfinished_run_resumes_to_the_same_weights(name):
    """The stored tensors are rounded, so a run that restarted from step 0 would miss the tolerance."""
    assert resume_training(name)["finished"]
    actual, expected = snapshots.summarize_weights(f"unfinished/{name}"), EXPECTED["resumed_weights"][name]
    assert actual.keys() == expected.keys()
    for tensor_name, expected_summary in expected.items():
        assert_close(actual[tensor_name], expected_summary, tensor_name)


@pytest.mark.parametrize("name", RUN_COMMANDS)
def test_new_run_retains_tensor_names_settings_keys_and_json_keys(name):
    skip_if_extra_is_missing(name)
    output = run_training(name, "new", steps=snapshots.NEW_RUN_STEPS)
    assert not set(EXPECTED["json_keys"][name]) - snapshots.collect_key_paths(output)
    assert_format_retained(f"new/{name}", EXPECTED["formats"][name])


@pytest.mark.parametrize("name", OTHER_COMMANDS)
def test_command_retains_its_json_keys_csv_columns_and_job_names(name):
    output = run_command(OTHER_COMMANDS[name])
    assert not set(EXPECTED["json_keys"][name]) - snapshots.collect_key_paths(output)
    if name == "report":
        columns = Path("new/report.csv").read_text(encoding="utf-8-sig").splitlines()[0].split(",")
        assert not set(EXPECTED["csv_columns"]) - set(columns)
    if name == "study":  # a job's name contains a hash of its arguments and is the name of its output directory
        for job, stored_name in zip(output["jobs"], EXPECTED["study_jobs"], strict=True):
            # The study changes the encoder's depth, which its stored random controls ignored.
            assert (job["name"] == stored_name) != ("-random-" in stored_name)


@pytest.mark.parametrize("name", EXPECTED["parameters"])
def test_exported_function_retains_its_parameter_names(name):
    assert name in dir(htrkit)
    assert not set(EXPECTED["parameters"][name]) - set(snapshots.list_parameter_names(name))

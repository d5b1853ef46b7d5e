"""Checkpointing and resuming after signals, kills, a full disk, divergence and corruption."""

import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors import SafetensorError

import htrkit
from htrkit.core.errors import AbortedError
from htrkit.core.filesystem import lock_directory
from htrkit.objectives import OBJECTIVES
from htrkit.storage import tensor_file
from htrkit.storage.run_directory import RunDirectory
from htrkit.storage.tensor_file import load_tensors
from htrkit.training import loop
from htrkit.training.step import TrainingStep
from tests.factories import SMALL_FLAGS, SMALL_SETTINGS

QUICK_PROBE = {"every": 5, "probe_steps": 5, "augmentation": 1}


@pytest.fixture
def pretrain(dataset_directory, tmp_path):
    def run_pretraining(name="run", method="mae", **options):
        options = {"steps": 12, "settings": SMALL_SETTINGS | QUICK_PROBE, "device": "cpu"} | options
        return htrkit.pretrain(method, dataset_directory, size="tiny", output=tmp_path / name, **options)

    return run_pretraining


@pytest.fixture
def inject_before_step(monkeypatch):
    """Run `action` once, before the given pretraining step. Every step is checkpointed."""
    monkeypatch.setattr(loop, "_MAX_CHECKPOINT_BYTES_PER_SECOND", float("inf"))
    original_call = TrainingStep.__call__

    def register_action(step_index, action):
        steps = iter(range(1, 10**6))

        def patched_call(step, batches):
            if hasattr(step.model, "encoder") and next(steps) == step_index:
                action(step)
            return original_call(step, batches)

        monkeypatch.setattr(TrainingStep, "__call__", patched_call)

    return register_action


def assert_same_run(first, second):
    assert first.loss_last == second.loss_last
    weights = [load_tensors(result.path / "weights.safetensors")[0] for result in (first, second)]
    assert all(torch.equal(tensor, weights[1][name]) for name, tensor in weights[0].items())
    metrics = [
        [row | {"seconds": 0} for row in RunDirectory(result.path).read_rows("metrics.jsonl")]
        for result in (first, second)
    ]
    assert metrics[0] == metrics[1]


@pytest.mark.parametrize(
    ("method", "name"), list(zip(OBJECTIVES, ["SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"] * 2, strict=False))
)
def test_a_signal_saves_and_resuming_matches_an_uninterrupted_run(pretrain, inject_before_step, tmp_path, method, name):
    uninterrupted = pretrain("uninterrupted", method)
    inject_before_step(7, lambda _: signal.raise_signal(getattr(signal, name)))
    with pytest.raises(AbortedError, match="saved at step 7"):
        pretrain(method=method)
    stopped = htrkit.inspect(tmp_path / "run")
    assert (stopped.steps, stopped.finished) == (7, False)
    resumed = pretrain(method=method)
    assert resumed.resumed_from == 7
    assert_same_run(resumed, uninterrupted)


def test_a_schedulers_own_handler_runs_after_the_save(pretrain, inject_before_step, tmp_path):
    saved_steps = []
    previous_handler = signal.signal(
        signal.SIGUSR2, lambda *_: saved_steps.append(htrkit.inspect(tmp_path / "run").steps)
    )
    inject_before_step(3, lambda _: signal.raise_signal(signal.SIGUSR2))
    try:
        with pytest.raises(AbortedError):
            pretrain()
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)
    assert saved_steps == [3]


def test_kill_9_leaves_a_lock_and_a_run_that_resumes_exactly(pretrain, dataset_directory, tmp_path):
    command = [
        sys.executable,
        "-m",
        "htrkit",
        "pretrain",
        "mae",
        dataset_directory,
        "--steps=150",
        "--device=cpu",
        *SMALL_FLAGS,
    ]
    with subprocess.Popen([*command, "-o", tmp_path / "run"]) as process:
        while not (tmp_path / "run" / "state.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    resumed = pretrain(steps=150, settings=SMALL_SETTINGS)
    assert resumed.resumed_from > 0
    assert_same_run(resumed, pretrain("uninterrupted", steps=150, settings=SMALL_SETTINGS))


def test_a_full_disk_keeps_the_last_checkpoint(pretrain, inject_before_step, monkeypatch, tmp_path):
    def write_partially(tensors, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        inject_before_step(4, lambda _: patch.setattr(tensor_file, "save_file", write_partially))
        with pytest.raises(OSError, match="space") as raised:
            pretrain()
    assert raised.value.errno == errno.ENOSPC
    assert not list((tmp_path / "run").glob(".*partial"))
    resumed = pretrain()
    assert resumed.resumed_from == 3
    assert_same_run(resumed, pretrain("uninterrupted"))


def inject_nan(step):
    step.model.decoder.mask_token.data.fill_(torch.nan)


def exhaust_memory(step):
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("action", "expected_message"), [(inject_nan, "NaN.*--set lr="), (exhaust_memory, "memory.*--accumulate")]
)
def test_nan_or_no_memory_stops_with_the_last_good_checkpoint(
    pretrain, inject_before_step, tmp_path, action, expected_message
):
    inject_before_step(4, action)
    with pytest.raises(AbortedError, match=expected_message):
        pretrain()
    tensors, metadata = load_tensors(tmp_path / "run" / "state.safetensors")
    assert metadata["progress"]["step"] == 3
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert pretrain(accumulate=2, precision="fp32").resumed_from == 3  # neither option is a stored setting


@pytest.mark.parametrize("corrupt_bytes", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_corrupt_checkpoint_is_named(pretrain, inject_before_step, tmp_path, corrupt_bytes):
    inject_before_step(2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(AbortedError):
        pretrain()
    state = tmp_path / "run" / "state.safetensors"
    state.write_bytes(corrupt_bytes(state.read_bytes()))
    with pytest.raises(htrkit.UserError, match=r"state\.safetensors: corrupt"):
        pretrain()


def test_a_run_of_a_newer_format_is_named(pretrain):
    record = pretrain(steps=1).path / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(htrkit.UserError, match=r"run\.json.*upgrade"):
        pretrain(steps=1)


def test_two_jobs_cannot_write_one_directory(pretrain, tmp_path):
    with lock_directory(tmp_path / "run"), pytest.raises(htrkit.UserError, match="run: another htrkit"):
        pretrain()


def test_minutes_end_the_run_by_the_clock_with_the_schedule_complete(pretrain, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": staticmethod(lambda: 3.0 * next(ticks))}))
    result = pretrain(steps=None, minutes=1, settings=SMALL_SETTINGS)
    learning_rates = [row["lr"] for row in RunDirectory(result.path).read_rows("metrics.jsonl")]
    assert (result.steps, result.lines_per_second) == (20, pytest.approx(4 / 3))
    assert learning_rates[-1] < max(learning_rates) / 50

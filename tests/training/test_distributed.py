import subprocess
import sys
from pathlib import Path

import pytest
import torch

import htrkit
from htrkit.storage.run_directory import RunDirectory
from tests.factories import compute_relative_error
from tests.training.distributed_worker import compute_gradients, run_finetuning, run_pretraining


def test_two_ranks_match_one_process_and_resume_at_either_world_size(dataset_directory, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback_options = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    worker = ["-m", "tests.training.distributed_worker", dataset_directory, tmp_path]
    subprocess.run([*torchrun, *loopback_options, *worker], check=True, cwd=Path(__file__).parents[2], timeout=240)

    for rank in range(2):
        assert "gloo" not in (tmp_path / f"threads{rank}.txt").read_text()
        for name, (loss, gradient) in torch.load(tmp_path / f"rank{rank}.pt").items():
            expected_loss, expected = compute_gradients(name.replace("accumulated", "mae"), dataset_directory)
            assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-4), name
            assert compute_relative_error(gradient, expected) < 2e-3, name

    resumed, uninterrupted = (htrkit.inspect(tmp_path / name) for name in ("two", "two uninterrupted"))
    assert (resumed.resumed_from, resumed.steps, resumed.loss_last) == (4, 10, uninterrupted.loss_last)
    single_process = run_pretraining(dataset_directory, tmp_path / "two then one")
    assert (single_process.resumed_from, single_process.loss_last) == (
        4,
        pytest.approx(uninterrupted.loss_last, rel=1e-3),
    )

    run_finetuning(dataset_directory, tmp_path / "finetuned alone")
    losses, expected_losses = (
        [row["loss"] for row in RunDirectory(tmp_path / name).read_rows("metrics.jsonl")]
        for name in ("finetuned", "finetuned alone")
    )
    assert htrkit.inspect(tmp_path / "finetuned").finished
    assert losses == pytest.approx(expected_losses, rel=1e-3)

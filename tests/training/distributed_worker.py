"""The program that the distributed test starts under torchrun. The test also calls its functions directly."""

import atexit
import os
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import htrkit
from htrkit.core.errors import AbortedError
from htrkit.data.line_transform import LineTransform
from htrkit.data.sampling import DatasetSubset, Sampler
from htrkit.data.tokenization import pack_texts, train_tokenizer
from htrkit.runtime.context import create_execution_context
from htrkit.training.optimizer import Optimizer
from htrkit.training.step import TrainingStep
from tests.factories import SMALL_SETTINGS, make_small_objective


def compute_gradients(method, dataset_directory, accumulation_steps=1):
    """Return the loss and the mean gradient of a batch of 7, which two ranks split unevenly."""
    context, (objective, settings) = (
        create_execution_context("cpu", "fp32"),
        make_small_objective(method, augmentation=int(method == "moco")),
    )
    tokenize = partial(pack_texts, train_tokenizer([], 300))
    sampler = Sampler(
        [DatasetSubset(htrkit.Dataset(dataset_directory), np.arange(48))], 7, 0, LineTransform(), 8, tokenize
    )
    sampler.rank, sampler.world_size, sampler.accumulation_steps = (
        context.distributed.rank,
        context.distributed.world_size,
        accumulation_steps,
    )
    loss, terms = TrainingStep(
        objective, Optimizer(objective, settings.optimiser, context.dtype), context
    ).accumulate_gradients(sampler(3))
    return loss, torch.cat([p.grad.flatten() for p in objective.parameters() if p.requires_grad]) / terms


def run_pretraining(dataset_directory, output_directory):
    options = {"size": "tiny", "steps": 10, "settings": SMALL_SETTINGS, "device": "cpu", "precision": "fp32"}
    return htrkit.pretrain("siglip", dataset_directory, **options, output=output_directory)


def run_finetuning(dataset_directory, output_directory):
    """A ViT without dropout, whose steps do not depend on how the batch is split among ranks."""
    options = {"size": "tiny", "steps": 3, "settings": {"batch": 5, "checks": 1, "hidden": 8}, "device": "cpu"}
    return htrkit.finetune("random", dataset_directory, **options, precision="fp32", output=output_directory)


def interrupt_at_step(step_index, dataset_directory, output_directory):
    """Run pretraining, and raise SIGTERM on the last rank only before step `step_index`."""
    original_call, steps = TrainingStep.__call__, iter(range(1, 99))

    def patched_call(step, batches):
        if next(steps) == step_index and step.context.distributed.rank == step.context.distributed.world_size - 1:
            signal.raise_signal(signal.SIGTERM)
        return original_call(step, batches)

    TrainingStep.__call__ = patched_call
    try:
        run_pretraining(dataset_directory, output_directory)
    except AbortedError:
        return
    finally:
        TrainingStep.__call__ = original_call
    raise AssertionError("the run did not stop")


def write_thread_names(output_directory):
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    (output_directory / f"threads{os.environ['RANK']}.txt").write_text("".join(names))


if __name__ == "__main__":
    dataset_directory, output_directory = map(Path, sys.argv[1:])
    atexit.register(write_thread_names, output_directory)  # atexit runs handlers in reverse order
    results = {method: compute_gradients(method, dataset_directory) for method in ("mae", "siglip", "moco")}
    results["accumulated"] = compute_gradients("mae", dataset_directory, accumulation_steps=2)
    torch.save(results, output_directory / f"rank{create_execution_context('cpu').distributed.rank}.pt")
    for name in ("two", "two then one"):
        interrupt_at_step(4, dataset_directory, output_directory / name)
    run_pretraining(dataset_directory, output_directory / "two")
    run_pretraining(dataset_directory, output_directory / "two uninterrupted")
    run_finetuning(dataset_directory, output_directory / "finetuned")

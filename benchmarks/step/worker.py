"""Time one implementation of one objective in a separate process, and print the result as JSON."""

import json
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import htrkit
from benchmarks.measure import get_peak_rss, synchronize_device
from benchmarks.step.reference_models import MODELS, Block, PaddedBatch, ReferenceOptimizer, pad_batch
from htrkit.data.batch import map_tensors, pack_images, to_device
from htrkit.data.line_transform import LineTransform, count_strips
from htrkit.data.tokenization import pack_texts, train_tokenizer
from htrkit.objectives import OBJECTIVES
from htrkit.runtime.context import has_fast_bf16
from htrkit.tasks.pretraining_settings import resolve_pretraining_settings

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if has_fast_bf16(DEVICE) else torch.float32
PREFETCH_COUNT = 8


@dataclass(frozen=True)
class Implementation:
    canvas: bool
    is_baseline: bool = True
    compile_mode: str | None = None


IMPLEMENTATIONS = {
    "eager": Implementation(canvas=True),
    "compile": Implementation(canvas=True, compile_mode="default"),
    "max-autotune": Implementation(canvas=True, compile_mode="max-autotune"),
    "htrkit-canvas": Implementation(canvas=True, is_baseline=False),
    "eager-by-width": Implementation(canvas=False),
    "compile-by-width": Implementation(canvas=False, compile_mode="default"),
    "htrkit": Implementation(canvas=False, is_baseline=False),
}


def resolve_settings(method, size, canvas):
    return resolve_pretraining_settings(OBJECTIVES[method], "paper" if canvas else "default", size, False)


def count_flops_per_line(method, size, canvas, dataset):
    """Count the forward and backward FLOPs of one line, at the canvas width or at the dataset's mean width."""
    settings = resolve_settings(method, size, canvas)
    batch_size, widths = settings.optimiser.batch, dataset.widths[dataset.get_split_indices("train")]
    strip_count = 256 if canvas else round(count_strips(widths.astype(int)).mean())
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        strips = torch.zeros(batch_size, strip_count, 256, dtype=torch.uint8)
        tokens = torch.zeros(batch_size, 16, dtype=torch.long)
        model = MODELS[method](settings.encoder, settings.objective)
        model(PaddedBatch(strips, None, tokens, tokens[:, 0])).backward()
    return counter.get_total_flops() / batch_size


def run_htrkit(method, size, implementation, dataset_path, steps):
    """Run `pretrain` itself, including augmentation, metrics and checkpoints."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        recipe = "paper" if implementation.canvas else "default"
        options = {"size": size, "steps": steps, "recipe": recipe, "settings": {"every": 0}}
        result = htrkit.pretrain(method, dataset_path, **options, output=Path(temporary_directory, "run"))
    return {"lines_per_second": result.lines_per_second, "kernels": result.kernels, "replayed": result.replayed}


def create_baseline_loader(dataset, batch_size, canvas, with_text):
    """Return a function from step to batch: shuffled lines if `canvas` is set, otherwise lines bucketed by width."""
    train_indices = dataset.get_split_indices("train", labeled_only=with_text)
    if canvas:
        ordered_indices = np.random.default_rng(0).permutation(train_indices)
    else:
        ordered_indices = train_indices[np.argsort(dataset.widths[train_indices], kind="stable")]
    batches = ordered_indices[: len(ordered_indices) // batch_size * batch_size].reshape(-1, batch_size)
    tokenizer = train_tokenizer(dataset.read_strings("text", train_indices), 8192) if with_text else None

    def load_batch(step):
        # A golden-ratio sequence, so that a few batches cover the range of widths evenly.
        indices = batches[int((0.5 + step * 0.618034) % 1 * len(batches))]
        batch = pack_images(dataset.read_images(indices), indices, line_transform=LineTransform(canvas))
        if tokenizer:
            batch = replace(batch, texts=pack_texts(tokenizer, dataset.read_strings("text", indices)))
        batch = pad_batch(batch, multiple=8)
        return map_tensors(batch, torch.Tensor.pin_memory) if DEVICE.type == "cuda" else batch

    return load_batch


def run_baseline(method, size, implementation, dataset_path, steps, on_step=lambda batch_size: None):
    settings = resolve_settings(method, size, implementation.canvas)
    batch_size, dataset = settings.optimiser.batch, htrkit.Dataset(dataset_path)
    load_batch = create_baseline_loader(dataset, batch_size, implementation.canvas, OBJECTIVES[method].needs_text)
    model = MODELS[method](settings.encoder, settings.objective).to(DEVICE)
    fused = None if implementation == IMPLEMENTATIONS["eager"] else True
    optimizer = ReferenceOptimizer(model, settings.optimiser, fused)
    if implementation.compile_mode:
        # A CPU has no kernel launch overhead, and all layers share one compiled block.
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        for module in [model] if DEVICE.type == "cuda" else blocks:
            module.compile(mode=implementation.compile_mode)
    has_dynamic_shapes = implementation.compile_mode and not implementation.canvas
    warmup_steps = 20 if DEVICE.type == "cuda" else 3 if has_dynamic_shapes else 1
    with ThreadPoolExecutor(2) as executor:
        pending_batches = deque(executor.submit(load_batch, step) for step in range(PREFETCH_COUNT))
        for step in range(warmup_steps + steps):
            on_step(batch_size)
            if step == warmup_steps:
                synchronize_device(DEVICE)
                start_time = time.perf_counter()
            pending_batches.append(executor.submit(load_batch, step + PREFETCH_COUNT))
            batch = to_device(pending_batches.popleft().result(), DEVICE)
            with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
                loss = model(batch)
            loss.backward()
            optimizer(1e-5, 0.999)
    synchronize_device(DEVICE)
    return {"lines_per_second": steps * batch_size / (time.perf_counter() - start_time)}


def main(method, size, name, dataset_path, steps):
    implementation = IMPLEMENTATIONS[name]
    run_implementation = run_baseline if implementation.is_baseline else run_htrkit
    result = run_implementation(method, size, implementation, dataset_path, int(steps))
    peak_bytes = torch.cuda.max_memory_reserved() if DEVICE.type == "cuda" else get_peak_rss()
    print(json.dumps(result | {"peak_bytes": peak_bytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])

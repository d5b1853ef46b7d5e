"""Measure this machine's throughput with short microbenchmarks, to convert a cost estimate into seconds."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from htrkit.data.batch import pack_images, to_device
from htrkit.data.shard import INK_CODEC, write_shard
from htrkit.imaging.constants import HEIGHT, STRIP_WIDTH
from htrkit.models.ctc_head import CtcHead
from htrkit.models.encoder import SIZES, Encoder
from htrkit.runtime.context import ExecutionContext
from htrkit.studies.cost_model import CostEstimate
from htrkit.synthesis.fonts import load_fonts
from htrkit.synthesis.page_renderer import SyntheticPage, render_page

_JOB_STARTUP_SECONDS = 2
_MEASUREMENT_SECONDS = 0.5
_STRIPS_PER_LINE = 256
_LINES_PER_PAGE = 32
_SAMPLE_TEXT = "a line about as long as any other one is"


@dataclass(frozen=True)
class Throughput:
    """The time per unit of each quantity in a `CostEstimate`. A MAC is a multiply-accumulate operation."""

    seconds_per_transformer_mac: float
    seconds_per_recurrent_mac: float
    seconds_per_line: float

    def estimate_seconds(self, cost: CostEstimate) -> float:
        compute_seconds = (
            cost.transformer_macs * self.seconds_per_transformer_mac
            + cost.recurrent_macs * self.seconds_per_recurrent_mac
            + cost.line_count * self.seconds_per_line
        )
        return _JOB_STARTUP_SECONDS + 60 * cost.budget_minutes + compute_seconds


def measure_throughput(model_size: str, context: ExecutionContext) -> Throughput:
    batch_size = 4 if context.device.type == "cpu" else 64
    settings = replace(SIZES[model_size], depth=2)
    encoder, head = Encoder(settings).to(context.device), CtcHead(settings.width, 128, "ab").to(context.device)
    images = np.random.default_rng(0).integers(0, 256, (batch_size, HEIGHT, STRIP_WIDTH * _STRIPS_PER_LINE), np.uint8)
    batch = to_device(pack_images(list(images), np.arange(batch_size)), context.device)
    features = torch.randn(batch.packing.rows, settings.width, device=context.device)

    def measure_seconds_per_mac(model: nn.Module, forward: Callable[[], Tensor]) -> float:
        def run_step() -> None:
            with context.autocast():
                loss = forward().float().square().mean()
            loss.backward()
            loss.item()  # synchronizes with the GPU

        parameter_count = sum(map(Tensor.numel, model.parameters()))
        return _measure_mean_seconds(run_step) / (batch_size * _STRIPS_PER_LINE) / parameter_count

    return Throughput(
        measure_seconds_per_mac(encoder, lambda: encoder.encode_batch(batch)),
        measure_seconds_per_mac(head, lambda: head(features, batch.packing)),
        _measure_seconds_per_rendered_line(),
    )


def _measure_seconds_per_rendered_line() -> float:
    font = load_fonts([], 1)[0][0]
    page = SyntheticPage("", 0, font, "en", [(_SAMPLE_TEXT, "train")] * _LINES_PER_PAGE)
    with tempfile.TemporaryDirectory() as temporary_directory:
        shard_path = Path(temporary_directory, "shard")
        return _measure_mean_seconds(lambda: write_shard(shard_path, render_page(page), INK_CODEC)) / _LINES_PER_PAGE


def _measure_mean_seconds(function: Callable[[], object]) -> float:
    """Return the mean duration of `function`, after one warmup call."""
    function()
    start_time, call_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < _MEASUREMENT_SECONDS:
        function()
        call_count += 1
    return (time.perf_counter() - start_time) / call_count

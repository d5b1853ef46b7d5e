from collections.abc import Iterator

import torch.nn.functional as F

from benchmarks.kernels.case import BenchmarkCase, Implementation, MinimumCost, ProblemSize
from htrkit_kernels.sample_inputs import make_ctc_loss_inputs


def convert_inputs(logits, packing, targets, target_packing):
    return logits, packing.lengths.tolist(), targets, target_packing.lengths.tolist()


def compute_eager(logits, frame_counts, targets, symbol_counts):
    log_probs = logits.float().log_softmax(1).unflatten(0, (len(frame_counts), -1)).transpose(0, 1)
    return F.ctc_loss(log_probs, targets, frame_counts, symbol_counts, logits.shape[1] - 1, "none", True)


def generate_cases(size: ProblemSize) -> Iterator[BenchmarkCase]:
    inputs = make_ctc_loss_inputs(size.dtype, [256] * size.line_count, [50] * size.line_count, 100)
    baselines = (Implementation("eager", compute_eager, convert_inputs=convert_inputs),)
    costs = MinimumCost(inputs[0].nbytes), MinimumCost(2 * inputs[0].nbytes)
    yield BenchmarkCase(f"{size.line_count} lines of 50 symbols, 100 classes", inputs, baselines, *costs)

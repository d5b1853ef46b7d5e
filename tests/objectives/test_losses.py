"""Compare each loss with a reference computed in plain Python from the networks' outputs."""

import math
from statistics import fmean, pstdev

import pytest
import torch

from htrkit.data.line_transform import LineTransform
from htrkit.objectives.masking import sample_random_mask, sample_span_masks
from tests.factories import compute_mean_loss, make_noise_batch, make_small_objective

LINE_WIDTHS = [80, 31, 52]


def get_line_rows(batch):
    offsets = batch.packing.offsets.tolist()
    return [range(offsets[line], offsets[line + 1]) for line in range(batch.packing.lines)]


def record_outputs(module):
    """Return a list to which a forward hook appends each output of `module`."""
    outputs = []
    module.register_forward_hook(lambda _, __, output: outputs.append(output))
    return outputs


def compute_cosine(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


@pytest.mark.parametrize(("method", "ratio", "power"), [("mae", 0.75, 2), ("simmim", 0.6, 1)])
def test_pixel_losses_average_over_masked_pixels_only(method, ratio, power):
    objective, _ = make_small_objective(method, mask_ratio=ratio)
    batch, outputs = make_noise_batch(LINE_WIDTHS, buckets_per_octave=2), record_outputs(objective.decoder)
    loss = compute_mean_loss(objective, batch)
    masked = sample_random_mask(batch, ratio).nonzero().flatten().tolist()
    assert len(masked) == sum(math.floor(strips * ratio) for strips in (20, 8, 13))
    pairs = [pair for row in masked for pair in zip(outputs[0][row].tolist(), batch.strips[row].tolist(), strict=True)]
    assert loss.item() == pytest.approx(
        fmean(abs(prediction - pixel / 255) ** power for prediction, pixel in pairs), rel=1e-5
    )


@pytest.mark.parametrize(("method", "layers", "context_weight"), [("ijepa", 1, 0), ("vjepa2", 4, 0.5)])
def test_jepa_losses_average_within_spans_and_then_across_spans(method, layers, context_weight):
    objective, _ = make_small_objective(
        method, **{"encoder.depth": 5, "spans": 4, "shortest_span": 0.15, "longest_span": 0.25}
    )
    for parameter in objective.teachers.parameters():
        parameter.mul_(1.1)  # makes the teacher differ from the student
    batch, predicted = make_noise_batch(LINE_WIDTHS, buckets_per_octave=2), record_outputs(objective.predictor)
    blocks = [record_outputs(block) for block in objective.teachers.encoder.transformer.blocks[-layers:]]
    loss = compute_mean_loss(objective, batch, warmup=0.3)

    def compute_error(row):
        target = []
        for block in blocks:
            values = block[0][0][row].tolist()
            mean, deviation = fmean(values), pstdev(values)
            target += [(value - mean) / deviation for value in values]
        return fmean(abs(a - b) for a, b in zip(predicted[0][row].tolist(), target, strict=True))

    expected, spans = [], sample_span_masks(batch, 4, 0.15, 0.25).tolist()
    for rows in get_line_rows(batch):
        masked = [row for row in rows if any(span[row] for span in spans)]
        context = fmean(
            compute_error(row) / min(abs(row - masked_row) for masked_row in masked) ** 0.5
            for row in rows
            if row not in masked
        )
        targets = fmean(fmean(compute_error(row) for row in rows if span[row]) for span in spans)
        expected.append(targets + 0.3 * context_weight * context)
    assert loss.item() == pytest.approx(fmean(expected), rel=1e-4)


@pytest.mark.parametrize(("log_scale", "scale"), [(None, 1 / 0.07), (6.0, 100)])
def test_siglip_loss_is_pairwise_sigmoid_without_duplicate_negatives(log_scale, scale):
    objective, _ = make_small_objective("siglip", bias=-1.5, temperature=0.07)
    if log_scale:
        objective.log_scale.data.fill_(log_scale)
    texts = ["same", "other", "same"]
    image_embeddings, text_embeddings = (
        record_outputs(objective.image_projection),
        record_outputs(objective.text_projection),
    )
    loss = compute_mean_loss(objective, make_noise_batch(LINE_WIDTHS, texts=texts))
    expected = 0
    for i, image in enumerate(image_embeddings[0].tolist()):
        for j, text in enumerate(text_embeddings[0].tolist()):
            if i == j or texts[i] != texts[j]:
                expected += (
                    math.log1p(math.exp((-1 if i == j else 1) * (scale * compute_cosine(image, text) - 1.5))) / 3
                )
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_moco_loss_matches_unpadded_quarters_across_views():
    objective, _ = make_small_objective("moco", augmentation=1, windows=4, temperature=0.2)
    batch, features = (
        make_noise_batch(LINE_WIDTHS, line_transform=LineTransform(canvas=True)),
        record_outputs(objective.encoder),
    )
    pooled = []
    objective.head.register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0]))
    queries, keys = record_outputs(objective.head), record_outputs(objective.teachers.head)
    loss = compute_mean_loss(objective, batch)
    assert not torch.allclose(*pooled)
    assert torch.allclose(pooled[0][5], features[0][256 + 2 : 256 + 4].mean(0), atol=1e-5)  # 8 strips: 2 per quarter
    terms = []
    for view, other in ((0, 1), (1, 0)):
        for window, query in enumerate(queries[view].tolist()):
            scores = [math.exp(compute_cosine(query, key) / 0.2) for key in keys[other].tolist()]
            terms.append(-math.log(scores[window] / sum(scores)))
    assert len(terms) == 2 * 3 * 4
    assert loss.item() == pytest.approx(fmean(terms), rel=1e-4)

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.step import reference_models
from htrkit.data.batch import make_packing, map_tensors, to_device
from htrkit.data.line_transform import LineTransform
from htrkit.models.linear import Linear
from htrkit.objectives import OBJECTIVES
from htrkit.objectives.masking import sample_random_mask, sample_span_masks
from htrkit.runtime.context import ExecutionContext, create_execution_context
from htrkit.runtime.graph_recorder import CudaGraphRecorder
from htrkit.training.cuda_graphs import CudaGraphStep, validate_graph_replay
from htrkit.training.flat_batches import flatten_batches
from htrkit.training.optimizer import Optimizer
from htrkit.training.schedule import Budget, OptimizerSettings, ScheduleValues, compute_schedule
from htrkit.training.step import TrainingStep
from htrkit_kernels import check_once
from tests.factories import EagerRecorder, compute_relative_error, make_noise_batch, make_small_objective

CONSTANT_SCHEDULE = ScheduleValues(lr=1e-3, warmup=1.0, momentum=0.9)


def make_training_step(method, context, **overrides):
    objective, settings = make_small_objective(method, **overrides)
    optimizer = Optimizer(objective.to(context.device), settings.optimiser, context.dtype)
    optimizer.set_schedule(1, CONSTANT_SCHEDULE)
    return TrainingStep(objective, optimizer, context)


def compute_reference_draws(objective, batch, padded):
    """Return htrkit's random masks or views for `batch`, in the reference model's padded layout."""

    def pad_rows(rows):
        result = rows.new_zeros(*padded.valid.shape, *rows.shape[1:])
        result[padded.valid] = rows[batch.packing.valid]
        return result

    settings = objective.settings
    if hasattr(settings, "mask_ratio"):
        return [pad_rows(sample_random_mask(batch, settings.mask_ratio))]
    if hasattr(settings, "spans"):
        spans = sample_span_masks(batch, settings.spans, settings.shortest_span, settings.longest_span)
        return [torch.stack([pad_rows(span) for span in spans])]
    return [[pad_rows(view.strips) for view in objective.create_views(batch)]] if hasattr(settings, "windows") else []


@pytest.mark.parametrize("method", reference_models.MODELS)
def test_fifty_steps_follow_plain_pytorch(method):
    """Packing, the fused ops, the flat optimizer, clipping and EMA, against padded SDPA and torch's AdamW."""
    # At a higher rate the JEPAs' L1 losses magnify rounding, and the reference is no longer reproducible.
    overrides = {"clip": 0.5, "augmentation": int(method == "moco"), "lr": 1e-4}
    objective, settings = make_small_objective(method, **overrides)
    reference = reference_models.MODELS[method](settings.encoder, settings.objective)
    reference.load_state_dict(objective.state_dict())
    update, step = (
        reference_models.ReferenceOptimizer(reference, settings.optimiser),
        make_training_step(method, create_execution_context("cpu", "fp32"), **overrides),
    )
    for step_index in range(50):
        values = compute_schedule(settings.optimiser, Budget(50), step_index, 0)
        batch = make_noise_batch([33 + step_index, 120, 70], step_index % 5, buckets_per_octave=4)
        step.optimizer.set_schedule(step_index + 1, replace(values, warmup=1.0))
        padded = reference_models.pad_batch(batch)
        expected = reference(padded, *compute_reference_draws(objective, batch, padded))
        assert step([batch]).item() == pytest.approx(expected.item(), rel=1e-3), step_index
        expected.backward()
        update(values.lr, values.momentum)
    trained, expected, start = (
        torch.nn.utils.parameters_to_vector(p for _, p in sorted(m.named_parameters())).detach()
        for m in (step.model, reference, objective)
    )
    assert compute_relative_error(trained - start, expected - start) < 0.05


@pytest.mark.parametrize("method", OBJECTIVES)
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_whole_step_never_synchronizes_with_the_host(method, recipe):
    """A tensor on the meta device has no values, so reading one, or a shape that depends on one, raises."""
    context = ExecutionContext(torch.device("meta"), "fp32", create_execution_context("cpu").selection)
    step = make_training_step(method, context, recipe=recipe, augmentation=1, contrast=True)
    batch = make_noise_batch(
        [50, 200, 90],
        synthetic=[True, False, False],
        line_transform=LineTransform(recipe == "paper"),
        buckets_per_octave=8,
    )
    loss = step([batch, batch])
    assert (loss.shape, loss.device.type) == ((), "meta")


def test_batches_of_real_lengths_come_in_few_shapes():
    lengths = np.random.default_rng(0).normal(220, 90, (2000, 32)).clip(8, 500).astype(int)
    packings = [make_packing(row.tolist(), buckets_per_octave=8) for row in lengths]
    assert len({flatten_batches([packing]).shape_key for packing in packings}) <= 12
    assert sum(packing.rows for packing in packings) < 1.06 * lengths.sum()


def test_the_bf16_copies_follow_the_weights_and_are_removed_on_detach():
    step = make_training_step("ijepa", create_execution_context("cpu", "bf16"))
    before = step.model.teachers.encoder.projection.weight.clone()
    step([make_noise_batch([40, 24])])
    teacher, student = step.model.teachers.encoder.projection.weight, step.model.encoder.projection.weight
    assert torch.allclose(teacher, 0.9 * before + 0.1 * student)
    assert not torch.equal(teacher, before)
    layers = [module for module in step.model.modules() if isinstance(module, Linear)]
    assert layers
    assert all(torch.equal(layer.compute_weight, layer.weight.bfloat16()) for layer in layers)
    step.optimizer.detach_model()
    assert all(layer.compute_weight is None for layer in layers)


def test_a_learning_rate_prefix_or_teacher_that_matches_no_parameter_raises():
    objective, settings = make_small_objective("mae")
    with pytest.raises(ValueError, match="starts with 'backbone"):
        Optimizer(objective, settings.optimiser, torch.float32, {"backbone.": 0.1})
    objective.add_teacher("backbone", objective.encoder)
    with pytest.raises(ValueError, match="no student parameter backbone"):
        Optimizer(objective, settings.optimiser, torch.float32)


def test_the_schedule_warms_up_then_decays_for_steps_and_minutes_alike():
    settings = OptimizerSettings(lr=1.0, warmup=0.1)
    for fraction, lr in [(0.05, 0.5), (0.1, 1.0), (0.55, 0.5), (1.0, 0.0)]:
        assert compute_schedule(settings, Budget(steps=10**6), int(fraction * 10**6), 0).lr == pytest.approx(
            lr, abs=1e-4
        )
        assert compute_schedule(settings, Budget(minutes=2), 7, fraction * 120).lr == pytest.approx(lr, abs=1e-4)


@pytest.mark.parametrize("method", OBJECTIVES)
def test_replayed_steps_equal_eager_steps(method):
    context = create_execution_context(precision="fp32")
    recorder = CudaGraphRecorder() if context.device.type == "cuda" else EagerRecorder()
    step, replayed = make_training_step(method, context), CudaGraphStep(make_training_step(method, context), recorder)
    for seed, widths in enumerate([[40, 80], [76, 44], [200, 30], [60, 62], [32, 196]]):
        batches = [make_noise_batch(widths, seed, buckets_per_octave=1)]
        assert replayed(flatten_batches(batches)).item() == pytest.approx(step(batches).item(), rel=1e-3)


@pytest.mark.parametrize(
    ("failing_method", "failing_step"), [("run_warmup", 0), ("capture_graph", 0), ("capture_graph", 1)]
)
def test_a_graph_that_does_not_fit_falls_back_to_eager_steps(failing_method, failing_step):
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError("out of memory")

    context, recorder = create_execution_context("cpu", "fp32"), EagerRecorder()
    step, replayed = make_training_step("mae", context), CudaGraphStep(make_training_step("mae", context), recorder)
    for step_index, widths in enumerate([[40, 80], [200, 30], [40, 80]]):
        if step_index == failing_step:
            setattr(recorder, failing_method, raise_out_of_memory)
        assert replayed(flatten_batches([make_noise_batch(widths)])).item() == step([make_noise_batch(widths)]).item()
        assert bool(replayed.failure) == (step_index >= failing_step)


def test_validation_detects_a_graph_that_ignores_its_inputs_and_changes_nothing():
    step = make_training_step("mae", create_execution_context("cpu", "fp32"))
    batches, before = [make_noise_batch([40, 80])], map_tensors(list(step.optimizer.state_dict().values()), torch.clone)

    class StaleRecorder(EagerRecorder):
        def capture_graph(self, computation):
            return lambda: step(to_device([make_noise_batch([40, 80], seed=1)], step.context.device))

    assert validate_graph_replay(step, EagerRecorder(), batches) is None
    assert "differs" in validate_graph_replay(step, StaleRecorder(), batches)
    assert all(map(torch.equal, before, step.optimizer.state_dict().values()))


def test_running_out_of_memory_during_validation_is_not_cached():
    class OutOfMemoryRecorder(EagerRecorder):
        def capture_graph(self, computation):
            raise torch.OutOfMemoryError("out of memory")

    step, batches = make_training_step("mae", create_execution_context("cpu", "fp32")), [make_noise_batch([40, 80])]
    failure_reasons = [
        check_once("graph", step.context.device, partial(validate_graph_replay, step, recorder, batches))
        for recorder in (OutOfMemoryRecorder(), EagerRecorder())
    ]
    assert failure_reasons == ["OutOfMemoryError: out of memory", None]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("method", OBJECTIVES)
def test_gradients_summed_in_place_equal_those_of_autograd(method):
    context = create_execution_context("cuda", "bf16")
    batches = [make_noise_batch([40, 300, 70], seed) for seed in range(2)]
    step, reference = make_training_step(method, context), make_small_objective(method)[0].cuda()
    step.optimizer.step = lambda count: None
    step(batches)
    for batch in batches:
        with context.autocast():
            loss = reference(to_device(batch, context.device), step.optimizer.warmup)
        loss.total.backward()
    actual, expected = ([p.grad for p in model.parameters() if p.ndim > 1] for model in (step.model, reference))
    assert max(compute_relative_error(a, b) for a, b in zip(actual, expected, strict=True) if b is not None) < 0.02

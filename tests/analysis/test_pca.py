from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from htrkit.analysis import pca
from htrkit.analysis.alignment import compute_held_out_r2
from htrkit.evaluation.error_rates import ErrorCounts
from htrkit.evaluation.sweep_comparison import PooledSweep, SweepCell

CPU = torch.device("cpu")


def make_samples(sample_count, pixel_count, seed=0):
    rng = np.random.default_rng(seed)
    scales = np.linspace(60, 8, pixel_count) * np.linspace(1, 0.4, sample_count)[:, None]
    pixels = 128 + scales * rng.standard_normal((sample_count, pixel_count))
    return torch.from_numpy(pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("held_out_count", [2, 40])
@pytest.mark.parametrize(("sample_count", "pixel_count"), [(23, 150), (150, 23)], ids=["gram", "covariance"])
def test_basis_and_reconstructions_match_a_direct_svd(sample_count, pixel_count, held_out_count, monkeypatch):
    for name, size in {"_BLOCK_SIZE": 64, "_TRIANGLE_BLOCK_SIZE": 7, "_MAX_CHUNK_ELEMENTS": 2048}.items():
        monkeypatch.setattr(pca, name, size)
    samples, held_out = make_samples(sample_count, pixel_count), make_samples(held_out_count, pixel_count, seed=1)
    mean, rank = samples.double().mean(0), min(sample_count - 1, pixel_count)
    _, singular_values, expected_directions = torch.linalg.svd(samples - mean, full_matrices=False)
    basis = pca.fit_basis(samples, CPU)
    assert torch.allclose(basis.variances.double(), singular_values[:rank] ** 2 / (sample_count - 1), rtol=1e-4)
    cosines = (basis.compute_directions(range(rank)).double() * expected_directions[:rank]).sum(1)
    assert torch.allclose(cosines.abs(), torch.ones(rank).double(), atol=1e-4)

    def project_onto(start, stop):
        return (held_out - mean) @ expected_directions[start:stop].T @ expected_directions[start:stop]

    component_ranges = [basis.select_components(mode, 0.6) for mode in ("top", "bot", "bot+null")]
    top, bottom, bottom_with_null = component_ranges
    expected_projections = [
        project_onto(0, top.stop),
        project_onto(bottom.start, rank),
        held_out - mean - project_onto(0, bottom_with_null.start),
    ]
    output = torch.empty(3, *held_out.shape, dtype=torch.uint8)
    coefficients, squared_norms = basis.project(held_out)
    basis.reconstruct(held_out, coefficients, component_ranges, output)
    for components, reconstruction, expected in zip(component_ranges, output, expected_projections, strict=True):
        assert (reconstruction - (mean + expected).clamp(0, 255)).abs().max() < 0.51
        expected_fraction = float(expected.square().sum() / (held_out - mean).square().sum())
        fraction = pca.compute_retained_variance(components, coefficients, squared_norms)
        assert fraction == pytest.approx(expected_fraction, rel=1e-4)


@given(st.floats(0.01, 0.99), st.sampled_from(["top", "bot"]))
def test_select_components_returns_the_smallest_range_that_explains_the_fraction(variance_fraction, mode):
    basis = pca.fit_basis(make_samples(20, 40), CPU)
    components = basis.select_components(mode, variance_fraction)
    fractions = (basis.variances / basis.variances.sum())[components.start : components.stop]
    assert fractions.sum() - fractions[-1 if mode == "top" else 0] - 1e-6 < variance_fraction <= fractions.sum() + 1e-6


def test_duplicate_samples_do_not_increase_the_rank():
    assert pca.fit_basis(make_samples(5, 300).repeat(6, 1), CPU).rank == 4


def test_held_out_r2_is_near_zero_for_noise_with_more_components_than_samples():
    generator = torch.Generator().manual_seed(0)
    wide_inputs, narrow_inputs, noise = (torch.randn(160, width, generator=generator) for width in (300, 5, 4))
    assert -0.15 < compute_held_out_r2(wide_inputs, [noise], 100)[0] < 0.05
    linear_target = narrow_inputs[:, :4] * 3 + 7 + noise
    assert compute_held_out_r2(narrow_inputs, [linear_target], 100)[0] == pytest.approx(0.9, abs=0.03)


def format_conclusion(full_errors, errors_by_mode):
    """Return the verdict of a one-seed sweep in an incomplete basis, whose reconstructions keep equal variance."""

    def make_cell(mode, errors):
        fields = {"variance": 0.5, "split": "test", "variance_kept": {"test": 0.5}}
        return SweepCell([SimpleNamespace(mode=mode, components=200 if mode == "full" else 10, **fields)], [errors])

    cells = [make_cell(mode, errors) for mode, errors in ({"full": full_errors} | errors_by_mode).items()]
    return PooledSweep([SimpleNamespace(rank=100)], cells, [""] * len(full_errors.edits)).format_verdict()


@pytest.mark.parametrize(
    ("full_cer", "top_cer", "bottom_cer", "null_cer", "expected_phrase"),
    [
        (10, 20, 60, 50, "in the high-variance"),
        (10, 60, 20, 15, "in the low-variance"),
        (10, 40, 60, 20, "Neither"),
        (10, 40, 40, 40, "Neither"),
        (10, 72, 99, 99, "inconclusive"),
        (70, 20, 60, 50, "inconclusive"),
    ],
)
def test_conclusion_matches_the_error_rates(full_cer, top_cer, bottom_cer, null_cer, expected_phrase):
    def make_errors(cer):
        return ErrorCounts(np.full(50, float(cer)), np.full(50, 100.0))

    cer_by_mode = {"top": top_cer, "bot": bottom_cer, "bot+null": null_cer}
    sweep_errors = {mode: make_errors(cer) for mode, cer in cer_by_mode.items()}
    assert expected_phrase in format_conclusion(make_errors(full_cer), sweep_errors)


def test_difference_caused_by_one_line_is_not_significant():
    top, bottom = (ErrorCounts(np.array([edit_count, *[10.0] * 9]), np.full(10, 100.0)) for edit_count in (10, 100))
    sweep_errors = {"top": top, "bot": bottom, "bot+null": bottom}
    assert "Neither" in format_conclusion(top, sweep_errors)

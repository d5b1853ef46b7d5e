"""Tile tuning, with mocked durations."""

import pytest
import torch

from htrkit_kernels import tiles, tuning
from htrkit_kernels.sample_inputs import INPUT_FACTORIES
from htrkit_kernels.tiles import TILE_CANDIDATES, get_tile, set_tile_choices
from htrkit_kernels.validation_cache import check_once

CPU = torch.device("cpu")
SWIGLU_TILES = TILE_CANDIDATES["swiglu"]["elementwise"]
SMALL_SHAPES = {
    "strip_embed": {"row_count": 131, "width": 24, "has_index": True},
    "attention": {"lengths": (131, 3), "head_count": 1, "head_dim": 16, "padding_rows": 2},
    "residual_norm": {"row_count": 9, "width": 600},
    "swiglu": {"row_count": 9, "width": 250},
    "adamw_step": {"element_count": 3072},
    "ctc_loss": {"lengths": (5, 3), "target_lengths": (2, 1), "class_count": 5},
}


@pytest.fixture
def tune_swiglu(monkeypatch):
    """A function that takes each candidate's duration or exception, and returns the index of the chosen candidate."""
    pytest.importorskip("triton")
    monkeypatch.setitem(tuning.TUNING_CASES, "swiglu", tuning.TuningCase(float("inf"), {"row_count": 1, "width": 4}))
    check_once("swiglu", CPU, lambda: None)

    def get_selected_index():
        return SWIGLU_TILES.index(get_tile("swiglu", "elementwise"))

    def run_tuning(*outcomes):
        def measure_seconds(function, device):
            function()
            outcome = outcomes[get_selected_index()]
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        monkeypatch.setattr(tuning, "_measure_device_seconds", measure_seconds)
        monkeypatch.setattr(tiles, "_choices", {})  # as in a new process
        with torch.inference_mode():
            tuning.load_or_tune_tiles("swiglu", CPU)
        return get_selected_index()

    return run_tuning


def test_fastest_candidate_is_chosen_and_cached(tune_swiglu):
    assert tune_swiglu(3, 1, 2) == 1
    assert tune_swiglu(3, 2, 1) == 1


def test_gain_within_noise_keeps_the_default(tune_swiglu):
    assert tune_swiglu(1, 0.99, 2) == 0


def test_candidate_that_exceeds_shared_memory_is_skipped(tune_swiglu):
    from triton.runtime.errors import OutOfResources

    assert tune_swiglu(3, OutOfResources(2, 1, "shared memory"), 2) == 2


def test_candidate_that_fails_validation_is_rejected(tune_swiglu, monkeypatch):
    monkeypatch.setattr(tuning, "validate_kernel", lambda op, device: "is nondeterministic")
    assert tune_swiglu(3, 1, 2) == 0


@pytest.mark.parametrize(("error", "expected_index"), [(torch.OutOfMemoryError(), 2), (RuntimeError("ptxas"), 0)])
def test_error_keeps_the_default_and_is_cached_unless_out_of_memory(tune_swiglu, error, expected_index):
    assert tune_swiglu(3, 2, error) == 0
    assert tune_swiglu(3, 2, 1) == expected_index


def test_no_candidate_starts_after_the_timeout(tune_swiglu, monkeypatch):
    monkeypatch.setitem(tuning.TUNING_CASES, "swiglu", tuning.TUNING_CASES["swiglu"]._replace(timeout_seconds=-1))
    assert tune_swiglu(3, 1, 2) == 0


@pytest.mark.parametrize("op", TILE_CANDIDATES)
def test_every_candidate_matches_reference(assert_matches_reference, op):
    assert op in tuning.TUNING_CASES
    for index in range(1, max(map(len, TILE_CANDIDATES[op].values()))):
        set_tile_choices(op, {name: index % len(candidates) for name, candidates in TILE_CANDIDATES[op].items()})
        assert_matches_reference(op, torch.bfloat16, INPUT_FACTORIES[op](torch.bfloat16, **SMALL_SHAPES[op]))

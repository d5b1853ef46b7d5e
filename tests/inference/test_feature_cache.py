import numpy as np
import pytest
import torch

import htrkit
from htrkit.inference import feature_cache
from htrkit.runtime.context import create_execution_context


@pytest.mark.parametrize(
    ("memory_bytes", "disk_bytes"), [(1 << 30, 0), (0, 1 << 30), (0, 0)], ids=["memory", "disk", "uncached"]
)
def test_cached_features_match_the_encoder_output(
    encoder_run, dataset_directory, tmp_path, monkeypatch, memory_bytes, disk_bytes
):
    monkeypatch.setattr(feature_cache, "MAX_MEMORY_BYTES", memory_bytes)
    monkeypatch.setattr(feature_cache, "MAX_DISK_BYTES", disk_bytes)
    model, dataset = htrkit.load(encoder_run, device="cpu"), htrkit.Dataset(dataset_directory)
    cache = feature_cache.precompute_features(
        model.encoder, dataset, np.array([9, 2, 30, 4]), create_execution_context("cpu"), tmp_path, use_fp32=True
    )
    assert (cache.cached is None) == (not memory_bytes + disk_bytes)
    rows, packing = cache.load_lines(np.array([3, 0]))
    for actual, expected in zip(
        rows.split(packing.lengths.tolist()), model.features([dataset[4], dataset[9]]), strict=True
    ):
        assert torch.allclose(actual, torch.from_numpy(expected), atol=1e-4)
    assert not list(tmp_path.iterdir())

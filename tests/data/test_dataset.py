import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htrkit import Dataset, UserError
from htrkit.data.line import SPLITS, Line
from htrkit.data.manifest import Manifest
from htrkit.data.shard import GRAY_CODEC, INK_CODEC, write_shard
from htrkit.text.normalization import normalize_text


@given(
    rows=st.lists(st.tuples(st.integers(1, 40), st.text(max_size=8), st.sampled_from(SPLITS)), min_size=1, max_size=7),
    codec=st.sampled_from([GRAY_CODEC, INK_CODEC]),
)
def test_stored_lines_round_trip_in_any_order(tmp_path_factory, rows, codec):
    directory, rng = tmp_path_factory.mktemp("stored"), np.random.default_rng(0)
    step = 17 if codec == INK_CODEC else 1
    stored = [
        Line(
            f"é{index}", rng.integers(0, 255 // step + 1, (64, width), np.uint8) * step, text or None, split, "fr", "p"
        )
        for index, (width, text, split) in enumerate(rows)
    ]
    shards = {f"shard-{start}.h5": stored[start : start + 3] for start in range(0, len(stored), 3)}
    for name, shard_lines in shards.items():
        write_shard(directory / name, shard_lines, codec)
    Manifest({}, list(shards)).write(directory)
    order = rng.permutation(len(stored))
    for line, index in zip(Dataset(directory).read_lines(order), order, strict=True):
        expected = stored[index]
        assert (line.id, line.text, line.split, line.page) == (
            expected.id,
            expected.text,
            expected.split,
            expected.page,
        )
        assert np.array_equal(line.image, expected.image)


@given(st.text())
def test_text_normalization_is_idempotent(text):
    assert normalize_text(normalize_text(text)) == normalize_text(text)


def test_text_normalization_composes_and_preserves_historical_letters():
    assert normalize_text("\ufeff e\u0301\u200b  ſ \uf1ac ") == "é ſ \uf1ac"


@pytest.fixture
def dataset_copy(dataset_directory, tmp_path):
    directory = shutil.copytree(dataset_directory, tmp_path / "copy")
    return directory, next(directory.glob("*.h5"))


@pytest.mark.parametrize("corruption", ["truncate", "flip", "delete"])
def test_corrupt_shard_error_names_the_file(dataset_copy, corruption):
    directory, shard = dataset_copy
    data = bytearray(shard.read_bytes())
    with h5py.File(shard) as file:
        data[file["image/bytes"].id.get_offset() + 30] ^= 0xFF
    shard.write_bytes(data[: len(data) // 2] if corruption == "truncate" else data)
    if corruption == "delete":
        shard.unlink()
    with pytest.raises(UserError, match=shard.name):
        list(Dataset(directory))


def test_newer_format_error_names_the_file(dataset_copy):
    directory, shard = dataset_copy
    with h5py.File(shard, "r+") as file:
        file.attrs["format"] = 99
    with pytest.raises(UserError, match=f"{shard.name}.*upgrade"):
        Dataset(directory)
    manifest = directory / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match=r"manifest\.json.*upgrade"):
        Dataset(directory)


def test_documented_h5py_example_reads_a_line(dataset_copy):
    directory, shard = dataset_copy
    documentation = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(import h5py.*?)```", documentation, re.DOTALL)[1]
    namespace = {}
    exec(re.sub(r'"data/[^"]*"', repr(str(shard)), code), namespace)
    assert namespace["text"] == Dataset(directory)[7].text
    assert np.array_equal(namespace["image"], Dataset(directory)[7].image)

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import htrkit
from htrkit.data.batch import unpack_images
from htrkit.data.label_selection import parse_label_budget, select_labeled_indices
from htrkit.data.sampling import DatasetSubset, EpochShuffler, Sampler
from htrkit.tasks.pretraining_inputs import load_training_subsets
from tests.factories import write_line_source


@given(st.integers(1, 50), st.integers(0, 9))
def test_each_epoch_visits_every_line_once(count, epoch):
    assert sorted(EpochShuffler(count, 3)[np.arange(count) + epoch * count]) == list(range(count))


def extract_keyed_images(batches):
    return [
        (int(key), image.tobytes())
        for batch in batches
        for key, image in zip(batch.keys, unpack_images(batch), strict=True)
    ]


@given(st.integers(0, 30), st.integers(1, 3), st.integers(1, 2))
def test_ranks_and_accumulation_steps_partition_the_global_batch(
    dataset_directory, step, world_size, accumulation_steps
):
    sources = [DatasetSubset(htrkit.Dataset(dataset_directory), np.arange(48))]
    batches_by_rank = [
        Sampler(sources, 7, 0, rank=rank, world_size=world_size, accumulation_steps=accumulation_steps)(step)
        for rank in range(world_size)
    ]
    assert sorted(
        line for batches in batches_by_rank for line in extract_keyed_images(batches)
    ) == extract_keyed_images(Sampler(sources, 7, 0)(step))


def test_small_and_large_sources_contribute_equally(dataset_directory):
    dataset = htrkit.Dataset(dataset_directory)
    sampler = Sampler([DatasetSubset(dataset, np.arange(1, 48)), DatasetSubset(dataset, np.arange(1))], 5, 0)
    image_counts = Counter(image for step in range(8) for _, image in extract_keyed_images(sampler(step)))
    assert image_counts[dataset[0].image.tobytes()] == 20


def test_whole_pages_are_held_out_without_a_validation_split(tmp_path, capsys):
    dataset = htrkit.Dataset(htrkit.import_lines(write_line_source(tmp_path / "s", val=0), output=tmp_path / "d").path)
    train, val = select_labeled_indices(dataset, seed=0)
    assert (len(train), len(val)) == (42, 6)
    assert not set(dataset.read_strings("page", train)) & set(dataset.read_strings("page", val))
    assert np.array_equal(val, select_labeled_indices(dataset, seed=1)[1])
    assert sorted(load_training_subsets([dataset.path], needs_text=True)[0].indices) == sorted(train)
    assert "held out" in capsys.readouterr().err


@pytest.mark.parametrize(("budget", "count"), [(5, 5), ("10%", 20), ("0.1%", 1), (900, 200)])
def test_label_budget_accepts_counts_and_percentages(budget, count):
    assert parse_label_budget(budget, 200) == count


@pytest.mark.parametrize("budget", [0, "-5", "many", "nan%", "inf%", 0.5])
def test_invalid_label_budget_is_rejected(budget):
    with pytest.raises(htrkit.UserError, match="--labels"):
        parse_label_budget(budget, 200)

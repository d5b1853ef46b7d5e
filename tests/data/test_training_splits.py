"""Tests of `train`'s splits, the training history in a model's origin, and the lines that `evaluate` scores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htrkit.core.errors import UserError
from htrkit.data.dataset import Dataset
from htrkit.data.evaluation_lines import select_scored_lines
from htrkit.data.line import Line
from htrkit.data.manifest import Manifest
from htrkit.data.sampling import DatasetSubset, count_lines
from htrkit.data.shard import GRAY_CODEC, write_shard
from htrkit.data.training_history import find_exposure, record_training_lines, record_validation_lines
from htrkit.data.training_splits import select_training_splits

LINES_PER_PAGE = 30


def write_dataset(directory, label_counts, has_given_splits=False, page_prefix="p", seed=0):
    """Page i has `label_counts[i]` transcribed lines. The first page is in the test split, and the second in val."""
    lines = [
        Line(
            f"{page_prefix}{page}_{row}",
            np.random.default_rng([seed, page, row]).integers(0, 256, (64, 2), np.uint8),
            "text" if row < label_count else None,
            ("test", "val", "train")[min(page, 2)],
            page=f"{page_prefix}{page}",
            origin=f"{page_prefix}{page}.xml#l{row}",
        )
        for page, label_count in enumerate(label_counts)
        for row in range(LINES_PER_PAGE)
    ]
    write_shard(directory / "shard.h5", lines, GRAY_CODEC)
    Manifest({}, ["shard.h5"], has_hash_splits=not has_given_splits).write(directory)
    return Dataset(directory)


def read_pages(subsets):
    return {page for subset in subsets for page in subset.dataset.read_strings("page", subset.indices)}


def test_few_labels_lose_one_page_to_validation_and_no_other_line(tmp_path):
    dataset = write_dataset(tmp_path, [30, 29, 29, 30, 29, 29, 0, 0])
    splits = select_training_splits([dataset], None, "test", 0, {})
    (validation_page,) = read_pages(splits.labeled.validation)
    assert splits.labeled.label_count + count_lines(splits.labeled.validation) == 176
    assert validation_page not in read_pages([*splits.labeled.train, *splits.unlabeled])
    assert splits.labeled.label_count + count_lines(splits.unlabeled) == len(dataset) - LINES_PER_PAGE


@settings(max_examples=10)
@given(st.lists(st.lists(st.integers(0, 10), min_size=6, max_size=6), min_size=2, max_size=2))
def test_no_round_validates_on_a_trained_line_or_on_a_trained_page_if_another_has_labels(tmp_path_factory, additions):
    origin, trained_pages, directory = {}, set(), tmp_path_factory.mktemp("rounds")
    for label_counts in np.cumsum([[8, 8, 8, 0, 0, 0], *additions], 0):
        labeled = select_training_splits([write_dataset(directory, label_counts)], None, "test", 0, origin).labeled
        assert labeled.label_count + count_lines(labeled.validation) == label_counts.sum()
        (validation,) = labeled.validation
        assert not find_exposure(origin, validation.dataset).lines[validation.indices].any()
        if sum(count for page, count in enumerate(label_counts) if f"p{page}" not in trained_pages) >= 5:
            assert trained_pages.isdisjoint(read_pages(labeled.validation))
        trained_pages |= read_pages(labeled.train)
        origin = record_training_lines(origin, labeled.train)


@pytest.mark.parametrize("has_history", [True, False])
def test_label_budget_does_not_validate_on_the_starting_models_training_pages(tmp_path, has_history):
    dataset = write_dataset(tmp_path / "letters", [30] * 6, has_given_splits=True)
    origin = {"labels_used": {"fine-tuning on letters": 120}}
    if has_history:
        origin = record_training_lines({}, [DatasetSubset(dataset, dataset.get_split_indices("train"))])
    labeled = select_training_splits([dataset], 40, "test", 0, origin).labeled
    assert (read_pages(labeled.validation), read_pages(labeled.evaluation)) == ({"p1"}, {"p0"})
    assert labeled.label_count + count_lines(labeled.validation) == 40


@pytest.mark.parametrize("page", [0, 1])
def test_previous_validation_page_is_held_out_again(tmp_path, page):
    dataset = write_dataset(tmp_path, [30] * 6)
    origin = record_validation_lines({}, [DatasetSubset(dataset, np.arange(5) + page * LINES_PER_PAGE)])
    assert read_pages(select_training_splits([dataset], None, "test", 0, origin).labeled.validation) == {f"p{page}"}


def test_scans_without_labels_add_no_split_name_and_no_copy_of_a_held_out_page(tmp_path):
    labeled = write_dataset(tmp_path / "letters", [30] * 3, has_given_splits=True)
    splits = select_training_splits([labeled, write_dataset(tmp_path / "scans", [0] * 4)], None, "test", 0, {})
    assert (splits.labeled.split, read_pages(splits.unlabeled)) == ("test", {"p2", "p3"})


def test_history_follows_renamed_pages_and_ignores_namesakes_in_other_collections(tmp_path):
    dataset = write_dataset(tmp_path / "letters", [30] * 3)
    origin = record_training_lines({}, [DatasetSubset(dataset, np.arange(2))])
    renamed = write_dataset(tmp_path / "renamed", [30] * 3, page_prefix="folio")
    assert np.flatnonzero(find_exposure(origin, renamed).pages).tolist() == list(range(LINES_PER_PAGE))
    assert not find_exposure(origin, write_dataset(tmp_path / "other", [30] * 3, seed=1)).pages.any()
    assert select_scored_lines(renamed, None, origin, is_export=False)[0] == "val"
    with pytest.raises(UserError, match="trained on the page of every transcribed test line"):
        select_scored_lines(renamed, "test", origin, is_export=False)

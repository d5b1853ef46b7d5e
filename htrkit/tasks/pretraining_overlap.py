"""Find the test lines that an encoder saw in pretraining, as training lines of another dataset."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from htrkit.core.console import log_message
from htrkit.core.errors import UserError
from htrkit.data.dataset import Dataset
from htrkit.data.line_signatures import SIGNATURE_DTYPE, compute_signatures, match_signatures
from htrkit.data.sampling import DatasetSubset
from htrkit.storage.run_directory import RunDirectory
from htrkit.tasks.initialization import WeightSource

# In a weights file's `origin`: a list of the real pretraining datasets, each with the signatures of its training lines.
SIGNATURES_KEY = "pretrained_on"

_MAX_SIGNATURES = 1_000_000  # per run; each takes 22 bytes of a safetensors header, which is limited to 100 MB

DatasetEntry = Mapping[str, str]


def record_pretraining_lines(subsets: Sequence[DatasetSubset], initial_origin: Mapping[str, Any]) -> list[DatasetEntry]:
    """Return the value of `SIGNATURES_KEY` for a run on `subsets`, and log any of their test lines that it contains."""
    real_subsets = [subset for subset in subsets if not subset.dataset.synthetic]
    entries = {entry["data"]: entry for entry in initial_origin.get(SIGNATURES_KEY, [])}
    sampled_fraction = min(1, _MAX_SIGNATURES / max(1, sum(len(subset.indices) for subset in real_subsets)))
    if sampled_fraction < 1:
        log_message(
            f"  Only {_MAX_SIGNATURES:,} of the real training lines are recorded for the detection of test lines"
        )
    for subset in real_subsets:
        dataset, indices = subset.dataset, subset.indices
        if dataset.fingerprint in entries:  # the earlier run may have used lines that this one does not
            indices = dataset.get_split_indices("train")
        indices = indices[np.linspace(0, len(indices) - 1, round(sampled_fraction * len(indices))).round().astype(int)]
        entries[dataset.fingerprint] = _create_entry(DatasetSubset(dataset, indices))
    for subset in real_subsets:
        test_indices = subset.dataset.get_split_indices("test", labeled_only=True)
        _find_seen_ids(list(entries.values()), DatasetSubset(subset.dataset, test_indices))
    return list(entries.values())


def find_pretrained_test_ids(source: WeightSource, split: str, subsets: Sequence[DatasetSubset]) -> list[str]:
    """Return the ids of the lines of `subsets` that `source` was pretrained on, if `split` is "test"."""
    if split != "test":
        return []
    entries = source.origin.get(SIGNATURES_KEY)
    if entries is None:
        fingerprints = {subset.dataset.fingerprint for subset in subsets}
        entries = [
            _create_entry(DatasetSubset(dataset, dataset.get_split_indices("train")))
            for dataset in _open_pretraining_datasets(source)
            if fingerprints != {dataset.fingerprint}
        ]
    return [line_id for subset in subsets for line_id in _find_seen_ids(entries, subset)]


def omit_signatures(origin: Mapping[str, Any]) -> dict[str, Any]:
    """Return `origin` without its signatures, which are too large for run.json."""
    return {key: value for key, value in origin.items() if key != SIGNATURES_KEY}


def _create_entry(subset: DatasetSubset) -> DatasetEntry:
    signatures = base64.b64encode(compute_signatures(subset.dataset, subset.indices).tobytes()).decode()
    return {"name": subset.dataset.name, "data": subset.dataset.fingerprint, "signatures": signatures}


def _find_seen_ids(entries: Sequence[DatasetEntry], subset: DatasetSubset) -> list[str]:
    """A dataset is not compared with itself: its splits are disjoint, and the same for every system."""
    dataset = subset.dataset
    entries = [entry for entry in entries if entry["data"] != dataset.fingerprint]
    if not entries or dataset.synthetic:
        return []
    signatures = compute_signatures(dataset, subset.indices)
    is_seen = np.zeros(len(signatures), bool)
    for entry in entries:
        matches = match_signatures(signatures, np.frombuffer(base64.b64decode(entry["signatures"]), SIGNATURE_DTYPE))
        is_seen |= matches
        if matches.any():
            consequence = "so its scores are optimistic" if matches.all() else "so they are not scored"
            log_message(
                f"{dataset.name}: {matches.sum():,} of its {len(matches):,} test lines are training lines of the "
                f"pretraining dataset {entry['name']}, {consequence}; to avoid this, pretrain without {entry['name']}"
            )
    return dataset.read_strings("id", subset.indices[is_seen])


def _open_pretraining_datasets(source: WeightSource) -> Iterator[Dataset]:
    """For a pretraining run that stores no signatures, yield its real datasets that are still unchanged on disk."""
    for directory in source.input_paths:
        with suppress(UserError):
            record = RunDirectory(directory).read_record()
            if record["settings"]["command"] != "pretrain" or record["about"]["regime"] == "synthetic":
                continue
            for path in record["inputs"]["data"]:
                with suppress(UserError):
                    dataset = Dataset(path)
                    if dataset.fingerprint in record["settings"]["data"] and not dataset.synthetic:
                        yield dataset

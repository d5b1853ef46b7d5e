"""Load the line images shown in a report. Datasets that were moved or modified after the run are skipped."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from htrkit.core.array_types import Pixels
from htrkit.core.errors import UserError
from htrkit.data.dataset import Dataset
from htrkit.data.preview import load_preview_images
from htrkit.evaluation.error_analysis import MisrecognizedLine, find_worst_lines
from htrkit.reporting.records import ScoreRecord
from htrkit.storage.run_directory import RunDirectory

_WORST_LINE_COUNT = 5
_SYNTHETIC_SAMPLE_COUNT = 10


def load_worst_lines(record: ScoreRecord) -> list[tuple[MisrecognizedLine, Pixels | None]]:
    """Return the lines with the most errors, each with its image, or with None if its dataset is unavailable."""
    predictions = record.load_predictions()
    worst_lines = list(find_worst_lines(predictions, predictions.count_errors()).values())[:_WORST_LINE_COUNT]
    images: dict[str, Pixels] = {}
    for dataset in open_input_datasets([record.run]):
        indices = dataset.get_split_indices("test" if record.score.split == "test" else "val")
        index_by_id = dict(zip(dataset.read_strings("id", indices), indices, strict=True))
        images |= {
            line.id: load_preview_images(dataset, np.array([index_by_id[line.id]]))[0]
            for line in worst_lines
            if line.id in index_by_id
        }
    return [(line, images.get(line.id)) for line in worst_lines]


def load_synthetic_samples(run_directories: Sequence[Path]) -> list[tuple[str, Pixels]]:
    """Return (language, image) samples from the first synthetic dataset among the inputs of the runs."""
    for dataset in open_input_datasets(run_directories, synthetic=True):
        sample_count = min(_SYNTHETIC_SAMPLE_COUNT, len(dataset))
        indices = np.sort(np.random.default_rng(0).choice(len(dataset), sample_count, replace=False))
        return list(zip(dataset.read_strings("language", indices), load_preview_images(dataset, indices), strict=True))
    return []


def open_input_datasets(run_directories: Sequence[Path], synthetic: bool | None = None) -> Iterator[Dataset]:
    """Yield the unchanged datasets that the runs read. `synthetic` selects only the synthetic or the real ones."""
    fingerprints_by_path: dict[str, str] = defaultdict(str)
    for directory in dict.fromkeys(run_directories):
        record = RunDirectory(directory).read_record()
        for path in record.get("inputs", {}).get("data", []):
            fingerprints_by_path[path] += str(record["settings"].get("data"))
    for path, fingerprints in fingerprints_by_path.items():
        with suppress(UserError):
            dataset = Dataset(path)
            if dataset.fingerprint in fingerprints and synthetic in (None, dataset.synthetic):
                yield dataset

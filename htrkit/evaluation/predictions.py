"""Predicted texts paired with their references, and their storage in a run directory."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from htrkit.core.array_types import Indices
from htrkit.core.errors import UserError
from htrkit.core.formatting import format_count
from htrkit.data.dataset import Dataset
from htrkit.evaluation.error_rates import ErrorCounts, count_character_errors, count_word_errors, select_bootstrap_unit
from htrkit.storage.run_directory import PREDICTIONS_DIRECTORY, RunDirectory
from htrkit.text.charset import build_charset

_ROW_KEYS = ("id", "page", "reference", "text")


@dataclass(frozen=True)
class Predictions:
    ids: Sequence[str]
    pages: Sequence[str]
    references: Sequence[str]
    texts: Sequence[str]

    def count_errors(self, line_mean: bool = False) -> ErrorCounts:
        return count_character_errors(self.references, self.texts, line_mean)

    def compute_floor(self, unknown_characters: Collection[str], line_mean: bool = False) -> float:
        """Return the lowest CER of a system that cannot output `unknown_characters`: each occurrence costs one edit."""
        counts = [(sum(map(text.count, unknown_characters)), len(text)) for text in self.references]
        errors = ErrorCounts(*np.array(counts, float).T)
        return (errors.normalize_per_line() if line_mean else errors).rate

    def exclude_lines(self, line_ids: Collection[str]) -> "Predictions":
        """Return the predictions of all other lines, or `self` if there are none."""
        excluded_ids = set(line_ids)
        mask = [line_id not in excluded_ids for line_id in self.ids]
        return Predictions(*(list(compress(values, mask)) for values in vars(self).values())) if any(mask) else self

    def compute_metrics(self, charset: str | None) -> dict[str, Any]:
        """Return the fields of `Rates` that are computed from the predictions."""
        character_errors, word_errors = self.count_errors(), count_word_errors(self.references, self.texts)
        line_mean_errors = character_errors.normalize_per_line()
        unknown_characters = (
            [] if charset is None else [symbol for symbol in build_charset(self.references) if symbol not in charset]
        )
        return {
            "lines": len(self.ids),
            "cer": character_errors.rate,
            "cer_line_mean": line_mean_errors.rate,
            "cer_interval": character_errors.compute_interval(self.pages),
            "cer_line_mean_interval": line_mean_errors.compute_interval(self.pages),
            "bootstrap_unit": select_bootstrap_unit(self.pages),
            "wer": word_errors.rate,
            "wer_interval": word_errors.compute_interval(self.pages),
            "unknown_characters": "".join(unknown_characters),
            "cer_floor": self.compute_floor(unknown_characters),
            "cer_line_mean_floor": self.compute_floor(unknown_characters, line_mean=True),
        }

    def __add__(self, other: "Predictions") -> "Predictions":
        return Predictions(
            *([*left, *right] for left, right in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def save(self, run: RunDirectory, name: str) -> "Predictions":
        rows = zip(self.ids, self.pages, self.references, self.texts, strict=True)
        run.write_rows(
            f"{PREDICTIONS_DIRECTORY}/{name}.jsonl", (dict(zip(_ROW_KEYS, row, strict=True)) for row in rows)
        )
        return self


def build_predictions(dataset: Dataset, indices: Indices, texts: Sequence[str]) -> Predictions:
    ids, pages, references = (dataset.read_strings(field, indices) for field in ("id", "page", "text"))
    return Predictions(ids, pages, references, texts)


def load_predictions(run: RunDirectory, name: str, line_count: int) -> Predictions:
    rows = run.read_rows(f"{PREDICTIONS_DIRECTORY}/{name}.jsonl")
    if len(rows) != line_count:
        raise UserError(
            f"{run.path}: the predictions for {name} are missing or truncated "
            f"(expected {format_count(line_count, 'row')}, found {len(rows):,})"
        )
    return Predictions(*([row[key] for row in rows] for key in _ROW_KEYS))

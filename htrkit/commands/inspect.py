"""`htrkit inspect`: summarize a dataset, a run or a weights file."""

import shutil
from pathlib import Path

import numpy as np

from htrkit.commands.weights_summary import WeightsSummary, summarize_weights
from htrkit.core.array_types import Pixels
from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath, require_new_path, write_atomically
from htrkit.data.dataset import Dataset, DatasetSummary
from htrkit.data.preview import load_augmented_images, load_preview_images
from htrkit.imaging.contact_sheet import write_contact_sheet
from htrkit.pretrained import resolve_run_path
from htrkit.storage.results import Result, read_result
from htrkit.storage.run_directory import RECONSTRUCTIONS_FILE, RECORD_FILE, RunDirectory

_PREVIEW_LINE_COUNT = 16
_AUGMENTED_LINE_COUNT, _VIEWS_PER_LINE = 5, 3


def inspect(
    path: StrPath, *, sheet: StrPath | None = None, augment: bool = False, force: bool = False
) -> DatasetSummary | Result | WeightsSummary:
    """Summarize the dataset, run or weights file at `path`.

    `sheet` is the path of a PNG contact sheet of a dataset's lines (with augmented views if `augment` is set) or of
    a run's reconstructions.
    """
    directory = resolve_run_path(path)
    if not directory.exists():
        raise UserError(f"{directory}: no such dataset, run or weights file; check the path")
    if directory.suffix == ".safetensors" and directory.is_file():
        if sheet is not None:
            raise UserError(f"{directory}: a weights file has no images; omit --sheet")
        return summarize_weights(directory)
    if augment and sheet is None:
        raise UserError("--augment applies only to the contact sheet; add --sheet FILE.png")
    if sheet is not None:
        require_new_path(Path(sheet), force)
    if not (directory / RECORD_FILE).exists():
        dataset = Dataset(directory)
        if sheet is not None:
            write_contact_sheet(Path(sheet), _sample_preview_rows(dataset, augment))
        return dataset.summarize()
    result = read_result(RunDirectory(directory))
    if sheet is not None:
        if not (directory / RECONSTRUCTIONS_FILE).exists():
            raise UserError(f"{directory}: has no reconstructions; only mae, simmim and pca runs produce them")
        with write_atomically(Path(sheet)) as temporary_path:
            shutil.copyfile(directory / RECONSTRUCTIONS_FILE, temporary_path)
    return result


def _sample_preview_rows(dataset: Dataset, augment: bool) -> list[tuple[str, Pixels]]:
    """Return (caption, image) for a fixed random sample of lines."""
    line_count = min(len(dataset), _AUGMENTED_LINE_COUNT if augment else _PREVIEW_LINE_COUNT)
    indices = np.sort(np.random.default_rng(0).choice(len(dataset), line_count, replace=False))
    view_count = _VIEWS_PER_LINE if augment else 0
    views = [load_augmented_images(dataset, indices, f"view {view_index}") for view_index in range(view_count)]
    images, rows = load_preview_images(dataset, indices), []
    for line, image, *line_views in zip(dataset.read_lines(indices), images, *views, strict=True):
        rows.append((f"{line.id} ({line.split}): {line.text or 'no text'}", image))
        rows += [("", view) for view in line_views]
    return rows

"""`htrkit suggest`: select the lines to transcribe or check next."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from htrkit.commands.sources import open_sources
from htrkit.core.array_types import Indices
from htrkit.core.console import log_message, track_progress
from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath, require_new_path
from htrkit.core.formatting import format_count
from htrkit.data.dataset import Dataset
from htrkit.imaging.contact_sheet import require_png, write_contact_sheet
from htrkit.inference.active_learning import select_lines_to_check, select_lines_to_label
from htrkit.inference.model import load

_MAX_LINES = 500
_MAX_CANDIDATES = 20_000


@dataclass(frozen=True)
class Suggestion:
    id: str
    page: str
    origin: str  # the image file, or the line's id on its page
    text: str  # predicted
    confidence: float
    line_number: int | None  # on its page, in reading order, from 1


@dataclass(frozen=True)
class SuggestResult:
    path: Path | None  # the contact sheet
    results: list[Suggestion]


def suggest(
    run: StrPath,
    data: StrPath,
    *,
    lines: int = 50,
    check: bool = False,
    sheet: StrPath | None = None,
    device: str = "auto",
    force: bool = False,
) -> SuggestResult:
    """Return the most informative lines that no person has transcribed, best first.

    `data` is a dataset, an export or bare pages. With `check`, return the lines with the most expected errors, among
    the model-labelled ones if there are any. `sheet` is the path of a PNG of them.
    """
    if not 1 <= lines <= _MAX_LINES:
        raise UserError(f"--lines {lines}: expected a number from 1 to {_MAX_LINES}; retrain before requesting more")
    if sheet is not None:
        require_png(Path(sheet))
        require_new_path(Path(sheet), force)
    model = load(run, device=device)
    model.require_head()
    datasets = open_sources([Path(data)], False, (), device)
    dataset, candidates = max(((item, _find_candidates(item, check)) for item in datasets), key=lambda x: len(x[1]))
    if not len(candidates):
        raise UserError(f"{data}: every line that training can use is transcribed; add more pages")
    candidates = np.sort(np.random.default_rng(0).permutation(candidates)[:_MAX_CANDIDATES])

    log_message(f"Recognizing {format_count(len(candidates), 'line')} of {dataset.name}")
    predictions = []
    with track_progress("suggest") as update_progress:
        for prediction in model.read_dataset(dataset, candidates):
            predictions.append(prediction)
            update_progress(len(predictions) / len(candidates), "")
    if check:
        positions = select_lines_to_check(predictions, lines)
    else:
        positions = select_lines_to_label(model, dataset, candidates, predictions, lines)
    if not len(positions):
        raise UserError(f"{run}: recognizes no text in the untranscribed lines of {dataset.path}; train it for longer")

    indices = candidates[positions]
    selected_lines = list(dataset.read_lines(indices))
    suggestions = [
        Suggestion(
            line.id,
            line.page,
            line.origin,
            predictions[position].text,
            predictions[position].confidence,
            int(line_number) or None,
        )
        for line, position, line_number in zip(
            selected_lines, positions, dataset.read_line_numbers(indices), strict=True
        )
    ]
    if sheet is not None:
        captions = (
            f"{rank}. page {item.page or 'unknown'}, line {item.line_number or item.id}\npredicted:  {item.text}"
            for rank, item in enumerate(suggestions, 1)
        )
        write_contact_sheet(Path(sheet), zip(captions, (line.image for line in selected_lines), strict=True))
    return SuggestResult(None if sheet is None else Path(sheet), suggestions)


def _find_candidates(dataset: Dataset, check: bool) -> Indices:
    if check and dataset.is_model_labeled.any():
        return np.flatnonzero(dataset.is_model_labeled)
    indices = dataset.get_split_indices("train") if dataset.has_given_splits and not check else np.arange(len(dataset))
    return indices[~dataset.has_text[indices]]

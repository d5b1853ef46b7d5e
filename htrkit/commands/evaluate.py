"""`htrkit evaluate`: score a recognizer, or any tool's predictions, on a dataset's transcribed lines."""

from collections.abc import Iterable
from pathlib import Path

from htrkit.commands.import_lines import open_or_import_datasets
from htrkit.core.console import log_message, track_progress
from htrkit.core.errors import SkippedItem, UserError, require_choice
from htrkit.core.filesystem import StrPath, require_new_path
from htrkit.core.formatting import format_count
from htrkit.core.paths import to_unique_list
from htrkit.data.dataset import Dataset
from htrkit.data.evaluation_lines import select_scored_lines
from htrkit.data.manifest import find_manifests
from htrkit.data.preview import load_preview_images
from htrkit.evaluation.error_analysis import Evaluation, compute_calibration, count_confusions, find_worst_lines
from htrkit.evaluation.page_variation import compute_widened_metrics
from htrkit.evaluation.predictions import build_predictions
from htrkit.imaging.contact_sheet import require_png, write_contact_sheet
from htrkit.readers.page_predictions import is_page_source, read_page_predictions
from htrkit.readers.predictions import Prediction, read_predictions
from htrkit.storage.results import Rates
from htrkit.storage.run_directory import RECORD_FILE


def evaluate(
    source: StrPath,
    data: StrPath,
    *,
    split: str | None = None,
    checked: str | Iterable[str] | None = None,
    sheet: StrPath | None = None,
    encoding: str = "utf-8",
    device: str = "auto",
    precision: str = "fp32",
    kernels: str = "auto",
    force: bool = False,
) -> Evaluation:
    """Score `source`: a run, filled ALTO or PAGE files, or a table of id, text and optional confidence.

    `data` is a dataset or an export, which is imported first with `checked`. `split` defaults to test, or else val; for
    an export without splits, to every page. A held-out split never includes a page that the model was trained on.
    `sheet` is the path of a PNG contact sheet of the lines with the most errors.
    """
    require_choice("split", split or "test", ("test", "val", "train", "all"))
    if sheet is not None:
        require_png(Path(sheet))
        require_new_path(Path(sheet), force)
    path, model = Path(source), None
    has_pages = is_page_source(path) and not (path / RECORD_FILE).exists()
    if not has_pages and not (path.is_file() and path.suffix != ".safetensors"):
        from htrkit.inference.model import load  # imports the models, which scoring a table does not need

        model = load(path, device=device, precision=precision, kernels=kernels)
        model.require_head()
    is_export = Path(data).exists() and not find_manifests(Path(data))
    dataset = open_or_import_datasets([Path(data)], False, to_unique_list(checked))[0] if is_export else Dataset(data)
    split, indices = select_scored_lines(dataset, split, model.origin if model else {}, is_export)

    line_predictions: list[Prediction | None] = []
    if model:
        head = model.require_head()
        head_kind, label_count, charset = head.kind, model.origin.get("labels"), head.charset
        log_message(f"Recognizing {format_count(len(indices), 'line')} of {dataset.name} (split: {split})")
        model.context.log_summary()
        with track_progress("evaluate") as update_progress:
            for prediction in model.read_dataset(dataset, indices):
                line_predictions.append(prediction)
                update_progress(len(line_predictions) / len(indices), "")
    else:
        head_kind, label_count, charset = "predictions", None, None
        ids, origins = dataset.read_strings("id", indices), dataset.read_strings("origin", indices)
        if has_pages:
            predictions_by_position = read_page_predictions(path, ids, origins)
            indices, line_predictions = indices[list(predictions_by_position)], list(predictions_by_position.values())
        else:
            line_predictions = read_predictions(path, ids, origins, encoding)
        if not any(line_predictions):
            raise UserError(f"{path}: matches none of the {split} lines, such as {ids[0]}; check --split and the ids")

    predictions = build_predictions(dataset, indices, [line[0] if line else "" for line in line_predictions])
    errors = predictions.count_errors()
    worst_lines = find_worst_lines(predictions, errors)
    if sheet is not None:
        captions = (
            f"{line.id}\nreference:  {line.reference}\npredicted:  {line.text}" for line in worst_lines.values()
        )
        images = load_preview_images(dataset, indices[list(worst_lines)]) if worst_lines else []
        write_contact_sheet(Path(sheet), zip(captions, images, strict=True))
    optional_confidences = [line[1] if line else 0.0 for line in line_predictions]
    confidences = [value for value in optional_confidences if value is not None]
    missing_ids = [line_id for line_id, line in zip(predictions.ids, line_predictions, strict=True) if not line]
    return Evaluation(
        path,
        [Rates(head=head_kind, labels=label_count, split=split, **compute_widened_metrics(predictions, charset))],
        count_confusions(predictions),
        list(worst_lines.values()),
        compute_calibration(confidences, errors) if len(confidences) == len(indices) else None,
        [SkippedItem(line_id, "no prediction; scored as empty") for line_id in missing_ids],
    )

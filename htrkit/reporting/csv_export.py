"""Export one row per score, sweep probe and R²-gap, with the run that produced it."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from htrkit.core.filesystem import write_atomically
from htrkit.core.table_cells import escape_cell
from htrkit.reporting.report_builder import Report
from htrkit.reporting.table import Table, format_with_interval
from htrkit.storage.results import Score

_RECORD_COLUMNS = (
    "run",
    "method",
    "size",
    "regime",
    "stage",
    "encoder",
    "frozen",
    "dataset",
    "recipe",
    "budget",
    "seed",
)
_SCORE_COLUMNS = ("head", "labels", "split", "lines", "steps", "val_cer")
_RATES = ("cer", "cer_line_mean", "wer")
_SWEEP_COLUMNS = ("mode", "variance", "components", "overlap")
_COLUMNS = (
    *_RECORD_COLUMNS,
    *_SCORE_COLUMNS,
    *(rate + suffix for rate in _RATES for suffix in ("", "_low", "_high")),
    *("kind", "system", "floor", "pretrained_lines", "basis"),
    *_SWEEP_COLUMNS,
    *("variance_kept", "r2_gap", "control_r2_gap"),
)


def write_csv(path: Path, report: Report) -> None:
    """Write UTF-8 with a byte-order mark, which Excel needs to detect the encoding."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        for row in _iterate_rows(report):
            writer.writerow(
                {key: escape_cell(str(value)) if isinstance(value, str | Path) else value for key, value in row.items()}
            )


def build_sources_table(report: Report) -> Table:
    rows = [
        [
            str(record.run),
            report.row_names[str(record.run)],
            record.dataset,
            record.score.head,
            f"{record.score.labels:,}",
            format_with_interval(record.cer, record.cer_interval),
        ]
        for record in report.results
    ]
    return Table("Every score, and its run", ["run", "system", "dataset", "head", "labels", "CER"], rows)


def _iterate_rows(report: Report) -> Iterator[dict[str, Any]]:
    for record in report.results:
        yield {
            **{name: getattr(record, name) for name in _RECORD_COLUMNS},
            **_get_score_values(record.score),
            "kind": "score",
            "system": report.row_names[str(record.run)],
            "floor": record.load_predictions().compute_floor(record.score.unknown_characters, record.line_mean),
            "pretrained_lines": len(record.pretrained_on),
        }
    for analysis in report.analyses:
        result = analysis.result
        run_values = {name: getattr(analysis, name) for name in ("dataset", "recipe", "seed")}
        run_values |= {"run": result.path, "basis": result.basis}
        for point in result.results:
            sweep_values = {name: getattr(point, name) for name in _SWEEP_COLUMNS}
            sweep_values |= {"kind": "sweep", "variance_kept": point.variance_kept[point.split]}
            yield run_values | _get_score_values(point) | sweep_values
        for alignment in result.alignment:
            gap_values = {name: getattr(alignment, name) for name in ("encoder", "r2_gap", "control_r2_gap")}
            yield run_values | gap_values | {"kind": "gap"}


def _get_score_values(score: Score) -> dict[str, Any]:
    values = {name: getattr(score, name) for name in (*_SCORE_COLUMNS, *_RATES)}
    for rate in _RATES:
        values[f"{rate}_low"], values[f"{rate}_high"] = getattr(score, f"{rate}_interval")
    return values

"""Write every figure for which a report has data."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from htrkit.core.errors import UserError
from htrkit.imaging.contact_sheet import write_contact_sheet
from htrkit.reporting.comparison import group_rows_by_family, select_primary_scores
from htrkit.reporting.figures import write_correlation_plot, write_sweep_plot
from htrkit.reporting.line_samples import load_synthetic_samples
from htrkit.reporting.pca_tables import pool_sweeps
from htrkit.reporting.pooling import pool_scores
from htrkit.reporting.probe_figures import (
    Curve,
    build_label_budget_curves,
    compute_mean_curves,
    get_family_color,
    write_curve_plot,
    write_regime_plot,
)
from htrkit.reporting.report_builder import Report, name_runs
from htrkit.storage.run_directory import METRICS_FILE, RECONSTRUCTIONS_FILE, RunDirectory


@dataclass(frozen=True)
class ReportFigure:
    path: Path
    caption: str


def write_report_figures(report: Report, output_directory: Path, plot_suffix: str) -> Iterator[ReportFigure]:
    """Write and yield the paper's seven figures in order, then the pretraining figures.

    `plot_suffix` selects the format of the plots. Line images are always PNG.
    """
    if sweeps := pool_sweeps(report.analyses):
        write_sweep_plot(path := output_directory / f"sweeps{plot_suffix}", sweeps)
        yield ReportFigure(
            path, "Probe CER against the share of pixel variance really kept, with 95% intervals and seeds."
        )
    pca_runs = [sweep.results[0].path for _, sweep in sweeps]
    pca_runs += [record.result.path for record in report.analyses if not record.result.results]
    yield from _copy_reconstructions(pca_runs, output_directory, "pca", "Lines rebuilt from 80% of the variance")
    bilstm_scores = [score for score in pool_scores(report.results) if score.record.frozen and score.head == "bilstm"]
    colors = {name: get_family_color(row[0]) for name, row in group_rows_by_family(bilstm_scores).items()}
    if bilstm_scores:
        write_regime_plot(path := output_directory / f"regimes{plot_suffix}", select_primary_scores(bilstm_scores))
        caption = "Frozen encoders under the BiLSTM probe: the mean over datasets, and their range."
        yield ReportFigure(path, f"{caption} Δ is the shift from synthetic to real pretraining, where both exist.")
    if report.correlations:
        write_correlation_plot(path := output_directory / f"gaps{plot_suffix}", report.correlations)
        yield ReportFigure(path, "Each encoder's R²-gap against its probe's CER, a point for each dataset.")
    budget_curves = build_label_budget_curves(bilstm_scores)
    if len(budget_curves) > 1 and (mean_curves := compute_mean_curves(budget_curves)):
        path = output_directory / f"labels{plot_suffix}"
        write_curve_plot(path, {"": mean_curves}, "labels (%)", "mean BiLSTM CER (%)", colors)
        yield ReportFigure(path, "Label efficiency: the mean over datasets.")
    pretraining_runs = [record.result.path for record in report.pretrainings]
    if samples := load_synthetic_samples([*pretraining_runs, *(record.run for record in report.results)]):
        write_contact_sheet(path := output_directory / "synthetic.png", samples)
        yield ReportFigure(path, "Synthetic lines.")
    if budget_curves:
        path = output_directory / f"labels-by-dataset{plot_suffix}"
        write_curve_plot(path, budget_curves, "labels", "BiLSTM CER (%)", colors)
        yield ReportFigure(path, "Label efficiency on each dataset.")
    if loss_curves := _read_loss_curves(report):
        write_curve_plot(path := output_directory / f"losses{plot_suffix}", loss_curves, "step", "loss")
        yield ReportFigure(path, "Pretraining losses.")
    yield from _copy_reconstructions(
        pretraining_runs, output_directory, "masked", "Lines, their masks and their reconstructions"
    )


def _copy_reconstructions(
    run_directories: list[Path], output_directory: Path, file_prefix: str, caption: str
) -> Iterator[ReportFigure]:
    source_paths = [directory / RECONSTRUCTIONS_FILE for directory in run_directories]
    for figure_number, source_path in enumerate(filter(Path.exists, source_paths), 1):
        path = shutil.copyfile(source_path, output_directory / f"{file_prefix}-{figure_number}.png")
        yield ReportFigure(path, f"{caption}: {source_path.parent}.")


def _read_loss_curves(report: Report) -> dict[str, dict[str, Curve]]:
    """Return the (step, loss) curves by method and run name, skipping corrupt metrics files."""
    loss_curves: dict[str, dict[str, Curve]] = {}
    names = name_runs([record.result.path for record in report.pretrainings])
    for name, record in zip(names, report.pretrainings, strict=True):
        with suppress(UserError):
            rows = RunDirectory(record.result.path).read_rows(METRICS_FILE)
            if curve := [(row["step"], row["loss"]) for row in rows]:
                loss_curves.setdefault(record.method, {})[name] = curve
    return loss_curves

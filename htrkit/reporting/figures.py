"""Plots of pixel PCA results. The suffix of the output path selects the file format."""

import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from htrkit.core.console import escape_control_characters
from htrkit.core.filesystem import write_atomically
from htrkit.evaluation.sweep_comparison import PooledSweep
from htrkit.reporting.correlation import Correlation

_LINE_STYLES = {"top": "o-", "bot": "s-", "bot+null": "^-"}
_TITLE_WIDTH = 45  # characters


def write_spectrum_plot(path: Path, variances: Sequence[float], dataset_name: str) -> None:
    """Plot the per-component and the cumulative explained variance."""
    fractions, component_numbers = np.array(variances) / sum(variances), np.arange(len(variances)) + 1
    with create_subplots(path, 2) as (component_axes, cumulative_axes):
        component_axes.loglog(component_numbers, fractions)
        cumulative_axes.semilogx(component_numbers, fractions.cumsum())
        for axis in (component_axes.xaxis, component_axes.yaxis, cumulative_axes.xaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        title = escape_control_characters(dataset_name)
        component_axes.set(title=title, xlabel="component", ylabel="share of the variance")
        cumulative_axes.set(xlabel="components", ylabel="cumulative share", ylim=(0, 1))


def write_sweep_plot(path: Path, sweeps: Sequence[tuple[str, PooledSweep]]) -> None:
    """Plot CER against the variance really kept, with one subplot per (name, sweep) pair and one dot per seed."""
    with create_subplots(path, len(sweeps)) as subplots:
        for axes, (name, sweep) in zip(subplots, sweeps, strict=True):
            full_cell = sweep.cells[0]
            for index, (mode, line_style) in enumerate(_LINE_STYLES.items()):
                if mode == "bot+null" and not sweep.has_null_space:
                    continue
                cells = sorted((cell for cell in sweep.cells if cell.mode == mode), key=lambda cell: cell.kept_variance)
                fractions, color = [cell.kept_variance for cell in cells], f"C{index}"
                axes.plot(fractions, [cell.cer for cell in cells], line_style, label=mode, color=color)
                axes.vlines(fractions, *zip(*map(sweep.compute_interval, cells), strict=True), color=color, alpha=0.4)
                points = [point for cell in cells for point in cell.points]
                seed_cers = [errors.rate for cell in cells for errors in cell.errors]
                axes.scatter([point.variance_kept[point.split] for point in points], seed_cers, s=6, color=color)
            axes.axhline(full_cell.cer, color="black", linestyle="--", label="full")
            split = full_cell.points[0].split
            title = textwrap.fill(escape_control_characters(f"{name}, by {sweep.results[0].basis}"), _TITLE_WIDTH)
            axes.set(title=title, xlabel=f"share of the {split} variance kept", ylabel=f"{split} CER (%)")
            axes.set(xlim=(0, 1.02), ylim=(0, max(100, *(cell.cer for cell in sweep.cells))))
            axes.legend()


def write_correlation_plot(path: Path, correlations: Sequence[Correlation]) -> None:
    """Plot probe CER against R²-gap, with one subplot per correlation."""
    with create_subplots(path, len(correlations)) as subplots:
        for axes, correlation in zip(subplots, correlations, strict=True):
            axes.scatter(correlation.gaps, correlation.cers, label="encoder")
            axes.scatter(correlation.control_gaps, correlation.cers, marker="x", color="grey", label="random weights")
            for dataset_name, gap, cer in zip(correlation.datasets, correlation.gaps, correlation.cers, strict=True):
                label = escape_control_characters(dataset_name)
                axes.annotate(label, (gap, cer), xytext=(4, 4), textcoords="offset points", fontsize=8)
            statistics = "" if correlation.rho is None else f": ρ = {correlation.rho:+.2f}, p = {correlation.p:.2g}"
            title = textwrap.fill(escape_control_characters(correlation.encoder + statistics), _TITLE_WIDTH)
            axes.set(title=title, xlabel=f"R²-gap ({correlation.basis})", ylabel="BiLSTM CER (%)")
            axes.margins(0.2)
        subplots[0].legend()


@contextmanager
def create_subplots(path: Path, subplot_count: int) -> Iterator[list[Any]]:
    """Yield `subplot_count` axes in up to three columns, and save the figure to `path` on exit."""
    column_count, row_count = min(3, subplot_count), -(-subplot_count // 3)
    with (
        rc_context({"text.parse_math": False, "pdf.fonttype": 42}),  # "$" in a name must not start mathtext
        warnings.catch_warnings(action="ignore", category=UserWarning),  # glyphs missing from the font
    ):
        figure = Figure(figsize=(5 * column_count, 3.8 * row_count), layout="constrained")
        yield [figure.add_subplot(row_count, column_count, index + 1) for index in range(subplot_count)]
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format=path.suffix[1:].lower(), dpi=130)

"""Plots of pretraining and probe results."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean

from matplotlib.patches import Patch

from htrkit.core.console import escape_control_characters
from htrkit.reporting.comparison import find_regime_shifts, get_family, group_rows_by_family
from htrkit.reporting.figures import create_subplots
from htrkit.reporting.pooling import PooledScore
from htrkit.reporting.table import group_by

Curve = Sequence[tuple[float, float]]  # (x, y) points

_MARKERS = "osD^vPX*"
_FAMILY_COLORS = {"Pixel reconstruction": "C1", "JEPA": "C0", "Contrastive": "C2", "No pretraining": "C7"}
_HATCHES = {"synthetic": "///"}
_BAR_WIDTH = 0.4


def get_family_color(score: PooledScore) -> str:
    return _FAMILY_COLORS.get(get_family(score.record.method), "C4")


def write_regime_plot(path: Path, scores: list[PooledScore]) -> None:
    """Plot each row's mean CER over datasets and its range. A synthetic and a real row share a tick, with their Δ."""
    shifts = find_regime_shifts(scores)
    bar_groups: list[tuple[str, list[list[PooledScore]], str]] = []  # tick label, bars and annotation
    for name, row in group_rows_by_family(scores).items():
        bar_groups += [
            (shift.name, [shift.synthetic, shift.real], f"Δ {shift.difference:+z.1f}")
            for shift in shifts
            if shift.real[0].name == name
        ]
        if not any(name in (shift.synthetic[0].name, shift.real[0].name) for shift in shifts):
            bar_groups.append((name, [row], ""))
    dataset_count = len({score.evaluation_key for score in scores})
    with create_subplots(path, 1) as (axes,):
        axes.figure.set_figwidth(max(5, 1.5 + 0.8 * len(bar_groups)))
        tick_labels = []
        for x, (name, bars, annotation) in enumerate(bar_groups):
            for index, bar in enumerate(bars):
                cers = [score.cer for score in bar]
                error_bars = [[max(0, mean(cers) - min(cers))], [max(0, max(cers) - mean(cers))]]
                style = {"color": get_family_color(bar[0]), "hatch": _HATCHES.get(bar[0].record.regime)}
                offset = (index - (len(bars) - 1) / 2) * _BAR_WIDTH
                axes.bar(x + offset, mean(cers), _BAR_WIDTH, yerr=error_bars, capsize=2, edgecolor="white", **style)
            top = max(score.cer for bar in bars for score in bar)
            axes.annotate(annotation, (x, top), xytext=(0, 4), textcoords="offset points", ha="center", fontsize=9)
            coverage = "" if len(bars[0]) == dataset_count else f" ({len(bars[0])} of {dataset_count} datasets)"
            tick_labels.append(textwrap.fill(escape_control_characters(name) + coverage, 28))
        axes.set_xticks(range(len(bar_groups)), tick_labels, rotation=30, ha="right", rotation_mode="anchor")
        axes.set(ylabel="mean BiLSTM CER (%)")
        axes.margins(y=0.1)
        if any(score.record.regime == "synthetic" for score in scores):
            handles = [
                Patch(facecolor="grey", edgecolor="white", hatch=_HATCHES.get(regime), label=f"{regime} pretraining")
                for regime in ("synthetic", "real")
            ]
            axes.figure.legend(handles=handles, loc="outside upper right", ncols=2)


def build_label_budget_curves(scores: list[PooledScore]) -> dict[str, dict[str, Curve]]:
    """Return the (label count, CER) curves by dataset and encoder, omitting curves with a single point."""
    curves_by_dataset: dict[str, dict[str, Curve]] = {
        key.dataset + f" {key.split}" * (key.split != "test"): {
            name: sorted((score.labels, score.cer) for score in row)
            for name, row in group_rows_by_family(dataset_scores).items()
            if len(row) > 1
        }
        for key, dataset_scores in group_by(scores, lambda score: score.evaluation_key).items()
    }
    return {dataset_name: curves for dataset_name, curves in curves_by_dataset.items() if curves}


def compute_mean_curves(curves_by_dataset: dict[str, dict[str, Curve]]) -> dict[str, Curve]:
    """Average each encoder's curves over the datasets, with x as a percentage of the largest label budget.

    Encoders whose number of budgets differs between datasets are omitted.
    """
    mean_curves: dict[str, Curve] = {}
    for name in next(iter(curves_by_dataset.values()), {}):
        encoder_curves = [curves.get(name, ()) for curves in curves_by_dataset.values()]
        if len(set(map(len, encoder_curves))) == 1:
            normalized_curves = [
                [(100 * label_count / curve[-1][0], cer) for label_count, cer in curve] for curve in encoder_curves
            ]
            mean_curves[name] = [
                (mean(x for x, _ in points), mean(y for _, y in points))
                for points in zip(*normalized_curves, strict=True)
            ]
    return mean_curves


def write_curve_plot(
    path: Path,
    curves_by_title: dict[str, dict[str, Curve]],
    xlabel: str,
    ylabel: str,
    colors: Mapping[str, str] | None = None,
) -> None:
    """Plot one subplot per title. With `colors` by curve name, x is logarithmic, with a marker and a tick per point."""
    log_scale = colors is not None
    with create_subplots(path, len(curves_by_title)) as subplots:
        for axes, (title, curves) in zip(subplots, curves_by_title.items(), strict=True):
            for name, curve in curves.items():
                marker = _MARKERS[list(colors).index(name) % len(_MARKERS)] if colors else ""
                label = " " + escape_control_characters(name)  # matplotlib hides labels that start with "_"
                axes.plot(*zip(*curve, strict=True), marker=marker, label=label, color=colors[name] if colors else None)
            xscale = "log" if log_scale else "linear"
            axes.set(title=escape_control_characters(title), xlabel=xlabel, ylabel=ylabel, xscale=xscale)
            if log_scale:
                ticks = sorted({round(x) for curve in curves.values() for x, _ in curve} - {0})
                axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
                axes.minorticks_off()
            axes.legend(fontsize=7)

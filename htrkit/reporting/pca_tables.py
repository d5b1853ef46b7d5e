"""Tables of pixel PCA results, pooled over seeds."""

from collections.abc import Iterable, Sequence
from statistics import mean, stdev

from htrkit.core.formatting import format_count
from htrkit.evaluation.sweep_comparison import PooledSweep, SweepCell, load_pooled_sweep
from htrkit.reporting.correlation import Correlation
from htrkit.reporting.records import PcaRecord
from htrkit.reporting.table import MISSING_VALUE, Table, format_with_interval, group_by
from htrkit.reporting.variants import name_variants


def pool_sweeps(records: Sequence[PcaRecord]) -> list[tuple[str, PooledSweep]]:
    """Pool and name the finished sweeps that differ only in their seed. A repeated seed counts once."""
    sweeps = []
    finished = [record for record in records if record.result.finished and record.result.results]
    for (dataset, recipe, _), records_of_basis in group_by(
        finished, lambda record: (record.dataset, record.recipe, record.result.basis)
    ).items():
        groups = group_by(
            records_of_basis, lambda record: (frozenset(record.settings.items()), record.result.results[0].split)
        ).values()
        variants = name_variants([group[0].settings for group in groups], [dataset] * len(groups))
        for group, variant in zip(groups, variants, strict=True):
            name = ", ".join(filter(None, (dataset, f"{recipe} recipe", variant)))
            sweeps.append((name, load_pooled_sweep(list({record.seed: record.result for record in group}.values()))))
    return sweeps


def build_sweep_tables(sweep: PooledSweep, name: str) -> list[Table]:
    """Return the table of all probes and, if there are any, the table of the comparisons at equal variance."""

    def format_row(cell: SweepCell) -> list[str]:
        points = cell.points
        kept_variances = (mean(point.variance_kept[split] for point in points) for split in points[0].variance_kept)
        std_text = f" ±{stdev(errors.rate for errors in cell.errors):.1f}" if len(points) > 1 else ""
        return [
            cell.mode,
            f"{points[0].variance:g}",
            _format_range(point.components for point in points),
            _format_range(point.overlap for point in points),
            "/".join(f"{100 * fraction:.0f}" for fraction in kept_variances),
            format_with_interval(cell.cer, sweep.compute_interval(cell)) + std_text,
        ]

    result, full_points = sweep.results[0], sweep.cells[0].points
    full_point = full_points[0]
    notes = [
        f"CER (%){', the mean over lines,' * result.line_mean} on "
        f"{format_count(full_point.lines, full_point.split + ' line')}, "
        f"with 95% intervals over {full_point.bootstrap_unit}s and {format_count(len(full_points), 'seed')}, "
        f"after {_format_range(point.steps for point in full_points)} steps on "
        f"{format_count(full_point.labels, 'label')}. "
        f"Kept: the variance (%) really kept in {'/'.join(full_point.variance_kept)}. "
        "Overlap: components in both top and bot."
    ]
    if sweep.floor:
        notes.append(f"The charset sets a floor of {sweep.floor:.1f}.")
    verdict_notes = [sweep.format_verdict()] if result.finished else []
    comparison_rows = [
        [
            comparison.mode,
            f"{100 * comparison.top_variance:.0f}/{100 * comparison.bottom_variance:.0f}",
            f"{comparison.top_cer:.1f}" + "†" * comparison.is_top_interpolated,
            f"{comparison.bottom_cer:.1f}" + "†" * comparison.is_bottom_interpolated,
            f"{comparison.top_cer - comparison.bottom_cer:+z.1f} "
            f"({comparison.interval[0]:+z.1f} to {comparison.interval[1]:+z.1f})",
        ]
        for comparison in (sweep.comparisons if result.finished else [])
    ]
    ranks = _format_range(item.rank for item in sweep.results)
    title = f"{name}: {ranks} components by {result.basis}, from {format_count(result.lines, 'line')}"
    header, rows = ["mode", "variance", "components", "overlap", "kept", "CER"], list(map(format_row, sweep.cells))
    if not comparison_rows:
        return [Table(title, header, rows, notes + verdict_notes)]
    comparison_note = "Kept: the variance (%) of the scored lines in top and in the bottom mode."
    if any("†" in cell for row in comparison_rows for cell in row):
        comparison_note += " † Interpolated between two probes."
    return [
        Table(title, header, rows, notes),
        Table(
            f"{name}: CER (%) by {result.basis} at equal variance",
            ["bottom mode", "kept", "top", "bottom", "top less bottom"],
            comparison_rows,
            [comparison_note, *verdict_notes],
        ),
    ]


def build_correlation_table(correlations: list[Correlation]) -> Table:
    def format_statistic(rho: float | None, p_value: float | None) -> str:
        return MISSING_VALUE if rho is None else f"{rho:+.2f} ({p_value:.2g})"

    rows = [
        [
            correlation.encoder,
            correlation.basis,
            str(len(correlation.datasets)),
            _format_range(correlation.seeds),
            f"{mean(correlation.gaps):+.3f}",
            format_statistic(correlation.rho, correlation.p),
            format_statistic(correlation.control_rho, correlation.control_p),
        ]
        for correlation in correlations
    ]
    note = (
        "Spearman's ρ over n datasets (three at least), each the mean of its seeds, with p by permutation. The paper "
        "finds it negative. Control: the gaps of the same architecture with random weights, against the same CERs."
    )
    header = ["encoder", "basis", "n", "seeds", "mean gap", "ρ (p)", "control"]
    return Table("R²-gap against BiLSTM CER", header, rows, [note])


def _format_range(counts: Iterable[int]) -> str:
    ordered = sorted(counts)
    return "–".join(f"{count:,}" for count in dict.fromkeys((ordered[0], ordered[-1])))

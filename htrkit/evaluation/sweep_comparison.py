"""Compare the two ends of a PCA spectrum at equal retained variance, over the seeds of a sweep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import mean

from htrkit.core.formatting import format_count
from htrkit.evaluation.error_rates import ErrorCounts
from htrkit.evaluation.predictions import load_predictions
from htrkit.evaluation.seed_intervals import average_errors, compute_seed_interval
from htrkit.storage.results import PcaResult, Point
from htrkit.storage.run_directory import RunDirectory

_MAX_FULL_CER = 50.0  # above this CER on unmodified lines, the probe is undertrained
_CHANCE_LEVEL_CER = 60.0  # predicting frequent letters gives a CER of about 70, so differences above 60 are noise
_MAX_INTERPOLATED_RANGE = 0.3  # of the variance, between the two probes that a CER is interpolated from
_MAX_VARIANCE_MISMATCH = 0.03  # otherwise, between a probe and the nearest one of the other end


@dataclass(frozen=True)
class SweepCell:
    """The probes of one mode and threshold. The lists have one item per seed."""

    points: list[Point]
    errors: list[ErrorCounts]

    @property
    def mode(self) -> str:
        return self.points[0].mode

    @property
    def kept_variance(self) -> float:
        """The mean fraction of the evaluated lines' variance that the reconstructions retain."""
        return mean(point.variance_kept[point.split] for point in self.points)

    @property
    def cer(self) -> float:
        return mean(errors.rate for errors in self.errors)


WeightedCells = list[tuple[SweepCell, float]]


@dataclass(frozen=True)
class MatchedComparison:
    mode: str  # "bot" or "bot+null"
    top_variance: float
    bottom_variance: float  # equal to `top_variance` if either CER is interpolated
    top_cer: float
    bottom_cer: float
    is_top_interpolated: bool
    is_bottom_interpolated: bool
    interval: list[float]  # of top_cer - bottom_cer


@dataclass(frozen=True)
class PooledSweep:
    results: Sequence[PcaResult]  # one per seed, with the same modes and thresholds
    cells: list[SweepCell]  # the first is "full"
    pages: Sequence[str]
    floor: float = 0.0  # the lowest CER that the charset allows

    @property
    def has_null_space(self) -> bool:
        """Whether the basis is incomplete. Otherwise bot+null is bot."""
        return self.cells[0].points[0].components > self.results[0].rank

    def compute_interval(self, cell: SweepCell) -> list[float]:
        if len(cell.points) == 1:
            return cell.points[0].get_headline_cer(self.results[0].line_mean)[1]
        return compute_seed_interval(cell.errors, self.pages)

    @cached_property
    def comparisons(self) -> list[MatchedComparison]:
        """Top against each bottom mode at the same variance, unless both are at chance level."""
        return [
            comparison
            for comparison in self._compare_all()
            if min(comparison.top_cer, comparison.bottom_cer) < _CHANCE_LEVEL_CER
        ]

    def format_verdict(self) -> str:
        if reason := self._find_inconclusive_reason():
            return f"The sweep is inconclusive: {reason}."
        counts = {}  # by mode: comparisons that top wins, that it loses, and in total
        for mode in dict.fromkeys(comparison.mode for comparison in self.comparisons):
            intervals = [comparison.interval for comparison in self.comparisons if comparison.mode == mode]
            counts[mode] = sum(high < 0 for _, high in intervals), sum(low > 0 for low, _ in intervals), len(intervals)
        if all(2 * better >= total and not worse for better, worse, total in counts.values()):
            conclusion = "The signal lives in the high-variance directions, as the paper says"
        elif all(2 * worse >= total and not better for better, worse, total in counts.values()):
            conclusion = "The signal lives in the low-variance directions, the opposite of the paper's claim"
        else:
            conclusion = "Neither end of the spectrum reads consistently better, so the paper's claim is not borne out"
        evidence = "; ".join(
            f"better than {mode} in {better} and worse in {worse} of {format_count(total, 'comparison')}"
            for mode, (better, worse, total) in counts.items()
        )
        verdict = f"{conclusion}: at equal variance, top reads clearly {evidence}."
        if len(self.results) > 1:
            return f"{verdict} This is over {len(self.results)} seeds."
        return f"{verdict} This is provisional, from one seed: repeat it with another --seed, and run `htrkit report`."

    def _find_inconclusive_reason(self) -> str:
        full_cell, *cells = self.cells
        if full_cell.cer > _MAX_FULL_CER:
            return (
                f"the probe has not learned to read even whole lines (CER {full_cell.cer:.1f}), "
                "so give it more --steps or labels, or for lines of uneven size, --set straighten=true"
            )
        if self.comparisons:
            return ""
        top_cells, bottom_cells = self._select_cells("top"), self._select_cells("bot")
        if not (top_cells and bottom_cells):
            return "at each threshold top or bot needs every component, so try a lower --variance"
        if any(self._compare_all()) or all(cell.cer >= _CHANCE_LEVEL_CER for cell in cells):
            return "no probe could read its reconstruction at equal variance, so try a higher --variance"
        top_text, bottom_text = (
            ", ".join(f"{cell.kept_variance:.0%}" for cell in group) for group in (top_cells, bottom_cells)
        )
        return (
            f"top keeps {top_text} of the variance and bot {bottom_text}, which cannot be compared, "
            "so add --variance thresholds"
        )

    def _select_cells(self, mode: str) -> list[SweepCell]:
        """Return the distinct cells of `mode` by ascending variance, except those that retain every component."""
        bottom_cells = {cell.points[0].variance: cell for cell in self.cells if cell.mode == "bot"}
        cells = {}
        for cell in (cell for cell in self.cells if cell.mode == mode):
            span_cell = bottom_cells.get(cell.points[0].variance, cell) if mode == "bot+null" else cell
            is_complete = any(
                point.components >= result.rank for point, result in zip(span_cell.points, self.results, strict=True)
            )
            if not is_complete:
                cells[cell.kept_variance] = cell
        return [cells[variance] for variance in sorted(cells)]

    def _compare_all(self) -> Iterator[MatchedComparison]:
        """Each end is interpolated at the probes of the other, so that the interpolation error favors neither."""
        top_cells = self._select_cells("top")
        for mode in ("bot", "bot+null") if self.has_null_space else ("bot",):
            bottom_cells = self._select_cells(mode)
            pairs = [([(cell, 1.0)], _match_variance(cell.kept_variance, bottom_cells)) for cell in top_cells]
            pairs += [(_match_variance(cell.kept_variance, top_cells), [(cell, 1.0)]) for cell in bottom_cells]
            comparisons = [self._compare_cells(mode, top, bottom) for top, bottom in pairs if top and bottom]
            comparisons.sort(key=lambda comparison: comparison.top_variance)
            previous_variance = -1.0
            for comparison in comparisons:  # two probes of nearly equal variance give the same comparison twice
                if comparison.top_variance - previous_variance > _MAX_VARIANCE_MISMATCH:
                    previous_variance = comparison.top_variance
                    yield comparison

    def _compare_cells(self, mode: str, top: WeightedCells, bottom: WeightedCells) -> MatchedComparison:
        def interpolate(weighted_cells: WeightedCells) -> tuple[float, list[ErrorCounts]]:
            cells, weights = zip(*weighted_cells, strict=True)
            errors_by_seed = zip(*(cell.errors for cell in cells), strict=True)
            variance = sum(weight * cell.kept_variance for cell, weight in weighted_cells)
            return variance, [average_errors(errors, weights) for errors in errors_by_seed]

        (top_variance, top_errors), (bottom_variance, bottom_errors) = interpolate(top), interpolate(bottom)
        return MatchedComparison(
            mode,
            top_variance,
            bottom_variance,
            average_errors(top_errors).rate,
            average_errors(bottom_errors).rate,
            is_top_interpolated=len(top) > 1,
            is_bottom_interpolated=len(bottom) > 1,
            interval=compute_seed_interval(top_errors, self.pages, bottom_errors),
        )


def load_pooled_sweep(results: Sequence[PcaResult]) -> PooledSweep:
    """`results` differ only in their seed, and have at least the probe on unmodified lines."""
    cells = []
    for points in zip(*(result.results for result in results), strict=True):
        errors = []
        for point, result in zip(points, results, strict=True):
            predictions = load_predictions(RunDirectory(result.path), point.name, point.lines)
            errors.append(predictions.count_errors(result.line_mean))
        cells.append(SweepCell(list(points), errors))
    floors = [predictions.compute_floor(point.unknown_characters, results[0].line_mean) for point in cells[0].points]
    return PooledSweep(results, cells, predictions.pages, mean(floors))


def _match_variance(variance: float, cells: Sequence[SweepCell]) -> WeightedCells:
    """Return the weighted cells that estimate the CER at `variance`, or none. `cells` are in ascending order."""
    below = [cell for cell in cells if cell.kept_variance <= variance][-1:]
    above = [cell for cell in cells if cell.kept_variance > variance][:1]
    if below and above and (gap := above[0].kept_variance - below[0].kept_variance) <= _MAX_INTERPOLATED_RANGE:
        weight = (variance - below[0].kept_variance) / gap
        return [(below[0], 1 - weight), (above[0], weight)]
    nearest = sorted([*below, *above], key=lambda cell: abs(cell.kept_variance - variance))[:1]
    return [(cell, 1.0) for cell in nearest if abs(cell.kept_variance - variance) <= _MAX_VARIANCE_MISMATCH]

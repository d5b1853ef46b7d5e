"""Build the tables of a report from run records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from htrkit.core.errors import SkippedItem
from htrkit.reporting.comparison import (
    find_comparability_warnings,
    find_contamination_warnings,
    select_primary_scores,
)
from htrkit.reporting.correlation import Correlation, compute_correlations
from htrkit.reporting.dataset_table import build_dataset_table
from htrkit.reporting.pca_tables import build_correlation_table, build_sweep_tables, pool_sweeps
from htrkit.reporting.pooling import pool_scores
from htrkit.reporting.records import PcaRecord, PretrainingRecord, Record, ScoreRecord
from htrkit.reporting.score_tables import build_probe_tables, build_recognizer_tables
from htrkit.reporting.table import Table, format_number
from htrkit.storage.results import LanguageResult


@dataclass(frozen=True)
class Report:
    tables: list[Table]
    warnings: list[str]  # budgets and recipes that differ between compared runs, and pretrained test lines
    problems: list[SkippedItem]  # corrupt and unfinished runs
    pretrainings: list[PretrainingRecord]
    results: list[ScoreRecord]
    analyses: list[PcaRecord]
    correlations: list[Correlation]
    row_names: dict[str, str]  # by run directory

    @property
    def diagnostics(self) -> list[str]:
        """One message for each entry of `warnings` and `problems`."""
        return [*self.warnings, *(f"{problem.source}: {problem.reason}" for problem in self.problems)]


def build_report(records: Sequence[Record], problems: list[SkippedItem]) -> Report:
    pretraining_records = [record for record in records if isinstance(record, PretrainingRecord)]
    pca_records = [record for record in records if isinstance(record, PcaRecord)]
    score_records = [record for record in records if isinstance(record, ScoreRecord)]
    scores = pool_scores(score_records)
    probe_scores = [score for score in scores if score.record.frozen]
    correlations = compute_correlations(pca_records, probe_scores)
    tables = [
        build_dataset_table(pretraining_records, score_records, pca_records),
        _build_pretraining_table(pretraining_records),
        *build_probe_tables(probe_scores),
        _build_language_model_table([record for record in records if isinstance(record, LanguageResult)]),
        *build_recognizer_tables([score for score in scores if not score.record.frozen]),
        *(table for name, sweep in pool_sweeps(pca_records) for table in build_sweep_tables(sweep, name)),
        build_correlation_table(correlations),
    ]
    return Report(
        tables=[table for table in tables if table.rows],
        warnings=find_contamination_warnings(scores) + find_comparability_warnings(select_primary_scores(probe_scores)),
        problems=problems,
        pretrainings=pretraining_records,
        results=score_records,
        analyses=pca_records,
        correlations=correlations,
        row_names={str(record.run): score.name for score in scores for record in score.records},
    )


def name_runs(directories: Sequence[Path]) -> list[str]:
    """Return the name of each directory, or its path if another one has the same name."""
    name_counts = Counter(directory.name for directory in directories)
    return [directory.name if name_counts[directory.name] == 1 else str(directory) for directory in directories]


def _build_pretraining_table(records: list[PretrainingRecord]) -> Table:
    def format_row(name: str, record: PretrainingRecord) -> list[str]:
        result = record.result
        return [
            name,
            record.method,
            f"{result.steps:,}",
            f"{format_number(result.loss_first, '.3g')} → {format_number(result.loss_last, '.3g')}",
            format_number(result.effective_rank, ".1f"),
            format_number(result.lines_per_second, ",.0f"),
        ]

    rows = list(map(format_row, name_runs([record.result.path for record in records]), records))
    return Table("Pretraining", ["run", "method", "steps", "loss", "rank", "lines/s"], rows)


def _build_language_model_table(results: list[LanguageResult]) -> Table:
    rows = [
        [name, f"{result.vocabulary:,}", f"{result.tokens_seen:,}", format_number(result.perplexity, ".2f")]
        for name, result in zip(name_runs([result.path for result in results]), results, strict=True)
    ]
    return Table("Language models", ["run", "vocabulary", "tokens seen", "perplexity"], rows)

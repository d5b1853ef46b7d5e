"""Tables of pooled probe and recognizer scores, including the paper's Tables 1 and 2."""

from collections.abc import Callable, Iterator, Sequence
from statistics import mean

from htrkit.core.formatting import format_count
from htrkit.evaluation.error_rates import select_bootstrap_unit
from htrkit.reporting.comparison import (
    find_previous_stage,
    find_regime_shifts,
    format_annotations,
    format_score_notes,
    get_family,
    group_rows_by_family,
    select_primary_scores,
)
from htrkit.reporting.pooling import EvaluationKey, PooledScore
from htrkit.reporting.table import Cell, Table, build_ranked_table, format_number, format_with_interval, group_by

Annotations = dict[PooledScore, str]

_MIN_SHOWN_FLOOR = 0.05  # a lower one is displayed as 0.0


def build_probe_tables(scores: Sequence[PooledScore]) -> Iterator[Table]:
    primary_scores = select_primary_scores(scores)
    annotations = format_annotations(primary_scores)
    for group in group_by(primary_scores, lambda score: score.evaluation_key).values():
        yield _build_probe_table(group, annotations)
    yield _build_cross_dataset_probe_table(primary_scores, annotations)
    yield _build_regime_shift_table(primary_scores)
    yield from map(
        _build_label_budget_table, group_by(scores, lambda score: (score.evaluation_key, score.head)).values()
    )


def build_recognizer_tables(scores: Sequence[PooledScore]) -> Iterator[Table]:
    annotations = format_annotations(scores)
    for group in group_by(scores, lambda score: score.evaluation_key).values():
        yield _build_recognizer_table(group, annotations)
    yield _build_cross_dataset_recognizer_table(scores, annotations)


def _create_interval_cell(score: PooledScore | None, annotations: Annotations) -> Cell:
    if score is None:
        return Cell()
    text = format_with_interval(score.cer, score.cer_interval) + annotations[score]
    return Cell(text, None if score.is_contaminated else score.cer, score.record.line_mean)


def _build_dataset_table(
    title: str, header: list[str], rows: list[tuple[list[Cell], list[PooledScore]]], first_note: str = ""
) -> Table:
    """Each of `rows` is its cells and its scores, all on the same lines. A column of charset floors is appended."""
    scores = [score for _, row_scores in rows for score in row_scores]
    notes = [f"95% intervals over {select_bootstrap_unit(scores[0].pages)}s and seeds. {first_note}".strip()]
    cells = [row_cells for row_cells, _ in rows]
    if any(score.floor >= _MIN_SHOWN_FLOOR for score in scores):
        header = [*header, "floor"]
        cells = [[*row_cells, Cell(f"{row_scores[0].floor:.1f}")] for row_cells, row_scores in rows]
        notes.append("Floor: the lowest CER that the charset allows.")
    return build_ranked_table(title, header, cells, notes + format_score_notes(scores))


def _build_probe_table(scores: list[PooledScore], annotations: Annotations) -> Table:
    """Tabulate the probes on one dataset, with confidence intervals and the rescue gap (linear minus BiLSTM CER)."""
    rows = []
    for name, group in group_by(sorted(scores, key=lambda score: score.cer), lambda score: score.name).items():
        bilstm, linear = map({score.head: score for score in group}.get, ("bilstm", "linear"))
        rescue_gap = format_number(linear.cer - bilstm.cer if linear and bilstm else None, "+z.1f")
        cer_cells = [_create_interval_cell(score, annotations) for score in (bilstm, linear)]
        rows.append(([Cell(name), *cer_cells, Cell(rescue_gap)], group))
    key, line_count = scores[0].evaluation_key, len(scores[0].pages)
    title = (
        f"{key.dataset}: {key.split} CER (%) on {format_count(line_count, 'line')}, with "
        f"{format_count(scores[0].labels, 'label')}"
    )
    header = ["encoder", "BiLSTM", "linear", "rescue gap"]
    return _build_dataset_table(title, header, rows, "Rescue gap: linear less BiLSTM.")


def _build_recognizer_table(scores: list[PooledScore], annotations: Annotations) -> Table:
    """Tabulate the recognizers on one dataset, sorted by CER."""
    rows = []
    for score in sorted(scores, key=lambda score: score.cer):
        runs = score.record.run.name if len(score.records) == 1 else f"{len(score.records)} runs"
        cells = [Cell(score.name), Cell(f"{score.labels:,}"), Cell(score.record.budget)]
        rows.append(([*cells, _create_interval_cell(score, annotations), Cell(runs)], [score]))
    key = scores[0].evaluation_key
    title = f"Recognisers on {key.dataset}: {key.split} CER (%) on {format_count(len(scores[0].pages), 'line')}"
    return _build_dataset_table(title, ["system", "labels", "budget", "CER", "run"], rows)


def _build_cross_dataset_table(
    title: str,
    first_column: str,
    scores: list[PooledScore],
    annotations: Annotations,
    get_difference: Callable[[PooledScore], float | None],
    first_notes: list[str],
) -> Table:
    """Tabulate the CER by system and dataset, by family, with `get_difference` in parentheses."""
    keys = list(dict.fromkeys(score.evaluation_key for score in scores))

    def create_cell(cell_scores: list[PooledScore], annotation: str = "") -> Cell:
        cer = mean(score.cer for score in cell_scores)
        differences = [value for value in map(get_difference, cell_scores) if value is not None]
        suffix = f" ({mean(differences):+z.1f})" if len(differences) == len(cell_scores) else ""
        is_ranked = not any(score.is_contaminated for score in cell_scores)
        return Cell(f"{cer:.1f}{annotation}{suffix}", cer if is_ranked else None, cell_scores[0].record.line_mean)

    rows, families = [], []
    for name, group in group_rows_by_family(scores).items():
        score_by_key = {score.evaluation_key: score for score in group}
        cells = [create_cell([score], annotations[score]) if score else Cell() for score in map(score_by_key.get, keys)]
        rows.append([Cell(name), *cells, create_cell(group) if len(score_by_key) == len(keys) else Cell()])
        families.append(get_family(group[0].record.method))
    notes = first_notes + format_score_notes(scores)
    floors = {key: max(score.floor for score in scores if score.evaluation_key == key) for key in keys}
    if floor_texts := [f"{floor:.1f} on {key.dataset}" for key, floor in floors.items() if floor >= _MIN_SHOWN_FLOOR]:
        notes.append(f"Charsets set floors of up to {', '.join(floor_texts)}.")
    return build_ranked_table(title, [first_column, *_format_column_titles(keys), "mean"], rows, notes, families)


def _format_column_titles(keys: list[EvaluationKey]) -> list[str]:
    titles = [key.dataset if key.split == "test" else f"{key.dataset} {key.split}" for key in keys]
    return [
        title if titles.count(title) == 1 else f"{title} ({titles[: index + 1].count(title)})"
        for index, title in enumerate(titles)
    ]


def _build_cross_dataset_probe_table(scores: list[PooledScore], annotations: Annotations) -> Table:
    """The table has no rows if there is only one dataset."""
    linear_cers = {(score.name, score.evaluation_key): score.cer for score in scores if score.head == "linear"}

    def compute_rescue_gap(score: PooledScore) -> float | None:
        linear_cer = linear_cers.get((score.name, score.evaluation_key))
        return None if linear_cer is None else linear_cer - score.cer

    bilstm_scores = [score for score in scores if score.head == "bilstm"]
    if len({score.evaluation_key for score in bilstm_scores}) < 2:
        bilstm_scores = []
    title = "BiLSTM CER (%) by dataset, with the rescue gap"
    return _build_cross_dataset_table(title, "encoder", bilstm_scores, annotations, compute_rescue_gap, [])


def _build_cross_dataset_recognizer_table(scores: Sequence[PooledScore], annotations: Annotations) -> Table:
    """Tabulate, at its largest label budget, each VLM and each recognizer with a test score on several datasets."""
    test_scores = sorted(
        (score for score in scores if score.evaluation_key.split == "test"), key=lambda score: score.labels
    )
    selected = {(score.name, score.evaluation_key): score for score in test_scores}.values()
    rows = group_by(selected, lambda score: score.name).values()
    shown = {score for row in rows for score in row if len(row) > 1 or score.record.stage in ("tune", "unfreeze")}
    keys = {score.evaluation_key for score in shown}
    shown |= {score for score in selected if len(keys) == 1 and score.evaluation_key in keys}

    def compute_stage_gain(score: PooledScore) -> float | None:
        previous_stage = find_previous_stage(score, scores)
        return score.cer - previous_stage.cer if previous_stage else None

    notes = (
        ["In parentheses: the change from stage 2 to stage 3."]
        if any(find_previous_stage(score, scores) for score in shown)
        else []
    )
    title, ordered_scores = "VLMs and baselines: CER (%) by dataset", [score for score in scores if score in shown]
    return _build_cross_dataset_table(title, "system", ordered_scores, annotations, compute_stage_gain, notes)


def _build_regime_shift_table(scores: list[PooledScore]) -> Table:
    rows = [
        [
            shift.name,
            shift.real[0].head,
            str(len(shift.real)),
            *(f"{cer:.1f}" for cer in shift.mean_cers),
            f"{shift.difference:+z.1f}",
        ]
        for shift in find_regime_shifts(scores)
    ]
    header = ["method", "head", "datasets", "synthetic", "real", "shift"]
    note = "A row compares two encoders whose settings differ only by the pretraining data."
    return Table("From synthetic to real pretraining: mean CER (%)", header, rows, [note])


def _build_label_budget_table(scores: list[PooledScore]) -> Table:
    """Tabulate the CER by label budget for one dataset and head, omitting encoders with a single budget."""
    budgets = sorted({score.labels for score in scores})
    rows = []
    for name, group in group_rows_by_family(scores).items():
        cer_by_budget = {score.labels: score.cer for score in group}
        if len(cer_by_budget) > 1:
            rows.append([name, *(format_number(cer_by_budget.get(budget), ".1f") for budget in budgets)])
    key = scores[0].evaluation_key
    title = f"{key.dataset}: {scores[0].head} {key.split} CER (%) by label budget"
    return Table(title, ["encoder", *(f"{budget:,}" for budget in budgets)], rows)

"""Pool the scores of runs that differ only in their seeds, and name the resulting table rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mean, stdev
from typing import NamedTuple

from htrkit.evaluation.error_rates import ErrorCounts
from htrkit.evaluation.seed_intervals import average_errors, compute_seed_interval
from htrkit.reporting.records import ScoreRecord
from htrkit.reporting.table import group_by
from htrkit.reporting.variants import name_variants


class EvaluationKey(NamedTuple):
    """Equal for scores on the same lines."""

    dataset: str
    split: str
    data_fingerprint: str
    line_set: int  # distinguishes runs that held out different lines


@dataclass(frozen=True, eq=False)
class PooledScore:
    """One head of one system on one dataset, over all of its seeds."""

    records: list[ScoreRecord]
    errors: list[ErrorCounts]  # one per independent seed
    pages: Sequence[str]
    evaluation_key: EvaluationKey
    floor: float  # the lowest CER that the charset allows
    excluded_count: int  # test lines left out because an encoder in the report was pretrained on them
    is_contaminated: bool  # whether the scored lines include pretraining lines
    system: str = ""
    variant: str = ""  # the settings that distinguish it from the other rows of `system`

    @property
    def record(self) -> ScoreRecord:
        """Any of `records`, for the fields that they share."""
        return self.records[0]

    @property
    def name(self) -> str:
        return f"{self.system} {self.variant}".strip()

    @property
    def head(self) -> str:
        return self.record.score.head

    @property
    def labels(self) -> int:
        return self.record.score.labels

    @property
    def cer(self) -> float:
        return mean(errors.rate for errors in self.errors)

    @property
    def cer_std(self) -> float | None:
        return stdev(errors.rate for errors in self.errors) if len(self.errors) > 1 else None

    @cached_property
    def cer_interval(self) -> list[float]:
        if len(self.records) == 1 and len(self.pages) == self.record.score.lines:
            return self.record.cer_interval
        return compute_seed_interval(self.errors, self.pages)


def pool_scores(records: Sequence[ScoreRecord]) -> list[PooledScore]:
    groups = group_by(records, lambda record: (record.dataset, record.score.split, record.data_fingerprint))
    scores = [score for group in groups.values() for score in _pool_dataset_scores(group)]
    probe_scores = _assign_names([score for score in scores if score.record.frozen])
    return probe_scores + _assign_names([score for score in scores if not score.record.frozen])


def _pool_dataset_scores(records: list[ScoreRecord]) -> list[PooledScore]:
    """A test line that one run left out as a pretraining line is left out for all, so that they remain comparable."""
    loaded = [(record, record.load_predictions()) for record in records]
    pretrained_ids = {
        line_id for record, predictions in loaded for line_id in set(record.pretrained_on) - set(predictions.ids)
    }
    all_ids = {line_id for _, predictions in loaded for line_id in predictions.ids} | pretrained_ids
    line_sets: dict[tuple[str, ...], int] = {}
    single_scores = []
    for record, all_predictions in loaded:
        predictions = all_predictions.exclude_lines(pretrained_ids)
        line_set = line_sets.setdefault((*predictions.ids, *predictions.references), len(line_sets))
        single_scores.append(
            PooledScore(
                [record],
                [predictions.count_errors(record.line_mean)],
                predictions.pages,
                EvaluationKey(record.dataset, record.score.split, record.data_fingerprint, line_set),
                predictions.compute_floor(record.score.unknown_characters, record.line_mean),
                len(all_ids) - len(predictions.ids) if pretrained_ids else 0,
                not set(record.pretrained_on).isdisjoint(predictions.ids),
            )
        )
    groups = group_by(
        single_scores,
        lambda score: (score.evaluation_key, frozenset(score.record.settings.items()), score.record.score.name),
    )
    return list(map(_merge_seeds, groups.values()))


def _merge_seeds(scores: list[PooledScore]) -> PooledScore:
    """Only the earliest stage whose seed varies gives independent runs, so the probes of one encoder are averaged."""
    seeds_by_stage = list(zip(*(score.record.seeds for score in scores), strict=True))
    stage_index = next((index for index, seeds in enumerate(seeds_by_stage) if len(set(seeds)) > 1), 0)
    replicates = group_by(scores, lambda score: score.record.seeds[stage_index]).values()
    return replace(
        scores[0],
        records=[score.record for score in scores],
        errors=[average_errors([score.errors[0] for score in replicate]) for replicate in replicates],
        floor=mean(score.floor for score in scores),
        is_contaminated=any(score.is_contaminated for score in scores),
    )


def _assign_names(scores: list[PooledScore]) -> list[PooledScore]:
    records = [score.record for score in scores]
    sizes = {record.size for record in records if record.size != record.method}  # CRNN and TrOCR have no size
    has_multiple_regimes = len({record.regime for record in records} - {"none"}) > 1

    def format_system(score: PooledScore) -> str:
        record = score.record
        size = f" {record.size}" if len(sizes) > 1 and record.size in sizes else ""
        regime = f" {record.regime}" if has_multiple_regimes and record.regime != "none" else ""
        return record.method + size + regime + _format_stage(record)

    named_scores = {}
    for system, group in group_by(scores, format_system).items():
        scopes = [(score.evaluation_key, score.head, score.labels) for score in group]
        variants = name_variants([score.record.settings for score in group], scopes)
        for score, variant in zip(group, variants, strict=True):
            named_scores[score] = replace(score, system=system, variant=variant)
    return [named_scores[score] for score in scores]


def _format_stage(record: ScoreRecord) -> str:
    if record.frozen:
        return ""
    if record.stage == "tune":  # the no-pretraining control trains its encoder in this stage too
        return " VLM, stage 2" if record.settings.get("tune:vlm.encoder_rate") else " VLM, frozen"
    return {"align": " VLM, stage 1", "unfreeze": " VLM"}.get(record.stage, "")

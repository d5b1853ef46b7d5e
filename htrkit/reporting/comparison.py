"""Select the pooled scores to compare with each other, and describe how they compare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean

from htrkit.evaluation.seed_intervals import compute_seed_interval
from htrkit.reporting.pooling import PooledScore
from htrkit.reporting.table import group_by
from htrkit.reporting.variants import find_differing_keys

FAMILIES = {
    "Supervised baselines": ("crnn", "dtrocr", "trocr"),
    "No pretraining": ("random",),
    "Pixel reconstruction": ("mae", "simmim"),
    "JEPA": ("ijepa", "vjepa2"),
    "Contrastive": ("siglip", "moco"),
    "Other": (),
}

# The data, and the settings whose defaults depend on whether the data is synthetic.
_REGIME_KEYS = {f"pretrain:{name}" for name in ("data", "datasets", "probe_data", "augmentation")}
_MOCO_REGIME_KEYS = {*_REGIME_KEYS, "pretrain:objective.temperature"}


@dataclass(frozen=True)
class RegimeShift:
    """One system with synthetic and with real pretraining, on the datasets that both have."""

    name: str
    synthetic: list[PooledScore]
    real: list[PooledScore]

    @property
    def mean_cers(self) -> tuple[float, float]:
        return mean(score.cer for score in self.synthetic), mean(score.cer for score in self.real)

    @property
    def difference(self) -> float:
        return self.mean_cers[1] - self.mean_cers[0]


def get_family(method: str) -> str:
    return next((family for family, methods in FAMILIES.items() if method in methods), "Other")


def group_rows_by_family(scores: Sequence[PooledScore]) -> dict[str, list[PooledScore]]:
    """Map each row name to its scores, in the order of the paper's tables."""

    def get_sort_key(score: PooledScore) -> tuple[int, int, str]:
        family = get_family(method := score.record.method)
        return list(FAMILIES).index(family), (*FAMILIES[family], method).index(method), score.name

    return group_by(sorted(scores, key=get_sort_key), lambda score: score.name)


def select_primary_scores(scores: Sequence[PooledScore]) -> list[PooledScore]:
    """For each evaluation key, select the label budget with the most rows. Ties go to the larger budget."""
    primary_scores = []
    for group in group_by(scores, lambda score: score.evaluation_key).values():
        scores_by_budget = group_by(group, lambda score: score.labels)
        primary_scores += max(
            scores_by_budget.items(), key=lambda item: (len({score.name for score in item[1]}), item[0])
        )[1]
    return primary_scores


def format_annotations(scores: Sequence[PooledScore]) -> dict[PooledScore, str]:
    """Map each score to the suffix of its CER.

    The suffix is the standard deviation over seeds, followed by "*" if the score is one of several candidates and
    the interval of its difference from the best includes zero. Probes are compared only with those of the same head.
    """
    annotations = {score: "" if score.cer_std is None else f" ±{score.cer_std:.1f}" for score in scores}
    groups = group_by(
        (score for score in scores if not score.is_contaminated),
        lambda score: (score.evaluation_key, score.record.line_mean, score.record.frozen and score.head),
    )
    for candidates in (group for group in groups.values() if len(group) > 1):
        best = min(candidates, key=lambda score: score.cer)
        for score in candidates:
            if score is best or compute_seed_interval(score.errors, score.pages, best.errors)[0] <= 0:
                annotations[score] += "*"
    return annotations


def find_regime_shifts(scores: Sequence[PooledScore]) -> list[RegimeShift]:
    """Pair each row with real pretraining with the synthetic rows that have its settings, so ablations stay apart."""
    shifts = []
    for head_scores in group_by(scores, lambda score: score.head).values():
        rows = group_rows_by_family(head_scores).values()
        synthetic_rows = [row for row in rows if row[0].record.regime == "synthetic"]
        for real_row in (row for row in rows if row[0].record.regime == "real"):
            candidates = [shift for row in synthetic_rows if (shift := _pair_rows(row, real_row))]
            fewest_differences = min((count for count, _ in candidates), default=0)
            shifts += [shift for count, shift in candidates if count == fewest_differences]
    return shifts


def _pair_rows(synthetic_row: list[PooledScore], real_row: list[PooledScore]) -> tuple[int, RegimeShift] | None:
    """Return the number of differing settings and the shift, if the rows differ only by their regime."""
    pairs = [(first, second) for first in synthetic_row for second in real_row]
    pairs = [(synthetic, real) for synthetic, real in pairs if synthetic.evaluation_key == real.evaluation_key]
    if not pairs:
        return None
    synthetic, real = pairs[0]
    record = real.record
    differing_keys = set(find_differing_keys([synthetic.record.settings, record.settings]))
    if not differing_keys <= (_MOCO_REGIME_KEYS if record.method == "moco" else _REGIME_KEYS):
        return None
    variant = " to ".join(dict.fromkeys(filter(None, (synthetic.variant, real.variant))))
    name = f"{real.system.removesuffix(' real')} {variant}".strip()
    return len(differing_keys), RegimeShift(name, [pair[0] for pair in pairs], [pair[1] for pair in pairs])


def find_previous_stage(score: PooledScore, scores: Sequence[PooledScore]) -> PooledScore | None:
    """Return the stage 2 score that the stage 3 `score` was trained from, if it is among `scores`."""
    if score.record.stage != "unfreeze":
        return None
    settings = score.record.settings
    for other in scores:
        if (other.record.stage, other.evaluation_key) == ("tune", score.evaluation_key):
            keys = find_differing_keys([settings, other.record.settings])
            is_same_metric = other.record.line_mean == score.record.line_mean
            if is_same_metric and all(key == "stages" or key.startswith("unfreeze:") for key in keys):
                return other
    return None


def format_score_notes(scores: Sequence[PooledScore]) -> list[str]:
    """Return the notes that a table of `scores` needs: on seeds, the kind of CER, and pretrained test lines."""

    def list_names(selected: list[PooledScore]) -> str:
        return "all" if len(selected) == len(scores) else ", ".join(dict.fromkeys(score.name for score in selected))

    notes = []
    seed_groups = sorted(group_by(scores, lambda score: len(score.errors)).items(), key=lambda item: -len(item[1]))
    if seed_groups:
        (usual_count, _), *exceptions = seed_groups
        notes.append(
            "; ".join([f"Seeds: {usual_count}", *(f"{count} for {list_names(group)}" for count, group in exceptions)])
            + "."
            + " ± is their standard deviation." * any(count > 1 for count, _ in seed_groups)
            + " One seed does not show the variance of training." * any(count == 1 for count, _ in seed_groups)
        )
    if len({score.name for score in scores}) > 1:
        notes.append("* The best, or not told apart from it at 95%, over lines and seeds.")
    if line_mean_scores := [score for score in scores if score.record.line_mean]:
        notes.append(f"CER is the mean over lines, as in the paper, for {list_names(line_mean_scores)}.")
    for dataset, count in {score.record.dataset: score.excluded_count for score in scores}.items():
        if count:
            notes.append(f"{dataset}: {count:,} test lines are in an encoder's pretraining data, and left out for all.")
    if contaminated_scores := [score for score in scores if score.is_contaminated]:
        notes.append(f"Pretrained on the test lines, so optimistic and not ranked: {list_names(contaminated_scores)}.")
    return notes


def find_comparability_warnings(scores: Sequence[PooledScore]) -> list[str]:
    """Return a warning for each budget or recipe that differs between `scores`."""
    attribute_getters: dict[str, Callable[[PooledScore], str]] = {
        "pretraining budgets": lambda score: score.record.encoder_budget,
        "pretraining recipes": lambda score: score.record.encoder_recipe,
        "probe budgets": lambda score: score.record.budget,
        "probe recipes": lambda score: score.record.recipe,
    }
    warnings = []
    for attribute, get_value in attribute_getters.items():
        groups = {value: group for value, group in group_by(scores, get_value).items() if value}
        if len(groups) > 1:
            descriptions = (
                f"{value} ({', '.join(sorted({score.name for score in group}))})" for value, group in groups.items()
            )
            warnings.append(f"The {attribute} differ: {'; '.join(descriptions)}")
    return warnings


def find_contamination_warnings(scores: Sequence[PooledScore]) -> list[str]:
    warnings = (
        f"{score.name} was pretrained on {len(record.pretrained_on):,} test lines of {record.dataset}"
        for score in scores
        for record in score.records
        if record.pretrained_on
    )
    return list(dict.fromkeys(warnings))

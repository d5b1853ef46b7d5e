"""Rank correlation between an encoder's R²-gap and its probe CER across datasets."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

import numpy as np

from htrkit.reporting.pooling import PooledScore
from htrkit.reporting.records import PcaRecord
from htrkit.reporting.table import group_by
from htrkit.reporting.variants import name_variants
from htrkit.storage.results import Alignment

_MIN_DATASET_COUNT = 3
_SWEEP_KEY_PREFIXES = ("pca:probe.", "pca:budget.", "pca:variance", "pca:doublings", "pca:aim")  # no effect on a gap


@dataclass(frozen=True)
class Correlation:
    encoder: str
    basis: str  # followed by the PCA settings that differ within the report
    datasets: list[str]
    seeds: list[int]  # the number of encoders whose gaps and CERs are averaged, for each dataset
    gaps: list[float]
    control_gaps: list[float]  # of the same architecture with random weights
    cers: list[float]
    rho: float | None  # None if there are too few datasets or one variable is constant
    p: float | None
    control_rho: float | None
    control_p: float | None


def compute_correlations(pca_records: Sequence[PcaRecord], probe_scores: Sequence[PooledScore]) -> list[Correlation]:
    """Pair each R²-gap with the BiLSTM probe of the same weights on the same dataset, and average both over seeds.

    If several probes match, the test split takes precedence, then the largest label budget.
    """
    bilstm_scores = [score for score in probe_scores if score.head == "bilstm"]
    bilstm_scores.sort(key=lambda score: (score.evaluation_key.split == "test", score.labels))
    correlations = []
    for basis, alignments in _group_alignments(pca_records).items():
        for name, scores in group_by(bilstm_scores, lambda score: score.name).items():
            points = {
                score.record.data_fingerprint: point for score in scores if (point := _average_seeds(score, alignments))
            }
            if points:
                datasets, seeds, gaps, control_gaps, cers = map(list, zip(*points.values(), strict=True))
                statistics = *compute_spearman(gaps, cers), *compute_spearman(control_gaps, cers)
                correlations.append(Correlation(name, basis, datasets, seeds, gaps, control_gaps, cers, *statistics))
    return correlations


def _group_alignments(records: Sequence[PcaRecord]) -> dict[str, dict[tuple[str, str], list[Alignment]]]:
    """Group the alignments by the name of their basis, then by the fingerprints of their dataset and encoder."""
    groups: dict[str, dict[tuple[str, str], list[Alignment]]] = {}
    measured_records = [record for record in records if record.result.alignment]
    for (basis, recipe), group in group_by(
        measured_records, lambda record: (record.result.basis, record.recipe)
    ).items():
        basis_settings = [
            {key: value for key, value in record.settings.items() if not key.startswith(_SWEEP_KEY_PREFIXES)}
            for record in group
        ]
        variants = name_variants(basis_settings, [record.data_fingerprint for record in group])
        for record, variant in zip(group, variants, strict=True):
            alignments = groups.setdefault(
                ", ".join(filter(None, (basis, "" if recipe == "default" else recipe, variant))), {}
            )
            for alignment in record.result.alignment:
                alignments.setdefault((record.data_fingerprint, alignment.fingerprint), []).append(alignment)
    return groups


def _average_seeds(
    score: PooledScore, alignments: dict[tuple[str, str], list[Alignment]]
) -> tuple[str, int, float, float, float] | None:
    """Return the dataset, and the number, mean gap, control gap and CER of the encoders that have an alignment."""
    values = [
        (
            mean(alignment.r2_gap for alignment in alignments[key]),
            mean(alignment.control_r2_gap for alignment in alignments[key]),
            mean(record.cer for record in records),
        )
        for key, records in group_by(
            score.records, lambda record: (record.data_fingerprint, record.encoder_fingerprint)
        ).items()
        if key in alignments
    ]
    if not values:
        return None
    gap, control_gap, cer = map(mean, zip(*values, strict=True))
    return score.record.dataset, len(values), gap, control_gap, cer


def compute_spearman(x_values: Sequence[float], y_values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return Spearman's ρ and its two-sided permutation p-value, which is exact for up to seven pairs.

    The usual t approximation would give p = 0 for three perfectly ordered pairs.
    """
    if len(x_values) < _MIN_DATASET_COUNT or min(len(set(x_values)), len(set(y_values))) < 2:
        return None, None
    from scipy import stats  # the import takes 0.5 s, and most reports do not need it

    y_ranks = stats.rankdata(y_values)
    test_result = stats.permutation_test(
        [stats.rankdata(x_values)],
        lambda x_ranks, axis: stats.pearsonr(x_ranks, y_ranks, axis=axis).statistic,
        permutation_type="pairings",
        rng=np.random.default_rng(0),
    )
    return float(test_result.statistic), float(test_result.pvalue)

"""The result dataclasses that training commands return and store as result.json. Field names are `--json` keys."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from htrkit.core.errors import SkippedItem, UserError
from htrkit.storage.run_directory import RESULT_FILE, RunDirectory


@dataclass(frozen=True)
class PretrainResult:
    path: Path
    finished: bool = False
    steps: int = 0
    lines_seen: int = 0
    lines_per_second: float | None = None
    loss_first: float | None = None
    loss_last: float | None = None
    parameters: dict[str, int] = field(default_factory=dict)
    kernels: str = ""
    resumed_from: int = 0
    machine: str = ""
    replayed: bool = False  # whether steps ran as CUDA graphs
    kept_step: int = 0  # the step of the stored weights
    inline_cer: float | None = None  # of the stored weights, if the inline probe selected them
    effective_rank: float | None = None
    feature_variance: float | None = None
    labels_used: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Rates:
    """A system's error rates on a set of lines, as percentages."""

    head: str
    labels: int | None  # number of training labels
    split: str
    lines: int
    cer: float  # total edits over total characters
    cer_line_mean: float
    cer_interval: list[float]  # 95%, by bootstrap
    cer_line_mean_interval: list[float]
    bootstrap_unit: str
    wer: float
    wer_interval: list[float]
    unknown_characters: str  # reference characters that are missing from the head's charset
    cer_floor: float = field(default=0.0, kw_only=True)  # the lowest `cer` that the charset allows
    cer_line_mean_floor: float = field(default=0.0, kw_only=True)

    def get_headline_cer(self, line_mean: bool) -> tuple[float, list[float]]:
        """Return the per-line mean CER if `line_mean`, else the corpus CER, with its interval."""
        return (self.cer_line_mean, self.cer_line_mean_interval) if line_mean else (self.cer, self.cer_interval)


@dataclass(frozen=True)
class Score(Rates):
    """The error rates of one head at one label budget."""

    labels: int
    val_cer: float  # of the selected checkpoint
    steps: int
    folded: float  # percentage of training characters changed by folding to the paper's charset

    @property
    def name(self) -> str:
        return f"{self.head}-{self.labels}"


@dataclass(frozen=True)
class ScoredResult:
    """The result of a probe or of training a recognizer."""

    path: Path
    finished: bool = False
    results: list[Score] = field(default_factory=list)
    labels_used: dict[str, int] = field(default_factory=dict)  # in addition to each score's `labels`
    skipped: list[SkippedItem] = field(default_factory=list)
    effective_rank: float | None = None
    parameters: dict[str, int] = field(default_factory=dict)
    pretrained_on: list[str] = field(default_factory=list)  # ids of test lines; not scored, unless they are all lines


@dataclass(frozen=True)
class Stage:
    name: str
    cer: float  # on the validation lines
    cer_interval: list[float]
    kept: bool
    steps: int
    model_labelled: int  # number of pseudo-labeled training lines


@dataclass(frozen=True)
class TrainResult(ScoredResult):
    stages: list[Stage] = field(default_factory=list)
    verdict: str = ""
    round: int = 1


@dataclass(frozen=True)
class LanguageResult:
    path: Path
    finished: bool = False
    steps: int = 0
    tokens_seen: int = 0
    tokens_per_second: float | None = None
    tokens: dict[str, int] = field(default_factory=dict)  # training tokens by language
    vocabulary: int = 0
    perplexity: float | None = None  # per held-out token, as a geometric mean over languages
    perplexities: dict[str, float] = field(default_factory=dict)
    parameters: dict[str, int] = field(default_factory=dict)
    skipped: list[SkippedItem] = field(default_factory=list)


@dataclass(frozen=True)
class DetectorResult:
    path: Path
    finished: bool = False
    steps: int = 0
    kept_step: int = 0  # the step of the stored weights
    resumed_from: int = 0
    loss_first: float | None = None
    loss_last: float | None = None
    train_pages: int = 0
    val_pages: int = 0
    val_f1: float | None = None  # of the stored weights
    initial_val_f1: float | None = None  # before fine-tuning
    parameters: dict[str, int] = field(default_factory=dict)
    skipped: list[SkippedItem] = field(default_factory=list)


@dataclass(frozen=True)
class Point(Score):
    """A probe's score on one PCA reconstruction."""

    mode: str
    variance: float  # variance threshold
    components: int
    overlap: int  # components that are in both top and bot at this threshold
    variance_kept: dict[str, float]  # by split

    @property
    def name(self) -> str:
        return f"{self.mode}-{self.variance:g}"


@dataclass(frozen=True)
class Alignment:
    encoder: str
    fingerprint: str
    r2_gap: float  # r2_top minus r2_bot, averaged over thresholds
    control_r2_gap: float  # of the same architecture with random weights
    r2_top: list[float]
    r2_bot: list[float]


@dataclass(frozen=True)
class PcaResult:
    path: Path
    finished: bool = False
    basis: str = ""
    lines: int = 0  # number of lines that the basis was fitted on
    rank: int = 0
    line_mean: bool = False  # whether the headline CER is the per-line mean
    budget_tries: int = 0  # number of step budgets rejected as too small
    results: list[Point] = field(default_factory=list)
    alignment: list[Alignment] = field(default_factory=list)
    verdict: str = ""
    labels_used: dict[str, int] = field(default_factory=dict)
    skipped: list[SkippedItem] = field(default_factory=list)
    pictures: list[str] = field(default_factory=list)


Result = PretrainResult | ScoredResult | PcaResult | LanguageResult | DetectorResult
_RESULT_TYPES = {
    "pretrain": PretrainResult,
    "pca": PcaResult,
    "lm": LanguageResult,
    "train": TrainResult,
    "detector": DetectorResult,
}


def read_result(run: RunDirectory) -> Result:
    """Read the result of a finished or unfinished run."""
    record = run.read_record()
    try:
        adapter = _create_adapter(record["settings"]["command"])
        return adapter.validate_python({**(run.read_result_json() or {}), "path": run.path})
    except (KeyError, ValidationError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{run.path / RESULT_FILE}: corrupt ({cause}); delete it and repeat the run with --force"
        ) from error


@cache
def _create_adapter(command: str) -> TypeAdapter[Any]:
    return TypeAdapter(_RESULT_TYPES.get(command, ScoredResult))

"""Read run directories into the records that a report is built from."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from htrkit.core.errors import UserError
from htrkit.evaluation.predictions import Predictions, load_predictions
from htrkit.reporting.variants import flatten_lineage
from htrkit.storage.lineage import read_lineage
from htrkit.storage.results import DetectorResult, LanguageResult, PcaResult, PretrainResult, Score, read_result
from htrkit.storage.run_directory import RECORD_FILE, RunDirectory


@dataclass(frozen=True)
class PretrainingRecord:
    method: str
    size: str
    recipe: str
    datasets: list[str]
    result: PretrainResult


@dataclass(frozen=True)
class ScoreRecord:
    """The score of one head on one encoder and dataset. The field names are `--json` keys and CSV columns."""

    run: Path
    encoder: str  # name of the encoder's run directory
    encoder_fingerprint: str
    frozen: bool  # True for a probe, False for fine-tuning
    stage: str  # training stage of a VLM or a baseline
    experiment: str  # checksum of `settings`
    method: str
    size: str
    regime: str
    encoder_recipe: str
    encoder_budget: str  # empty for random weights
    dataset: str
    data_fingerprint: str
    recipe: str
    budget: str
    seed: int
    line_mean: bool  # whether the headline CER is the mean over lines instead of the corpus-level rate
    score: Score
    settings: dict[str, Any]  # of the run and its ancestors, without seeds
    seeds: list[int | None]  # of each of those runs, oldest first
    pretrained_on: list[str]  # ids of the test lines that the encoder was pretrained on

    @property
    def cer(self) -> float:
        return self.score.get_headline_cer(self.line_mean)[0]

    @property
    def cer_interval(self) -> list[float]:
        return self.score.get_headline_cer(self.line_mean)[1]

    def load_predictions(self) -> Predictions:
        return load_predictions(RunDirectory(self.run), self.score.name, self.score.lines)


@dataclass(frozen=True)
class PcaRecord:
    dataset: str
    data_fingerprint: str
    recipe: str
    result: PcaResult
    seed: int
    settings: dict[str, Any]  # without the seed


Record = PretrainingRecord | ScoreRecord | PcaRecord | LanguageResult


def read_records(run: RunDirectory) -> tuple[bool, Sequence[Record]]:
    """Return whether `run` is finished, and its records."""
    result, run_record = read_result(run), run.read_record()
    try:
        settings, metadata = run_record["settings"], run_record["about"]
        if isinstance(result, PretrainResult):
            return result.finished, [
                PretrainingRecord(
                    metadata["method"], metadata["size"], metadata["recipe"], metadata["datasets"], result
                )
            ]
        if isinstance(result, DetectorResult):
            return result.finished, []
        if isinstance(result, LanguageResult):
            return result.finished, [result]
        lineage = read_lineage(run.path, run_record)
        flat_settings = flatten_lineage(lineage)
        for score in result.results:  # raises here for a corrupt predictions file, so that only this run is skipped
            load_predictions(run, score.name, score.lines)
        if isinstance(result, PcaResult):
            identity = metadata["dataset"], settings["data"], settings["recipe"]
            return result.finished, [PcaRecord(*identity, result, settings["seed"], flat_settings)]
        encoder, budget = metadata["encoder"], settings["budget"]
        records = [
            ScoreRecord(
                run=run.path,
                encoder=encoder["name"],
                encoder_fingerprint=settings["encoder"],
                frozen=settings["command"] == "probe",
                stage=encoder.get("stage", ""),
                experiment=f"{zlib.crc32(repr(sorted(flat_settings.items())).encode()):08x}",
                method=encoder["method"],
                size=encoder["size"],
                regime=encoder["regime"],
                encoder_recipe=encoder["recipe"],
                encoder_budget=f"{encoder['budget']} of {encoder['batch']} lines" if "budget" in encoder else "",
                dataset=metadata["dataset"],
                data_fingerprint=settings["data"],
                recipe=settings["recipe"],
                budget=", ".join(f"{value:g} {unit}" for unit, value in budget.items() if value) or "the recipe's",
                seed=settings["seed"],
                line_mean=settings[settings["command"]]["line_mean"],
                score=score,
                settings=flat_settings,
                seeds=[stage.get("seed") for stage in lineage],
                pretrained_on=result.pretrained_on,
            )
            for score in result.results
        ]
    except (KeyError, TypeError) as error:
        raise UserError(f"{run.path / RECORD_FILE}: corrupt ({error!r}); rerun its command with --force") from error
    return result.finished, records

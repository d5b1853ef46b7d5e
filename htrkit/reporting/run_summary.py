"""Format the result of one run or evaluation as lines of terminal output."""

import unicodedata
from collections.abc import Sequence

from htrkit.core.formatting import format_count
from htrkit.evaluation.error_analysis import Evaluation
from htrkit.evaluation.predictions import load_predictions
from htrkit.evaluation.sweep_comparison import load_pooled_sweep
from htrkit.reporting.pca_tables import build_sweep_tables
from htrkit.reporting.table import Table, format_number, format_with_interval
from htrkit.reporting.terminal import format_table, wrap_text
from htrkit.storage.results import (
    DetectorResult,
    LanguageResult,
    PcaResult,
    PretrainResult,
    Rates,
    Result,
    ScoredResult,
    TrainResult,
)
from htrkit.storage.run_directory import RECONSTRUCTIONS_FILE, RunDirectory


def format_run_summary(result: Result) -> list[str]:
    if isinstance(result, PcaResult):
        lines = _format_pca_result(result)
    elif isinstance(result, LanguageResult):
        lines = _format_language_model_result(result)
    elif isinstance(result, DetectorResult):
        lines = _format_detector_result(result)
    elif isinstance(result, PretrainResult):
        lines = _format_pretraining_result(result)
    else:
        lines = _format_scored_result(result)
    if not isinstance(result, LanguageResult | DetectorResult) and result.labels_used:
        label_usage = ", ".join(f"{count:,} for {purpose}" for purpose, count in result.labels_used.items())
        lines += wrap_text(f"Labels also used: {label_usage}")
    if isinstance(result, TrainResult) and result.stages:
        lines += ["", *_format_stages(result)]
    return lines + ([] if result.finished else ["Unfinished: run its command again to resume it."])


def format_evaluation_summary(result: Evaluation) -> list[str]:
    notes = []
    if missing_ids := ", ".join(item.source for item in result.missing[:10]):
        notes.append(f"No prediction for {format_count(len(result.missing), 'line')}, counted as empty: {missing_ids}")
    lines = [str(result.path), *format_table(_build_error_rate_table(result.results, notes))]
    if result.confusions:
        confusions = (
            f"{_format_symbol(confusion.reference)}→{_format_symbol(confusion.text)}:{confusion.count}"
            for confusion in result.confusions
        )
        lines += ["", *wrap_text(f"Commonest confusions (is→read:count): {'  '.join(confusions)}"), "", "Worst lines"]
    for line in result.worst[:5]:
        lines += [f"{line.id}: {format_count(line.edits, 'edit')}", f"  is    {line.reference}", f"  read  {line.text}"]
    if calibration := result.confidence:
        rows = [
            [
                f"{confidence_bin.low:.3f}–{confidence_bin.high:.3f}",
                f"{confidence_bin.lines:,}",
                f"{confidence_bin.cer:.1f}",
                f"{confidence_bin.share_of_errors:.0f}%",
            ]
            for confidence_bin in calibration.bands
        ]
        rho_text = format_number(calibration.rho, "+.2f")
        note = f"Spearman's ρ of a line's confidence and its CER: {rho_text}; -1 would be perfect."
        lines += ["", *format_table(Table("", ["confidence", "lines", "CER", "of all errors"], rows, [note]))]
    return lines


def _format_stages(result: TrainResult) -> list[str]:
    rows = [
        [
            stage.name,
            f"{stage.steps:,}",
            f"{stage.model_labelled:,}",
            format_with_interval(stage.cer, stage.cer_interval),
            "yes" if stage.kept else "no",
        ]
        for stage in result.stages
    ]
    header = ["stage", "steps", "model-labelled", "validation CER", "kept"]
    return format_table(Table("", header, rows, [result.verdict]))


def _format_pretraining_result(result: PretrainResult) -> list[str]:
    lines = [
        f"{result.path}: {format_count(result.steps, 'step')}, {format_count(result.lines_seen, 'line')}, "
        f"{format_number(result.lines_per_second, ',.1f')} lines/s",
        f"Loss {format_number(result.loss_first, '.4g')} → {format_number(result.loss_last, '.4g')}; "
        f"effective rank {format_number(result.effective_rank, '.1f')}; "
        f"{result.parameters.get('encoder', 0) / 1e6:.2f}M parameters in the encoder",
    ]
    if result.kept_step:
        selection_reason = (
            "the last" if result.inline_cer is None else f"chosen by the inline probe, at CER {result.inline_cer:.1f}"
        )
        lines.append(f"Weights of step {result.kept_step:,}: {selection_reason}")
    image_path = result.path / RECONSTRUCTIONS_FILE
    return lines + ([f"Picture: {image_path}"] if image_path.exists() else [])


def _format_detector_result(result: DetectorResult) -> list[str]:
    duration, pages = format_count(result.steps, "step"), format_count(result.train_pages, "page")
    lines = [f"{result.path}: a line detector, trained for {duration} on {pages}"]
    if result.val_f1 is not None:
        initial = "" if result.initial_val_f1 is None else f" (before training: {result.initial_val_f1:.1f})"
        lines.append(f"Validation F1 {result.val_f1:.1f} on {format_count(result.val_pages, 'page')}{initial}")
    if result.finished and not result.kept_step:
        lines.append("Training did not improve it, so the run holds the initial weights.")
    return lines + [f"Skipped {item.source}: {item.reason}" for item in result.skipped]


def _format_language_model_result(result: LanguageResult) -> list[str]:
    rows = [
        [language, f"{result.tokens[language]:,}", f"{perplexity:.2f}"]
        for language, perplexity in result.perplexities.items()
    ]
    if not rows:
        return [str(result.path)]
    perplexity_text = format_number(result.perplexity, ".2f")
    notes = [f"Perplexity of held-out passages, with {result.vocabulary:,} tokens: {perplexity_text}"]
    notes += [f"Skipped {item.source}: {item.reason}" for item in result.skipped]
    title = f"{result.path}: {format_count(result.steps, 'step')}, {format_count(result.tokens_seen, 'token')}"
    return format_table(Table(title, ["language", "tokens", "perplexity"], rows, notes))


def _format_pca_result(result: PcaResult) -> list[str]:
    if result.results:
        first_table, *other_tables = build_sweep_tables(load_pooled_sweep([result]), str(result.path))
        lines = format_table(first_table) + [line for table in other_tables for line in ("", *format_table(table))]
    else:
        title = (
            f"{result.path}: {format_count(result.rank, 'component')} by {result.basis}, from "
            f"{format_count(result.lines, 'line')}"
        )
        lines = wrap_text(title) + wrap_text(result.verdict)
    if result.alignment:
        rows = [
            [alignment.encoder, f"{alignment.r2_gap:+.3f}", f"{alignment.control_r2_gap:+.3f}"]
            for alignment in result.alignment
        ]
        lines += ["", *format_table(Table("", ["encoder", "R²-gap", "with random weights"], rows))]
    return lines + (wrap_text(f"Pictures in {result.path}: {', '.join(result.pictures)}") if result.pictures else [])


def _format_scored_result(result: ScoredResult) -> list[str]:
    if not result.results:
        return [f"{result.path}: no head is trained yet"]
    last_score, notes = result.results[-1], []
    if last_score.folded:
        notes.append(f"Folding onto the 94 symbols changed {last_score.folded:.1f}% of the training text.")
    if result.skipped:
        skipped_ids = ", ".join(item.source for item in result.skipped[:10])
        notes.append(
            f"Not trained on {format_count(len(result.skipped), 'line')} with {result.skipped[0].reason}: {skipped_ids}"
        )
    if result.pretrained_on:
        notes.append(f"The encoder was pretrained on {len(result.pretrained_on):,} of the test lines.")
        is_scored = last_score.lines == len(result.pretrained_on) and set(result.pretrained_on) == set(
            load_predictions(RunDirectory(result.path), last_score.name, last_score.lines).ids
        )
        notes[-1] += " That is all of them, so the scores are optimistic." if is_scored else " They are not scored."
    settings = RunDirectory(result.path).read_record()["settings"]
    line_mean = settings[settings["command"]]["line_mean"]
    return [str(result.path), *format_table(_build_error_rate_table(result.results, notes, line_mean))]


def _build_error_rate_table(scores: Sequence[Rates], extra_notes: list[str], line_mean: bool = False) -> Table:
    """The headline CER comes first, with its interval: the mean over lines if `line_mean`, else the corpus rate."""
    rows = [
        [
            score.head,
            format_number(score.labels, ","),
            format_with_interval(*score.get_headline_cer(line_mean)),
            f"{score.cer if line_mean else score.cer_line_mean:.1f}",
            format_with_interval(score.wer, score.wer_interval),
        ]
        for score in scores
    ]
    last_score = scores[-1]
    notes = [
        f"Error rates (%) on {format_count(last_score.lines, last_score.split + ' line')}, "
        f"with 95% intervals by {last_score.bootstrap_unit}."
    ]
    if last_score.unknown_characters:
        notes.append(f"Outside the charset, and counted as errors: {' '.join(last_score.unknown_characters)}")
    if floor := round(last_score.cer_line_mean_floor if line_mean else last_score.cer_floor, 1):
        notes.append(f"The charset sets a floor: the CER cannot be below {floor:.1f}.")
    cer_titles = ["CER by line", "corpus CER"] if line_mean else ["CER", "CER by line"]
    return Table("", ["head", "labels", *cer_titles, "WER"], rows, notes + extra_notes)


def _format_symbol(symbol: str) -> str:
    """Return a visible form of `symbol`, which may be empty, a space or a combining mark."""
    return {"": "∅", " ": "␣"}.get(symbol) or ("◌" if unicodedata.combining(symbol) else "") + symbol

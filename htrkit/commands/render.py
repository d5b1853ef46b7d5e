"""`htrkit render`: render a dataset of synthetic handwriting."""

import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from htrkit.core.concurrency import map_in_processes, resolve_worker_count
from htrkit.core.console import format_duration, log_message, track_progress
from htrkit.core.errors import SkippedItem, UserError, make_no_usable_input_error, require_choice
from htrkit.core.filesystem import StrPath, lock_directory
from htrkit.core.formatting import format_count
from htrkit.core.paths import DATA_ROOT, Paths, to_paths, to_unique_list
from htrkit.data.dataset import Dataset, DatasetSummary
from htrkit.data.manifest import Manifest, clear_dataset, validate_output_directory
from htrkit.synthesis.fonts import load_fonts
from htrkit.synthesis.page_renderer import render_shard
from htrkit.synthesis.render_plan import RenderPlan, match_fonts
from htrkit.text.corpus_files import read_corpus_files
from htrkit.text.line_sampler import DEFAULT_LINE_LENGTH, LineSampler
from htrkit.text.starter_text import LANGUAGES, generate_starter_paragraphs

MAX_LINES = 1_000_000_000

_LINE_LENGTH_RANGE = range(5, 151)
_SAMPLE_PAGE_COUNT = 30
_MIN_LINES_PER_WORKER = 1500  # amortizes process startup


def render(
    lang: str | Sequence[str] = "fr",
    *,
    lines: int = 10_000,
    characters: int = DEFAULT_LINE_LENGTH,
    text: Paths = None,
    fonts: Paths = None,
    family: str | Sequence[str] | None = None,
    workers: int | None = None,
    part: str | tuple[int, int] = (1, 1),
    seed: int = 0,
    output: StrPath | None = None,
    force: bool = False,
) -> DatasetSummary:
    """Render `lines` lines in total, divided equally among the languages, or resume an interrupted render.

    `characters` is the typical line length. `text` and `fonts` are files or directories, and default to the starter
    text and fonts. `family` filters the fonts by family name. `part` is "I/N" or (I, N). The output depends only on
    `lang`, `lines`, `characters`, `seed` and the contents of the text and the selected fonts.
    """
    language_codes = _parse_languages(lang)
    part_index, part_count = _parse_part(part)
    worker_count = resolve_worker_count(workers)
    if not 1 <= lines <= MAX_LINES:
        raise UserError(f"--lines {lines}: expected an integer from 1 to {MAX_LINES:,}")
    if characters not in _LINE_LENGTH_RANGE:
        raise UserError(
            f"--characters {characters}: expected an integer from {_LINE_LENGTH_RANGE[0]} to {_LINE_LENGTH_RANGE[-1]}"
        )
    name_suffix = "all" if set(language_codes) == set(LANGUAGES) else "-".join(language_codes)
    output_directory = Path(output or DATA_ROOT / f"synthetic-{name_suffix}")
    text_paths, font_paths = to_paths(text), to_paths(fonts)

    with lock_directory(output_directory, [*text_paths, *font_paths]):
        plan, skipped = _build_plan(
            language_codes, lines, characters, seed, text_paths, font_paths, to_unique_list(family), worker_count
        )
        shards, settings = plan.plan_shards(part_index, part_count), plan.build_manifest_settings()
        validate_output_directory(output_directory, settings, force, part_count)
        pending_shards = {
            output_directory / name: round_indices
            for name, round_indices in shards.items()
            if force or not (output_directory / name).exists()
        }
        total_count = sum(map(plan.count_lines, shards.values()))
        pending_count = sum(map(plan.count_lines, pending_shards.values()))
        completed_count = total_count - pending_count
        if pending_shards:
            worker_count = max(min(worker_count, len(pending_shards), pending_count // _MIN_LINES_PER_WORKER), 1)
            _check_resource_estimate(plan, output_directory, pending_count, worker_count, force)
        if completed_count:
            status = (
                f"resuming after {completed_count:,} of {format_count(total_count, 'line')}"
                if pending_shards
                else "already done"
            )
            log_message(f"{output_directory}: {status}")

        if force:
            clear_dataset(output_directory)
        # The manifest is written before the shards, so that a resumed render can verify their settings.
        Manifest(settings, list(shards), skipped, (part_index, part_count)).write(output_directory)
        tasks = ((path, plan.plan_pages(round_indices)) for path, round_indices in pending_shards.items())
        with track_progress("Rendering", completed_count / total_count) as update_progress:
            for shard_line_count in map_in_processes(render_shard, tasks, worker_count):
                completed_count += shard_line_count
                update_progress(completed_count / total_count, format_count(completed_count, "line"))
        summary = Dataset(output_directory).summarize()
    if empty_splits := [split for split, line_count in summary.splits.items() if not line_count]:
        log_message(f"{output_directory}: has no {' or '.join(empty_splits)} lines; pass more --text or more --lines")
    return summary


def _parse_languages(lang: str | Sequence[str]) -> list[str]:
    requested = [code.strip() for item in to_unique_list(lang) for code in item.split(",")]
    language_codes = sorted({code for item in requested for code in (LANGUAGES if item == "all" else [item])})
    for code in language_codes or [""]:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{1,19}", code):
            raise UserError(f"--lang {code!r}: expected a language code, such as fr, or all")
    return language_codes


def _parse_part(part: str | tuple[int, int]) -> tuple[int, int]:
    part_text = part if isinstance(part, str) else "/".join(map(str, part))
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part_text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--part {part_text}: expected I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


def _build_plan(
    language_codes: list[str],
    line_count: int,
    typical_line_length: int,
    seed: int,
    text_paths: list[Path],
    font_paths: list[Path],
    families: list[str],
    worker_count: int,
) -> tuple[RenderPlan, list[SkippedItem]]:
    if text_paths:
        paragraphs, skipped = read_corpus_files(text_paths, language_codes)
    else:
        paragraphs, skipped = _generate_starter_text(language_codes, line_count), []
    fonts, skipped_fonts = load_fonts(font_paths, worker_count)
    if not fonts:
        raise make_no_usable_input_error(
            "no usable font; pass different --fonts, or omit it to use the starter fonts", skipped_fonts
        )
    for family in families:
        require_choice("family", family, dict.fromkeys(font.family for font in fonts))
    fonts = [font for font in fonts if font.family in families] or fonts
    skipped += skipped_fonts

    text_source = ", ".join(map(str, text_paths)) or "the starter text"
    languages = []
    for code in language_codes:
        sampler = LineSampler.from_paragraphs(paragraphs.pop(code), typical_line_length)
        language, skipped_for_language = match_fonts(code, sampler, fonts, text_source)
        languages.append(language)
        skipped += skipped_for_language
        character_count = sum(map(len, sampler.split_texts.values()))
        log_message(
            f"{code}: {format_count(character_count, 'character')} from {text_source} (fonts: {len(language.fonts):,})"
        )
    return RenderPlan(languages, line_count, seed), skipped


def _generate_starter_text(language_codes: list[str], line_count: int) -> dict[str, list[str]]:
    for code in language_codes:
        if code not in LANGUAGES:
            raise UserError(f"--lang {code}: starter text exists only for {', '.join(LANGUAGES)}; pass --text")
    word_count = min(max(8 * line_count // len(language_codes), 10_000), 1_000_000)
    return {code: generate_starter_paragraphs(code, word_count) for code in language_codes}


def _check_resource_estimate(
    plan: RenderPlan, output_directory: Path, line_count: int, worker_count: int, force: bool
) -> None:
    """Log the time and disk usage extrapolated from a sample. Raise `UserError` if disk space is insufficient."""
    sample_round_indices = range(min(-(-_SAMPLE_PAGE_COUNT // len(plan.languages)), plan.round_count))
    scale = line_count / plan.count_lines(sample_round_indices)
    with tempfile.TemporaryDirectory() as temporary_directory:
        sample_path = Path(temporary_directory, "sample.h5")
        start_time = time.monotonic()
        list(map_in_processes(render_shard, [(sample_path, plan.plan_pages(sample_round_indices))], worker_count=1))
        estimated_seconds = (time.monotonic() - start_time) * scale / min(worker_count, resolve_worker_count(None))
        estimated_bytes = sample_path.stat().st_size * scale
    free_bytes = shutil.disk_usage(output_directory).free
    free_bytes += sum(shard.stat().st_size for shard in output_directory.glob("shard-*.h5")) if force else 0
    if 1.1 * estimated_bytes > free_bytes:
        raise UserError(
            f"{output_directory}: {line_count:,} lines require about {estimated_bytes / 1e6:,.0f} MB plus a 10% "
            f"margin, and {free_bytes / 1e6:,.0f} MB are free; reduce --lines, render one --part, "
            "or specify another disk with -o"
        )
    log_message(
        f"Rendering {format_count(line_count, 'line')} (workers: {worker_count}): "
        f"about {format_duration(estimated_seconds)} and {estimated_bytes / 1e6:,.0f} MB"
    )

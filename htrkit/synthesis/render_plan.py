"""Assign text and fonts to pages, and pages to shards. Each page depends only on the seed and its index."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from random import Random
from typing import Any

from htrkit.core.errors import SkippedItem, UserError
from htrkit.core.migrations import omit_default_render_settings
from htrkit.synthesis.font_validation import Font
from htrkit.synthesis.fonts import compute_family_weights
from htrkit.synthesis.page_renderer import SyntheticPage
from htrkit.text.line_sampler import SPLIT_CYCLE, LineSampler

RENDERER_VERSION = 1  # increment when the same settings would produce different lines

_MAX_LINES_PER_PAGE = 32
_MAX_LINES_PER_SHARD = 8000
_COVERAGE_SAMPLE_SIZE = 300  # lines
_MIN_LINE_COVERAGE = 0.1  # a font that can render a smaller fraction of the lines is not used for the language


@dataclass(frozen=True)
class LanguagePlan:
    """A language's line sampler, and the fonts that can render its text."""

    code: str
    sampler: LineSampler
    fonts: Sequence[Font]
    cumulative_weights: Sequence[float]


def match_fonts(
    language_code: str, sampler: LineSampler, fonts: Sequence[Font], text_source: str
) -> tuple[LanguagePlan, list[SkippedItem]]:
    """Select the `fonts` that cover the sampler's text. Also report rejected fonts and unsupported characters."""
    random = Random(0)
    sample_charsets = [set(sampler.sample_span("train", random)) for _ in range(_COVERAGE_SAMPLE_SIZE)]
    alphabet = frozenset().union(*sampler.split_texts.values()) - {"\n"}

    @cache
    def has_enough_coverage(missing_characters: frozenset[str]) -> bool:
        return sum(map(missing_characters.isdisjoint, sample_charsets)) >= _MIN_LINE_COVERAGE * len(sample_charsets)

    def format_most_frequent(characters: frozenset[str]) -> str:
        ranked = sorted(characters, key=lambda char: (-sum(char in charset for charset in sample_charsets), char))
        return " ".join(ranked[:12]) + (f" and {len(ranked) - 12:,} more" if len(ranked) > 12 else "")

    selected_fonts, skipped = [], []
    missing_from_selected = missing_from_all = alphabet
    for font in fonts:
        missing_characters = alphabet.difference(font.charset)
        missing_from_all &= missing_characters
        if has_enough_coverage(missing_characters):
            selected_fonts.append(font)
            missing_from_selected &= missing_characters
        else:
            reason = f"not used for {language_code}: it lacks {format_most_frequent(missing_characters)}"
            skipped.append(SkippedItem(str(font.path), reason))
    if not selected_fonts:
        raise UserError(
            f"{text_source}: no font can render this text "
            f"(missing: {format_most_frequent(missing_from_all or missing_characters)}); "
            "pass --fonts that cover its script"
        )
    if missing_from_selected:
        reason = f"{language_code} lines with {format_most_frequent(missing_from_selected)}, which no font supports"
        skipped.append(SkippedItem(text_source, reason))
    cumulative_weights = list(accumulate(compute_family_weights(selected_fonts)))
    return LanguagePlan(language_code, sampler, selected_fonts, cumulative_weights), skipped


@dataclass(frozen=True)
class RenderPlan:
    """A round-robin schedule: each round has one page per language. Shards and parts are ranges of rounds."""

    languages: Sequence[LanguagePlan]
    line_count: int
    seed: int

    @property
    def lines_per_round(self) -> int:
        # A small dataset has short pages, so that it still contains many styles.
        return len(self.languages) * min(max(self.line_count // 1000 // len(self.languages), 1), _MAX_LINES_PER_PAGE)

    @property
    def round_count(self) -> int:
        return -(-self.line_count // self.lines_per_round)

    def count_lines(self, rounds: range) -> int:
        return min(rounds.stop * self.lines_per_round, self.line_count) - rounds.start * self.lines_per_round

    def build_manifest_settings(self) -> dict[str, Any]:
        """Return the values that determine the lines. They exclude paths, so parts from different hosts match."""
        font_digests = "".join(font.digest for language in self.languages for font in language.fonts)
        return omit_default_render_settings(
            {
                "characters": self.languages[0].sampler.typical_line_length,
                "renderer": RENDERER_VERSION,
                "lang": [language.code for language in self.languages],
                "lines": self.line_count,
                "seed": self.seed,
                "text": {language.code: language.sampler.digest for language in self.languages},
                "fonts": hashlib.sha256(font_digests.encode()).hexdigest()[:16],
            }
        )

    def plan_shards(self, part_index: int, part_count: int) -> Mapping[str, range]:
        """Map each shard file name of a part (1-based) to its rounds, aiming at 128 shards for parallelism."""
        if part_count > self.round_count:
            raise UserError(
                f"--part {part_index}/{part_count}: {self.line_count:,} lines allow at most {self.round_count:,} parts"
            )
        rounds = range(self.round_count * (part_index - 1) // part_count, self.round_count * part_index // part_count)
        lines_per_shard = min(max(self.count_lines(rounds) // 128, 500), _MAX_LINES_PER_SHARD)
        rounds_per_shard = max(lines_per_shard // self.lines_per_round, 1)
        chunks = (rounds[start : start + rounds_per_shard] for start in range(0, len(rounds), rounds_per_shard))
        return {f"shard-{chunk.start * self.lines_per_round:010}.h5": chunk for chunk in chunks}

    def plan_pages(self, rounds: range) -> list[SyntheticPage]:
        pages = []
        for round_index in rounds:
            line_indices = range(self.count_lines(range(round_index, round_index + 1)))
            for language_index, language in enumerate(self.languages):
                if line_count := len(line_indices[language_index :: len(self.languages)]):
                    pages.append(self._plan_page(language, round_index, line_count))
        return pages

    def _plan_page(self, language: LanguagePlan, round_index: int, line_count: int) -> SyntheticPage:
        name = f"{language.code}-{round_index:08}"
        random = Random(f"{self.seed} {name} text")
        (font,) = random.choices(language.fonts, cum_weights=language.cumulative_weights)
        charset, split = set(font.charset), SPLIT_CYCLE[round_index % len(SPLIT_CYCLE)]
        lines: list[tuple[str, str]] = []
        while len(lines) < line_count:
            if text := language.sampler.sample_line(split, charset, random):
                lines.append((text, split))
            elif split != "train":
                split = "train"  # the text is too short for a held-out split
            else:
                raise UserError(f"the {language.code} text is too short to sample lines from; pass more with --text")
        return SyntheticPage(name, self.seed, font, language.code, lines)

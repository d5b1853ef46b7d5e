"""Render synthetic lines that match a real dataset's charset, line lengths and pixels per character."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import cv2
import numpy as np

from htrkit.core.array_types import Pixels
from htrkit.core.console import log_message
from htrkit.data.dataset import Dataset
from htrkit.data.line import Line
from htrkit.data.manifest import Manifest
from htrkit.data.sampling import DatasetSubset
from htrkit.data.shard import GRAY_CODEC, write_shard
from htrkit.imaging.constants import HEIGHT, MAX_WIDTH
from htrkit.synthesis.font_validation import Font
from htrkit.synthesis.fonts import compute_family_weights
from htrkit.synthesis.line_renderer import sample_style

_LINES_PER_STYLE = 16
_MAX_LINE_LENGTH = 100  # characters
_COVERAGE_SAMPLE_SIZE = 300  # words per corpus
_MIN_WORD_COVERAGE = 0.1  # a font that can render a smaller fraction of the words is not used


def render_matched_lines(
    output_directory: Path,
    real_subsets: Sequence[DatasetSubset],
    corpora: Sequence[Sequence[str]],
    fonts: Sequence[Font],
    line_count: int,
    seed: int,
) -> DatasetSubset | None:
    """Write a dataset, cycling through `corpora` per style. Return None if `fonts` cannot render any line.

    The lines use the codec of real lines so that they are augmented, which a small font set requires.
    """
    line_metrics = [
        (len(text), width / len(text))
        for subset in real_subsets
        for text, width in zip(subset.read_texts(), subset.dataset.widths[subset.indices].tolist(), strict=True)
    ]
    word_lists = [" ".join(corpus).split() for corpus in corpora]
    if not line_count or not (fonts := _select_covering_fonts(fonts, word_lists)):
        return None
    lines = _generate_lines(line_metrics, word_lists, fonts, line_count, Random(seed))
    if not write_shard(output_directory / "lines.h5", lines, GRAY_CODEC):
        return None
    Manifest({}, ["lines.h5"]).write(output_directory)
    dataset = Dataset(output_directory)
    return DatasetSubset(dataset, np.arange(len(dataset)))


def _select_covering_fonts(fonts: Sequence[Font], word_lists: list[list[str]]) -> list[Font]:
    """Return the fonts that can render the script of the words, and log if most words have no font."""
    sampled_words = (word for words in word_lists for word in words[:: len(words) // _COVERAGE_SAMPLE_SIZE + 1])
    letter_sets = [letters for word in sampled_words if (letters := set(filter(str.isalpha, word)))]
    font_charsets = [(font, set(font.charset)) for font in fonts]
    selected_fonts = [
        font
        for font, charset in font_charsets
        if sum(map(charset.issuperset, letter_sets)) >= _MIN_WORD_COVERAGE * len(letter_sets)
    ]
    covered_letters = set[str]().union(*(charset for _, charset in font_charsets))
    missing_sets = [missing for letters in letter_sets if (missing := letters - covered_letters)]
    if not selected_fonts or 2 * len(missing_sets) > len(letter_sets):
        missing_counts = Counter(letter for missing in missing_sets for letter in sorted(missing))
        examples = " ".join(letter for letter, _ in missing_counts.most_common(8)) or "its words"
        outcome = "Rendered only a minority of the words" if selected_fonts else "Rendered nothing"
        log_message(f"{outcome}: no font draws {examples}; pass --fonts DIRECTORY with fonts for this script")
    return selected_fonts


def _generate_lines(
    line_metrics: list[tuple[int, float]],
    word_lists: list[list[str]],
    fonts: Sequence[Font],
    line_count: int,
    random: Random,
) -> Iterator[Line]:
    """Yield lines whose (character count, pixels per character) are sampled from `line_metrics`."""
    style_count = -(-line_count // _LINES_PER_STYLE)
    for style_index, font in enumerate(random.choices(fonts, compute_family_weights(fonts), k=style_count)):
        style, charset = sample_style(font, random), set(font.charset)
        words = word_lists[style_index % len(word_lists)]
        for line_index in range(_LINES_PER_STYLE):
            target_length, pixels_per_character = random.choice(line_metrics)
            start, text = random.randrange(len(words)), ""
            for word in words[start : start + _MAX_LINE_LENGTH]:
                if len(text) < min(target_length - 2, _MAX_LINE_LENGTH) or not text:
                    text = f"{text} {word[:_MAX_LINE_LENGTH]}".strip() if charset >= set(word) else text
            if text:
                image = style.render_line(text, "", random)
                image = _resize_line(image, round(pixels_per_character * len(text)), random)
                yield Line(f"{style_index}-{line_index}", image, text, "train")


def _resize_line(image: Pixels, target_width: int, random: Random) -> Pixels:
    """Resize `image` toward `target_width`. A narrowed line also loses height, since dense writing is often small."""
    width = int(np.clip(target_width, image.shape[1] // 3 + 1, min(MAX_WIDTH, 2 * image.shape[1])))
    height = round(HEIGHT * min(1, width / image.shape[1]) ** random.random())
    top = random.randint(0, HEIGHT - height)
    line = np.full((HEIGHT, width), 255, np.uint8)
    line[top : top + height] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    return line

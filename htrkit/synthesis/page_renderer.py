"""Render synthetic pages and write them to a shard. This is the task that worker processes run."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

from htrkit.data.line import Line
from htrkit.data.shard import INK_CODEC, write_shard
from htrkit.synthesis.font_validation import Font
from htrkit.synthesis.line_renderer import sample_style


@dataclass(frozen=True)
class SyntheticPage:
    """Lines in one handwriting style. They share a glyph cache, which amortizes rasterization."""

    name: str
    seed: int
    font: Font
    language: str
    lines: Sequence[tuple[str, str]]  # text (within the font's charset), split


def render_page(page: SyntheticPage) -> Iterator[Line]:
    random = Random(f"{page.seed} {page.name} hand")  # the seed string is frozen: it determines the pixels
    style = sample_style(page.font, random)
    origin = os.fsencode(page.font.path.name).decode(errors="replace")
    for index, (text, split) in enumerate(page.lines):
        image = style.render_line(text, page.language, random)
        yield Line(f"{page.name}-{index:02}", image, text, split, page.language, page.name, origin)


def render_shard(task: tuple[Path, Sequence[SyntheticPage]]) -> int:
    """Render a (shard path, pages) task and return the number of lines written."""
    shard_path, pages = task
    return write_shard(shard_path, (line for page in pages for line in render_page(page)), INK_CODEC)

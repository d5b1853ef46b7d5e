"""The page model. Each processing stage takes an immutable `Page` and returns a new one.

The classes compare by identity, because their arrays have no scalar equality.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Literal, get_args

from htrkit.document.geometry import Points, Size, create_empty_points

TextSource = Literal["person", "checked", "htrkit", "other_model"]  # "checked": a model's text that a person confirmed
TEXT_SOURCES: tuple[TextSource, ...] = get_args(TextSource)  # shards store indices into this
MODEL_SOURCES = ("htrkit", "other_model")
REGION_TYPES = ("MainZone", "MarginTextZone", "NumberingZone", "RunningTitleZone")  # those that the detector assigns


@dataclass(frozen=True, slots=True, eq=False)
class Word:
    text: str
    polygon: Points  # top left, top right, bottom right and bottom left of the upright word; empty without a page
    character_confidences: tuple[float, ...] = ()  # one per character; empty unless a CTC model predicted `text`

    @property
    def confidence(self) -> float | None:
        return math.prod(self.character_confidences) if self.character_confidences else None


@dataclass(frozen=True, slots=True, eq=False)
class TextLine:
    id: str  # unique within its page
    source_index: int | None = None  # among the source file's TextLine elements; None if it has no such element
    polygon: Points = field(default_factory=create_empty_points)
    baseline: Points = field(default_factory=create_empty_points)
    text: str | None = None
    confidence: float | None = None  # set only where a model predicted `text`; writers update only those lines
    words: tuple[Word, ...] = ()  # in the order of `text`; empty unless requested
    text_source: TextSource = "person"  # of the text in the source file
    orientation: float = 0  # the clockwise rotation in degrees that makes a line without a baseline upright

    @property
    def is_model_labeled(self) -> bool:
        return self.text_source in MODEL_SOURCES

    @property
    def is_refreshable(self) -> bool:
        """Whether a prediction may replace the text. Another tool's text can contain unmarked corrections."""
        return not self.text or self.text_source == "htrkit"


@dataclass(frozen=True, slots=True, eq=False)
class TextRegion:
    polygon: Points  # may be empty
    lines: tuple[TextLine, ...]  # in reading order
    type: str | None = None  # as the source names it; the detector uses SegmOnto's names


@dataclass(frozen=True, slots=True, eq=False)
class Page:
    name: str  # unique among the pages of one input; the prefix of its lines' ids in datasets and tables
    image_path: Path
    size: Size | None  # the extent of the coordinate system; None means the image's size in pixels
    regions: tuple[TextRegion, ...]  # in reading order
    source_path: Path | None = None  # the XML file that the page was read from
    source_format: str | None = None  # "alto" or "page"
    orientation: int = 0  # the clockwise rotation in degrees that makes the image upright, as the detector found it
    frame_index: int | None = None  # in a multi-page image file
    recognizer: str = ""  # the source file's metadata that names another tool's recognizer

    @property
    def lines(self) -> tuple[TextLine, ...]:
        """The lines of all regions, in reading order."""
        return tuple(line for region in self.regions for line in region.lines)

    def replace_lines(self, lines: Sequence[TextLine]) -> "Page":
        """Return a copy in which `lines` replace `self.lines` one for one, in the same regions."""
        if len(lines) != len(self.lines):
            raise ValueError(f"page {self.name}: expected {len(self.lines)} lines, got {len(lines)}")
        remaining = iter(lines)
        regions = (replace(region, lines=tuple(islice(remaining, len(region.lines)))) for region in self.regions)
        return replace(self, regions=tuple(regions))

"""A line of handwriting: its image, transcription and metadata."""

from dataclasses import dataclass

from htrkit.core.array_types import Pixels
from htrkit.document.page import TextSource

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, slots=True)
class Line:
    id: str
    image: Pixels  # [HEIGHT, width], 255 is white
    text: str | None
    split: str
    language: str = ""
    page: str = ""  # groups lines of one page or writer, which are not independent samples; empty if unknown
    origin: str = ""  # the source file, the line's id on its page, or the font
    number: int = 0  # 1-based, in the page's reading order; 0 if unknown
    text_source: TextSource = "person"  # a model-labelled line is stored without its text

"""The records that readers produce before any image is decoded."""

import io
from dataclasses import dataclass, field
from pathlib import Path

from htrkit.core.archives import get_file_signature, open_file
from htrkit.core.errors import SkippedItem, UserError
from htrkit.document.geometry import LineGeometry
from htrkit.document.page import Page, TextSource

MAX_TEXT_BYTES = 1 << 30
MAX_LINE_CHARACTERS = 4096


@dataclass(frozen=True, slots=True)
class LineRecord:
    id: str
    image_path: Path  # the page image if `geometry` is set, otherwise the line image
    text: str | None  # None for a model-labelled line
    origin: str
    split: str = ""  # empty if the source assigns none
    page: str = ""
    geometry: LineGeometry | None = None
    frame_index: int | None = None  # in a multi-page image file, or the row of a Parquet file
    line_number: int = 0  # 1-based, in the page's reading order; 0 if unknown
    text_source: TextSource = "person"
    image_bytes: bytes | None = None  # the encoded image, once it is loaded from a Parquet file

    @property
    def description(self) -> str:
        return self.origin if self.geometry or self.frame_index is not None else str(self.image_path)


@dataclass
class ScanResult:
    records: list[LineRecord] = field(default_factory=list)
    skipped: list[SkippedItem] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)  # the segmented pages among `records`

    def add_skipped(self, source: object, reason: str) -> None:
        self.skipped.append(SkippedItem(str(source), reason))

    def extend(self, other: "ScanResult") -> None:
        self.records += other.records
        self.skipped += other.skipped
        self.pages += other.pages


def read_text(path: Path, encoding: str) -> str:
    """Read a text file with universal newlines, removing any byte order mark."""
    if get_file_signature(path)[0] > MAX_TEXT_BYTES:
        raise UserError(f"{path}: exceeds the limit of {MAX_TEXT_BYTES:,} bytes; split it")
    try:
        with open_file(path) as file, io.TextIOWrapper(file, encoding) as stream:
            content = stream.read().removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"unknown encoding {encoding!r}; try --encoding cp1252 or utf-16") from None
    except UnicodeError:
        content = None
    if content is None or "\0" in content:
        raise UserError(f"{path}: is not {encoding} text; specify its encoding, such as --encoding cp1252 or utf-16")
    return content

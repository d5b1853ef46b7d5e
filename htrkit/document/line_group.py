"""The unit in which `transcribe` loads, recognizes and writes lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from htrkit.core.array_types import Pixels
from htrkit.core.errors import SkippedItem
from htrkit.document.geometry import Size
from htrkit.document.page import Page, TextLine


@dataclass(frozen=True)
class LineGroup:
    """The lines of one page, or a chunk of standalone lines."""

    lines: Sequence[TextLine] = ()  # for a page, `page.lines`
    ids: Sequence[str] = ()  # parallel to `lines`, and unique among all inputs
    images: Mapping[int, Pixels] = field(default_factory=dict)  # keyed by index in `lines`
    skipped: Sequence[SkippedItem] = ()
    page: Page | None = None
    region_types: Sequence[str] = ()  # of the whole page, before any filter
    image_size: Size | None = None  # of the page's image, in pixels; None if it was not decoded
    encoded_image: bytes = b""  # the page's image, for the formats that include it

    @property
    def page_size(self) -> Size | None:
        """The extent of the lines' coordinate system."""
        return (self.page.size or self.image_size) if self.page else None

    def replace_lines(self, lines: Sequence[TextLine]) -> "LineGroup":
        return replace(self, lines=lines, page=self.page and self.page.replace_lines(lines))

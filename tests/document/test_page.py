from dataclasses import replace
from pathlib import Path

import pytest

from htrkit.document.geometry import create_box
from htrkit.document.page import Page, TextLine, TextRegion


def test_replace_lines_preserves_regions_and_leaves_the_original_unchanged():
    regions = tuple(TextRegion(create_box(0, 0, 9, 9), tuple(map(TextLine, ids))) for ids in ("ab", "", "c"))
    page = Page("p", Path("p.png"), None, regions)
    updated = page.replace_lines([replace(line, text=line.id.upper()) for line in page.lines])
    assert [[line.text for line in region.lines] for region in updated.regions] == [["A", "B"], [], ["C"]]
    assert [line.text for line in page.lines] == [None] * 3
    with pytest.raises(ValueError, match="expected 3 lines, got 2"):
        page.replace_lines(page.lines[:2])

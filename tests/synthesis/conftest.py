import pytest
from fontTools import subset
from fontTools.ttLib import TTFont

from htrkit.synthesis.font_lists import list_starter_font_files


@pytest.fixture
def write_modified_font(tmp_path):
    """A function that saves the Latin-1 subset of a starter font after applying `modify_font(font, cmap)`."""

    def write_font(modify_font, file_name="modified.ttf"):
        font = TTFont(next(path for path in list_starter_font_files() if path.name.startswith("Delius")))
        subsetter = subset.Subsetter(subset.Options(layout_features=[], hinting=False, notdef_outline=True))
        subsetter.populate(unicodes=range(32, 256))
        subsetter.subset(font)
        cmap = {chr(code): glyph for code, glyph in font.getBestCmap().items()}
        modify_font(font, cmap)
        for table in font["cmap"].tables:
            table.cmap = {ord(character): glyph for character, glyph in cmap.items()}
        font.save(tmp_path / file_name)
        return tmp_path / file_name

    return write_font

"""`htrkit fonts`: list, validate and download the fonts that `render` uses."""

import string
from dataclasses import dataclass
from pathlib import Path

from htrkit.core.array_types import Pixels
from htrkit.core.concurrency import resolve_worker_count
from htrkit.core.console import log_message
from htrkit.core.errors import SkippedItem
from htrkit.core.filesystem import StrPath, lock_directory, require_new_path
from htrkit.core.paths import Paths, to_paths
from htrkit.imaging.contact_sheet import write_contact_sheet
from htrkit.synthesis.font_download import download_families
from htrkit.synthesis.font_validation import Font
from htrkit.synthesis.fonts import DOWNLOAD_DIRECTORY, load_fonts
from htrkit.synthesis.page_renderer import SyntheticPage, render_page
from htrkit.text.starter_text import ACCENTED_LETTERS

GOOGLE_FONTS_URL = "https://github.com/google/fonts.git"

_MAX_CONTACT_SHEET_FONTS = 200
_SPECIMEN_TEXT = "Wax my quilt, Jo: 1749 zebras vended chopping forks! éñßüç «Œ»"
_HEBREW_AND_ARABIC_LETTERS = "אבגד הוזחט יכלמ נסעפ צקרשת ابجد هوز حطي كلمن سعفص قرشت"
_ACCENTED_LOWERCASE = "".join(dict.fromkeys("".join(ACCENTED_LETTERS.values())))
_ACCENTED_UPPERCASE = _ACCENTED_LOWERCASE.replace("ß", "").upper()
_EXPECTED_CHARACTERS = (
    string.ascii_letters + string.digits + ".,;:!?'\"()-«»¿¡’“”—" + _ACCENTED_LOWERCASE + _ACCENTED_UPPERCASE
)


@dataclass(frozen=True)
class FontSummary:
    path: Path
    family: str
    characters: str  # every correctly rendered character
    lacks: str  # the missing letters, digits and punctuation of the five starter languages
    axes: list[str]  # the variable-font axes that rendering samples


@dataclass(frozen=True)
class FontReport:
    fonts: list[FontSummary]
    skipped: list[SkippedItem]
    sheet: Path | None


@dataclass(frozen=True)
class FetchedFonts:
    path: Path
    families: list[str]
    skipped: list[SkippedItem]


def list_fonts(fonts: Paths = None) -> FontReport:
    """Return the fonts that `render` would use with the same `fonts` argument."""
    return check_fonts(fonts)


def check_fonts(fonts: Paths = None, *, sheet: StrPath | None = None) -> FontReport:
    """Return each usable font's charset and each skipped font's reason. `sheet` is the path of a specimen PNG."""
    if sheet:
        require_new_path(Path(sheet), force=True)  # an unchanged specimen sheet is refreshed
    usable_fonts, skipped = load_fonts(to_paths(fonts), resolve_worker_count(None))
    contact_sheet_path = Path(sheet) if sheet and usable_fonts else None
    if contact_sheet_path:
        write_contact_sheet(contact_sheet_path, map(_render_specimen, usable_fonts[:_MAX_CONTACT_SHEET_FONTS]))
        if len(usable_fonts) > _MAX_CONTACT_SHEET_FONTS:
            log_message(
                f"{contact_sheet_path}: shows the first {_MAX_CONTACT_SHEET_FONTS} fonts; "
                "check a subdirectory to see others"
            )
    return FontReport([_summarize_font(font) for font in usable_fonts], skipped, contact_sheet_path)


def fetch_fonts(source: StrPath | None = None, *, output: StrPath | None = None, force: bool = False) -> FetchedFonts:
    """Download the handwriting families and licenses of Google Fonts, or of the git repository `source`."""
    output_directory, source = Path(output or DOWNLOAD_DIRECTORY), str(source or GOOGLE_FONTS_URL)
    with lock_directory(output_directory, [Path(source)] if Path(source).is_dir() else []):
        return FetchedFonts(output_directory, *download_families(source, output_directory, force))


def _summarize_font(font: Font) -> FontSummary:
    missing_characters = "".join(character for character in _EXPECTED_CHARACTERS if character not in font.charset)
    return FontSummary(font.path, font.family, font.charset[1:], missing_characters, [tag for tag, _, _ in font.axes])


def _render_specimen(font: Font) -> tuple[str, Pixels]:
    """Return a caption and a sample line. A font without Latin letters shows a sample of its charset."""
    if "a" in font.charset:
        text = " ".join("".join(character for character in _SPECIMEN_TEXT if character in font.charset).split())
    else:
        text = " ".join(font.charset[1 :: len(font.charset) // 30 + 1])
    if words := [word for word in _HEBREW_AND_ARABIC_LETTERS.split() if set(word) <= set(font.charset)]:
        text = " ".join([*text[:30].split(), *words])
    (line,) = render_page(SyntheticPage("specimen", 0, font, "", [(text, "train")]))
    return f"{line.origin}: {text}", line.image

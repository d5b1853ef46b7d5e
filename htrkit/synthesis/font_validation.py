"""Determine which characters a font file renders correctly. Results are cached until the file changes."""

import hashlib
import io
import os
import re
import string
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import platformdirs
import uharfbuzz as hb
from fontTools.ttLib import TTFont
from fontTools.ttLib.sfnt import calcChecksum
from fontTools.unicodedata import script

from htrkit.core.errors import SkippedItem, UserError
from htrkit.core.filesystem import write_atomically
from htrkit.core.serialization import read_json, write_json
from htrkit.imaging.rasterizer import Glyph, GlyphCache, open_face
from htrkit.synthesis.glyph_validation import VALIDATION_EM_SIZE, find_mismapped_characters, find_rejection_reason

CACHE_VERSION = 6  # increment when a validation result or the fields of `Font` could change
MAX_FONT_BYTES = 100_000_000

# Variation axes that change the style but not the letter identity, with ranges plausible for handwriting.
_AXIS_RANGES = {"wght": (200, 650), "wdth": (75, 125), "slnt": (-15, 15), "INFM": (0, 100), "BNCE": (-50, 50)}
_HEH_VARIANTS = set("\u0647\u06be\u06c1\u06d5\u0665")  # their isolated forms, and the digit 5, are one loop
_HOMOGLYPH_GROUPS = (set("Il1|"), set("O0"), set("'‘’ʼ′´`ʻʹ"), set('"“”″ʺ'), _HEH_VARIANTS)
# Encoded contextual forms and ligatures of Hebrew and Arabic. The shaper selects these glyphs from ordinary letters.
_PRESENTATION_FORM = re.compile("[\ufb1d-\ufd3d\ufd50-\ufdef\ufe70-\ufefc]")
_MIN_PLACEHOLDER_CHARACTERS = 4  # a bitmap shared by this many distinct characters is a placeholder


@dataclass(frozen=True)
class Font:
    path: Path
    family: str
    digest: str
    charset: str  # every correctly rendered character, including the space
    body_height: float  # measured distance from descenders to ascenders, in ems
    stroke_width: float  # mean, in ems
    axes: tuple[tuple[str, float, float], ...]  # tag, minimum, maximum
    is_woff: bool  # HarfBuzz cannot read WOFF, so it reads a decompressed copy in the cache

    def load_face(self) -> hb.Face:
        return _load_face(self.path, self.digest, self.is_woff)


def load_cached_validation(path: Path) -> Font | SkippedItem | None:
    """Return the cached result of `validate_font`, or None if there is none for the file's size and mtime."""
    try:
        stored = read_json(_get_result_path(path))
        if "reason" in stored:
            return SkippedItem(str(path), stored["reason"])
        stored.update(path=path, axes=tuple(map(tuple, stored["axes"])))
        font = Font(**stored)
    except (OSError, UserError, KeyError, TypeError):
        return None
    return None if font.is_woff and not _get_decompressed_path(font.digest).exists() else font


def validate_font(path: Path) -> Font | SkippedItem:
    """Return the font at `path`, or the reason that it is unusable, and cache the result."""
    result = _analyze_font(path)
    with suppress(OSError):  # an unwritable cache only causes revalidation
        write_json(_get_result_path(path), asdict(result))
    return result


def _get_cache_directory() -> Path:
    return platformdirs.user_cache_path("htrkit") / "fonts"


def _get_result_path(path: Path) -> Path:
    stat = path.stat()
    key = b"%s %d %d %d" % (os.fsencode(path.resolve()), stat.st_size, stat.st_mtime_ns, CACHE_VERSION)
    return _get_cache_directory() / f"{hashlib.sha256(key).hexdigest()[:32]}.json"


def _get_decompressed_path(digest: str) -> Path:
    return _get_cache_directory() / f"{digest}.ttf"


def _load_face(path: Path, digest: str, is_woff: bool) -> hb.Face:
    return open_face(str(_get_decompressed_path(digest) if is_woff else path.absolute()), digest)


def _analyze_font(path: Path) -> Font | SkippedItem:
    if path.stat().st_size > MAX_FONT_BYTES:
        return SkippedItem(str(path), f"exceeds the font size limit of {MAX_FONT_BYTES // 10**6} MB")
    font_bytes = path.read_bytes()
    digest = hashlib.sha256(font_bytes).hexdigest()[:32]
    try:
        family, decompressed_bytes = _parse_font(font_bytes)
    except Exception as error:  # fontTools raises arbitrary exception types on malformed input
        return SkippedItem(str(path), f"corrupt, or not a font ({error or type(error).__name__})")
    is_woff = bool(decompressed_bytes)
    if is_woff:
        with write_atomically(_get_decompressed_path(digest)) as temporary_path:
            temporary_path.write_bytes(decompressed_bytes)

    face = _load_face(path, digest, is_woff)
    glyph_cache = GlyphCache(face, VALIDATION_EM_SIZE)
    glyphs = _rasterize_characters(glyph_cache)
    if reason := find_rejection_reason(glyph_cache, glyphs):
        return SkippedItem(str(path), reason)
    for character in _find_duplicate_characters(glyphs) | find_mismapped_characters(glyphs):
        del glyphs[character]
    letter_glyphs = [glyphs[letter] for letter in string.ascii_lowercase if letter in glyphs] or [
        glyph for character, glyph in glyphs.items() if unicodedata.category(character) in ("Ll", "Lo", "Co")
    ]
    if not letter_glyphs:
        return SkippedItem(str(path), "has no distinct lowercase glyphs (capitals or symbols only)")
    axes = [
        (axis.tag, *np.clip(_AXIS_RANGES[axis.tag], axis.min_value, axis.max_value).tolist())
        for axis in face.axis_infos
        if axis.tag in _AXIS_RANGES
    ]
    charset = " " + "".join(sorted(glyphs))
    return Font(path, family or path.stem, digest, charset, *_measure_letters(letter_glyphs), tuple(axes), is_woff)


def _parse_font(font_bytes: bytes) -> tuple[str | None, bytes]:
    """Return the family name and the decompressed font (empty unless WOFF).

    Table checksums are verified here because HarfBuzz does not report corruption.
    """
    font = TTFont(io.BytesIO(font_bytes), fontNumber=0, lazy=True, recalcBBoxes=False, recalcTimestamp=False)
    for tag, entry in font.reader.tables.items():
        table = font.reader[tag]
        requires_checksum = tag in ("glyf", "loca", "CFF ", "CFF2", "cmap") and not font.flavor
        if requires_checksum and entry.checkSum and calcChecksum(table) != entry.checkSum:
            raise ValueError(f"checksum mismatch in the {tag.strip()} table")
    decompressed = io.BytesIO()
    if font.flavor:
        font.flavor = None
        font.save(decompressed)
    name_table = font.get("name")
    return name_table and (name_table.getDebugName(16) or name_table.getDebugName(1)), decompressed.getvalue()


def _get_bitmap_key(glyph: Glyph) -> tuple[int, tuple[int, ...], bytes]:
    return glyph.top, glyph.ink.shape, glyph.ink.tobytes()


def _rasterize_characters(glyph_cache: GlyphCache) -> dict[str, Glyph]:
    """Rasterize each printable character whose glyph is neither blank nor identical to .notdef."""
    notdef_glyph = glyph_cache.rasterize_glyph(0)
    glyphs = {}
    for code_point in glyph_cache.font.face.unicodes:
        character = chr(min(code_point, 0x10FFFF))
        category = unicodedata.category(character)
        if (category[0] in "CZ" and category != "Co") or _PRESENTATION_FORM.match(character):
            continue
        glyph = glyph_cache[glyph_cache.font.get_nominal_glyph(code_point) or 0]
        if glyph and not (notdef_glyph and _get_bitmap_key(glyph) == _get_bitmap_key(notdef_glyph)):
            glyphs[character] = glyph
    return glyphs


def _find_duplicate_characters(glyphs: dict[str, Glyph]) -> set[str]:
    """Return characters that reuse another character's bitmap: é as e, A as a, or a shared placeholder."""
    groups = defaultdict(set)
    for character, glyph in glyphs.items():
        # Group by script, because Greek and Cyrillic A legitimately share the Latin glyph.
        groups[script(character).replace("Zyyy", "Latn"), _get_bitmap_key(glyph)].add(character)
    duplicates: set[str] = set()
    for group in groups.values():
        if len(group) == 1 or any(group <= homoglyphs for homoglyphs in _HOMOGLYPH_GROUPS):
            continue
        ascii_characters = {character for character in group if character.isascii()}
        distinct_count = len({unicodedata.normalize("NFKC", character) for character in group})
        is_placeholder = distinct_count >= _MIN_PLACEHOLDER_CHARACTERS
        if len(ascii_characters) == 1 and (not is_placeholder or ascii_characters <= set(string.ascii_letters + "-'")):
            duplicates |= group - ascii_characters
        elif ascii_characters or is_placeholder:
            duplicates |= group
        else:  # Đ and Ð may share a glyph, but й and и, or д and Д, may not
            duplicates |= {
                character
                for character in group
                if {character.swapcase(), unicodedata.normalize("NFD", character)[0]} & (group - {character})
            }
    return duplicates


def _measure_letters(letter_glyphs: list[Glyph]) -> tuple[float, float]:
    """Measure `body_height` and `stroke_width` from bitmaps, because the metrics in font tables are often wrong."""
    top = np.quantile([glyph.top for glyph in letter_glyphs], 0.1)
    bottom = np.quantile([glyph.bottom for glyph in letter_glyphs], 0.9)
    area = perimeter = 0.0
    for glyph in letter_glyphs[:100]:
        ink = np.pad(glyph.ink, 1).astype(np.float32)
        area += float(ink.sum())
        perimeter += float(np.hypot(*np.gradient(ink)).sum())
    body_height = max(float(bottom - top) / VALIDATION_EM_SIZE, 0.3)
    return round(body_height, 3), round(2 * area / perimeter / VALIDATION_EM_SIZE, 4)

"""The invisible text of a searchable PDF page. Its font has one empty glyph, so it can encode any Unicode text."""

import io
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from pikepdf import Dictionary, Name, Object, Pdf

from htrkit.core.bidi import split_directional_runs
from htrkit.document.page import TextLine

_FONT_NAME = "HtrkitInvisible"
_UNITS_PER_EM, _ADVANCE, _ASCENT, _DESCENT = 1000, 500, 800, -200
_FONT_SIZE_FRACTION = 0.6  # of the word boxes' height; extractors merge lines whose glyphs overlap
_MAX_GLYPH_ASPECT_RATIO = 2.5  # extractors drop narrower glyphs as overprinted duplicates
_MAX_SNAP_DEGREES = 10  # extractors split slanted words, so a nearly level line's words are set level
# In font sizes. Extractors join words across a narrower gap, and take uneven gaps for column breaks.
_SPACE_WIDTH, _MAX_PADDING = 0.25, 0.4
_MAX_LEVELED_RISE = 1.5  # in font sizes
_CMAP_BLOCK_SIZE = 100  # the format's limit


def format_text_layer(lines: Sequence[TextLine]) -> tuple[str, str]:
    """Return a content stream in the coordinates of `lines`, and the characters that its font /F must encode."""
    characters = "".join(dict.fromkeys(" " + "".join(word.text for line in lines for word in line.words)))
    codes = _assign_codes(characters)
    content = "".join(_format_line(line, codes) for line in lines if line.words)
    return content and f"BT 3 Tr /F 1 Tf\n{content}ET", characters


def _assign_codes(characters: str) -> dict[str, str]:
    return {character: f"{code:04x}" for code, character in enumerate(characters, 1)}


def _format_line(line: TextLine, codes: dict[str, str]) -> str:
    """Set each word in its box, from left to right. The y axis points down."""
    boxes = np.stack([word.polygon for word in line.words])
    downward = (boxes[:, 3] - boxes[:, 0]).sum(0)
    angle = math.degrees(math.atan2(-downward[0], downward[1]))
    angle = snapped if abs(angle - (snapped := 90 * round(angle / 90))) <= _MAX_SNAP_DEGREES else angle
    direction = np.array([math.cos(math.radians(angle)), math.sin(math.radians(angle))])
    upward = np.array([direction[1], -direction[0]])
    widths, heights = np.linalg.norm(boxes[:, [1, 3]] - boxes[:, :1], axis=2).T
    glyph_width = widths.sum() / sum(len(word.text) for word in line.words)
    font_size = max(1.0, min(_FONT_SIZE_FRACTION * float(np.median(heights)), _MAX_GLYPH_ASPECT_RATIO * glyph_width))
    middles = boxes.mean(1) @ upward
    if np.ptp(middles) < _MAX_LEVELED_RISE * font_size:  # extractors start a new line where the baseline changes
        middles[:] = middles.mean()
    order = np.argsort(boxes.mean(1) @ direction, kind="stable")
    lefts, rights = (boxes[order][:, corners].mean(1) @ direction for corners in ([0, 3], [1, 2]))
    gaps, max_trims = lefts[1:] - rights[:-1], (rights - lefts) / 3
    trims = ((_SPACE_WIDTH * font_size - gaps) / 2).clip(min=-_MAX_PADDING * font_size)
    rights[:-1] -= np.minimum(trims, max_trims[:-1])
    lefts[1:] += np.minimum(trims, max_trims[1:])

    def format_text(text: str, left: float, right: float, middle: float) -> str:
        origin = direction * left + upward * (middle - font_size * (_ASCENT + _DESCENT) / 2 / _UNITS_PER_EM)
        x_scale = max(right - left, 0.5) * _UNITS_PER_EM / _ADVANCE / len(text)
        matrix = " ".join(f"{value:.2f}" for value in (*direction * x_scale, *upward * font_size, *origin))
        return f"{matrix} Tm <{''.join(map(codes.__getitem__, text))}> Tj\n"

    operations = []
    for position, index in enumerate(order.tolist()):
        if position:
            operations.append(format_text(" ", rights[position - 1], lefts[position], middles[index]))
        glyphs = _order_glyphs(line.words[index].text)
        operations.append(format_text(glyphs, lefts[position], rights[position], middles[index]))
    return "".join(operations)


def _order_glyphs(word: str) -> str:
    """Extractors reverse each right-to-left run character by character, without mirroring."""
    return "".join(word[run.span][:: -1 if run.is_right_to_left else 1] for run in split_directional_runs(word))


def create_font_descriptor(pdf: Pdf) -> Object:
    descriptor = Dictionary(
        Type=Name.FontDescriptor,
        FontName=Name(f"/{_FONT_NAME}"),
        Flags=5,  # fixed pitch, symbolic
        FontBBox=[0, _DESCENT, _ADVANCE, _ASCENT],
        ItalicAngle=0,
        Ascent=_ASCENT,
        Descent=_DESCENT,
        CapHeight=_ASCENT,
        StemV=80,
        FontFile2=pdf.make_stream(_build_font_file(), Length1=len(_build_font_file())),
    )
    return pdf.make_indirect(descriptor)


def create_font(pdf: Pdf, descriptor: Object, characters: str) -> Object:
    codes = _assign_codes(characters)
    descendant = Dictionary(
        Type=Name.Font,
        Subtype=Name.CIDFontType2,
        BaseFont=descriptor.FontName,
        CIDSystemInfo=Dictionary(Registry="Adobe", Ordering="Identity", Supplement=0),
        FontDescriptor=descriptor,
        DW=_ADVANCE,
        CIDToGIDMap=pdf.make_stream(b"\0\1" * (len(codes) + 1)),
    )
    font = Dictionary(
        Type=Name.Font,
        Subtype=Name.Type0,
        BaseFont=descriptor.FontName,
        Encoding=Name("/Identity-H"),
        DescendantFonts=[pdf.make_indirect(descendant)],
        ToUnicode=pdf.make_stream(_format_unicode_cmap(codes).encode()),
    )
    return pdf.make_indirect(font)


def _format_unicode_cmap(codes: dict[str, str]) -> str:
    rows = [f"<{code}> <{character.encode('utf-16-be', 'replace').hex()}>\n" for character, code in codes.items()]
    blocks = (rows[start : start + _CMAP_BLOCK_SIZE] for start in range(0, len(rows), _CMAP_BLOCK_SIZE))
    return (
        "/CIDInit /ProcSet findresource begin 12 dict begin begincmap\n"
        "/CIDSystemInfo << /Registry (Adobe) /Ordering (UCS) /Supplement 0 >> def\n"
        "/CMapName /Adobe-Identity-UCS def /CMapType 2 def\n"
        "1 begincodespacerange <0000> <ffff> endcodespacerange\n"
        + "".join(f"{len(block)} beginbfchar\n{''.join(block)}endbfchar\n" for block in blocks)
        + "endcmap CMapName currentdict /CMap defineresource pop end end"
    )


@cache
def _build_font_file() -> bytes:
    """Return a TrueType font whose glyph 1 covers no area but spans the em box, from which viewers size a selection."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, _DESCENT))
    pen.lineTo((_ADVANCE, _ASCENT))
    pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "invisible": pen.glyph()}
    builder = FontBuilder(_UNITS_PER_EM)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({})
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (_ADVANCE, 0)))
    builder.setupHorizontalHeader(ascent=_ASCENT, descent=_DESCENT)
    builder.setupNameTable({"familyName": _FONT_NAME, "styleName": "Regular", "psName": _FONT_NAME})
    builder.setupPost()
    builder.save(buffer := io.BytesIO())
    return buffer.getvalue()

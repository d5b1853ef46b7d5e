"""The proofreading page: one HTML file without scripts or external resources, with each line's image above its text."""

import base64
import io
import unicodedata
from collections.abc import Sequence
from html import escape
from itertools import chain, groupby
from pathlib import Path

from PIL import Image

from htrkit.core.array_types import Pixels
from htrkit.core.bidi import is_right_to_left
from htrkit.core.console import escape_control_characters
from htrkit.document.line_group import LineGroup
from htrkit.document.page import TextLine, Word
from htrkit.writers.fragments import StoredFragment, write_strings

_DOUBT_THRESHOLD = 0.7  # a character below this confidence is marked
_JPEG_QUALITY = 60
_HEADER = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,"><title>Proofreading</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem; color: #222; }
h2 { border-bottom: 2px solid #222; margin: 2.5rem 0 0; } h3, small { color: #555; font: .85rem system-ui; }
h3 { border-top: 1px solid #ccc; padding-top: .4rem; } h2 + h3 { border: 0; }
section { content-visibility: auto; contain-intrinsic-size: auto 3000px; }
.line { display: grid; grid-template-columns: 3rem minmax(0, 1fr); margin: 1rem 0; break-inside: avoid; }
.line div { width: fit-content; max-width: 100%; } .line img { display: block; max-width: 100%; height: auto; }
.line p { font: 1.5rem/1.35 Georgia, serif; margin: .1rem 0 0; min-height: 1em; overflow-wrap: anywhere; }
.existing p { color: #14532d; } mark { background: #ffe08a; border-bottom: 2px solid #b45309; color: inherit; }
#filter:checked ~ section .line:not(.doubtful) { display: none; }
</style>
<h1>Proofreading</h1>
"""
_LEGEND = """<p>The model is unsure of the <mark>marked</mark> characters; others can be wrong too. Beside each line are
its number on the page and its confidence. Green lines marked ✓ were already transcribed.</p>
<input type="checkbox" id="filter"> <label for="filter">Show only the lines with marked characters</label>
"""


def format_fragment(group: LineGroup) -> str:
    rows = (
        _format_line(line, line_id, index + 1 if group.page else None, group.images.get(index))
        for index, (line, line_id) in enumerate(zip(group.lines, group.ids, strict=True))
    )
    if not group.page:
        return f"<section>\n{''.join(rows)}</section>\n"
    parts = [f"<section><h2>{_escape(group.page.name)}</h2>\n"]
    for region in group.page.regions:
        parts += [f"<h3>{_escape(region.type or 'Region')}</h3>\n", *(next(rows) for _ in region.lines)]
    return "".join(parts) + ("" if group.lines else "<p>No lines.</p>") + "</section>\n"


def assemble(fragments: Sequence[StoredFragment], path: Path, note: str) -> None:
    texts = (fragment.read_text() for fragment in fragments)
    write_strings(path, chain([_HEADER, f"<p>{_escape(note)}</p>\n", _LEGEND], texts, ["</html>\n"]))


def _format_line(line: TextLine, line_id: str, number: int | None, image: Pixels | None) -> str:
    text = " ".join(map(format_word, line.words)) if line.words else _escape(line.text or "")
    if line.confidence is None:
        status, rating = ("existing", "✓") if line.text else ("doubtful", "")
    else:
        has_character_confidences = any(word.character_confidences for word in line.words)
        is_doubtful = "<mark" in text if has_character_confidences else line.confidence < _DOUBT_THRESHOLD
        status, rating = "doubtful" * is_doubtful, f"{line.confidence:.0%}"
    direction = "rtl" if is_right_to_left(line.text or "") else "ltr"
    caption = "" if number else f"<small>{_escape(line_id)}</small>"
    return (
        f'<div class="line {status}"><small title="{_escape(line_id)}">{number or ""}<br>{rating}</small>'
        f'<div>{caption}{_format_image(image)}<p dir="{direction}" lang="">{text}</p></div></div>\n'
    )


def format_word(word: Word) -> str:
    flags = [confidence < _DOUBT_THRESHOLD for confidence in word.character_confidences] or [False] * len(word.text)
    clusters: list[tuple[str, bool]] = []  # markup between a letter and its combining mark would detach the mark
    for character, is_doubtful in zip(word.text, flags, strict=True):
        base, is_base_doubtful = clusters.pop() if clusters and unicodedata.combining(character) else ("", False)
        clusters.append((base + character, is_doubtful or is_base_doubtful))
    return "".join(
        ("<mark>{}</mark>" if is_doubtful else "{}").format(_escape("".join(text for text, _ in run)))
        for is_doubtful, run in groupby(clusters, lambda cluster: cluster[1])
    )


def _format_image(image: Pixels | None) -> str:
    if image is None:
        return "<small>The image of this line cannot be read.</small>"
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, optimize=True)
    source = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img alt="" width="{image.shape[1]}" height="{image.shape[0]}" src="{source}">'


def _escape(text: str) -> str:
    return escape(escape_control_characters(text))

"""Draw captions with HarfBuzz. Pillow's layout has no font fallback, and needs a system library for Arabic."""

from functools import cache
from importlib.resources import files
from itertools import groupby
from pathlib import Path

from PIL import Image

from htrkit.core.bidi import split_directional_runs
from htrkit.imaging.rasterizer import SUBPIXELS_PER_PIXEL, GlyphCache, open_face

_EM_SIZE = 15  # pixels
_MAX_CAPTION_LENGTH = 1000  # characters; more than the widest contact sheet can show


def draw_caption(image: Image.Image, caption: str, left: float, baseline: int) -> None:
    """Draw one line in black on a grayscale `image`. In "label: text", the label is always on the left."""
    for text in caption[:_MAX_CAPTION_LENGTH].partition(": "):
        for glyph_cache, span, is_right_to_left in _split_font_runs(text):
            buffer = glyph_cache.shape_run(text, span, is_right_to_left)
            for info, position in zip(buffer.glyph_infos, buffer.glyph_positions, strict=True):
                if glyph := glyph_cache[info.codepoint] if info.codepoint else glyph_cache.rasterize_glyph(0):
                    x = round(left + position.x_offset / SUBPIXELS_PER_PIXEL) + glyph.left
                    y = round(baseline - position.y_offset / SUBPIXELS_PER_PIXEL) + glyph.top
                    image.paste(0, (x, y), Image.fromarray(glyph.ink.T))
                left += position.x_advance / SUBPIXELS_PER_PIXEL


def _split_font_runs(text: str) -> list[tuple[GlyphCache, slice, bool]]:
    """Return the font, span and direction of each run of `text`, from left to right."""
    glyph_caches, font_runs = _load_caption_fonts(), []

    def find_font_index(cluster: slice) -> int:
        has_cluster = [all(map(cache.font.get_nominal_glyph, map(ord, text[cluster]))) for cache in glyph_caches]
        return has_cluster.index(True) if any(has_cluster) else 0

    for run in split_directional_runs(text):
        groups = [(index, list(clusters)) for index, clusters in groupby(run.clusters, find_font_index)]
        for index, clusters in groups[::-1] if run.is_right_to_left else groups:
            font_runs.append((glyph_caches[index], slice(clusters[0].start, clusters[-1].stop), run.is_right_to_left))
    return font_runs


@cache
def _load_caption_fonts() -> list[GlyphCache]:
    """Return Noto Sans, then matplotlib's DejaVu Sans, which adds Hebrew and Arabic."""
    paths = [
        next(Path(str(files("fontpkg_noto_sans"))).rglob("NotoSans[[]*.ttf")),
        files("matplotlib") / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf",
    ]
    return [GlyphCache(open_face(str(path), ""), _EM_SIZE) for path in paths]

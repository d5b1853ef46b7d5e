"""Shape text with HarfBuzz, and rasterize and cache its glyphs.

Bitmaps hold ink coverage (0 is background) and are transposed to [width, height], the layout of a line in a shard.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import uharfbuzz as hb

from htrkit.core.array_types import Pixels
from htrkit.core.bidi import has_right_to_left, split_directional_runs

SUBPIXELS_PER_PIXEL = 64  # HarfBuzz positions are integers

_MAX_GLYPH_EXTENT_EMS = 6


class Glyph(NamedTuple):
    ink: Pixels
    left: int  # offset from the glyph origin to the bitmap's first column
    top: int  # offset from the baseline to the bitmap's first row, positive downward

    @property
    def bottom(self) -> int:
        return self.top + self.ink.shape[1]


@lru_cache(maxsize=64)
def open_face(path: str, digest: str) -> hb.Face:
    """Open the font at `path`. `digest` is only part of the cache key, so that a modified file is reloaded."""
    return hb.Face(hb.Blob.from_file_path(path))


class GlyphCache(dict[int, Glyph | None]):
    """Maps glyph ID to bitmap for one face, size and style. Blank and oversized glyphs map to None."""

    def __init__(
        self,
        face: hb.Face,
        em_size: float,
        axes: Mapping[str, float] | None = None,
        slant: float = 0.0,
        horizontal_scale: float = 1.0,
        extra_stroke_width: float = 0.0,
    ) -> None:
        """`em_size` and `extra_stroke_width` are in pixels; `slant` is the tangent of the shear angle."""
        self.em_size = em_size
        self.font = hb.Font(face)
        self.font.scale = (
            round(em_size * horizontal_scale * SUBPIXELS_PER_PIXEL),
            round(em_size * SUBPIXELS_PER_PIXEL),
        )
        self.font.set_variations(dict(axes or {}))
        self.font.synthetic_bold = (extra_stroke_width / em_size, extra_stroke_width / em_size, True)
        self._transform = (0, 1 / SUBPIXELS_PER_PIXEL, -1 / SUBPIXELS_PER_PIXEL, slant / SUBPIXELS_PER_PIXEL, 0, 0)
        self._rasterizer = hb.RasterDraw()
        self[0] = None  # .notdef, the glyph of unmapped characters

    def __missing__(self, glyph_id: int) -> Glyph | None:
        self[glyph_id] = glyph = self.rasterize_glyph(glyph_id)
        return glyph

    def rasterize_glyph(self, glyph_id: int) -> Glyph | None:
        """Rasterize `glyph_id`, bypassing the cache."""
        extents = self.font.get_glyph_extents(glyph_id)
        if extents is None or max(map(abs, extents)) > _MAX_GLYPH_EXTENT_EMS * self.em_size * SUBPIXELS_PER_PIXEL:
            return None
        self._rasterizer.transform = self._transform
        self._rasterizer.draw_glyph(self.font, glyph_id)
        image = self._rasterizer.render()
        bounds, buffer = image.extents, image.buffer
        if not buffer.strip(b"\0"):
            return None
        ink = np.frombuffer(buffer, np.uint8).reshape(bounds.height, bounds.stride)[:, : bounds.width]
        return Glyph(ink, bounds.y_origin, bounds.x_origin)

    def shape_line(
        self, text: str, language: str = "", features: Mapping[str, bool] | None = None
    ) -> tuple[list[hb.GlyphInfo], list[hb.GlyphPosition]]:
        """Return the glyphs from left to right. A glyph's cluster is the index of its first character in `text`."""
        if not has_right_to_left(text):
            buffer = self.shape_run(text, slice(0, len(text)), False, language, features)
            return buffer.glyph_infos, buffer.glyph_positions or []
        runs = split_directional_runs(text)
        buffers = [self.shape_run(text, run.span, run.is_right_to_left, language, features) for run in runs]
        glyph_infos = [info for buffer in buffers for info in buffer.glyph_infos]
        return glyph_infos, [position for buffer in buffers for position in buffer.glyph_positions]

    def shape_run(
        self,
        text: str,
        span: slice,
        is_right_to_left: bool,
        language: str = "",
        features: Mapping[str, bool] | None = None,
    ) -> hb.Buffer:
        """Shape `text[span]`, which has one direction."""
        buffer = hb.Buffer()
        buffer.add_str(text, span.start, span.stop - span.start)
        buffer.direction = "rtl" if is_right_to_left else "ltr"
        buffer.flags = hb.BufferFlags.DO_NOT_INSERT_DOTTED_CIRCLE
        buffer.cluster_level = hb.BufferClusterLevel.MONOTONE_CHARACTERS
        buffer.language = language or "und"  # if unset, HarfBuzz would use the system locale
        buffer.guess_segment_properties()
        hb.shape(self.font, buffer, features)
        return buffer

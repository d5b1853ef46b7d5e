"""Render a line in a random handwriting style: lay out cached glyphs, then apply one elastic warp to the line."""

import math
from dataclasses import dataclass
from functools import cache
from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

from htrkit.core.array_types import Pixels
from htrkit.core.errors import UserError
from htrkit.imaging.constants import HEIGHT, MAX_WIDTH
from htrkit.imaging.rasterizer import SUBPIXELS_PER_PIXEL, GlyphCache
from htrkit.synthesis.font_validation import Font

_MAX_INK_WIDTH = 0.8 * MAX_WIDTH  # the output line may be slightly wider than the laid-out ink
_GRID_SPACING = 10  # columns between control points of the warp
_MAX_CONTROL_POINTS = 2 * MAX_WIDTH // _GRID_SPACING
_COORDINATES = np.arange(_MAX_CONTROL_POINTS, dtype=np.float32)
_CANVAS_PADDING = 10  # pixels; exceeds the maximum displacement of the warp
_HORIZONTAL_WARP_RATIO = 2.5  # maximum horizontal displacement divided by maximum vertical displacement
_NO_SUBSTITUTIONS = dict.fromkeys(["calt", "ccmp", "clig", "liga", "locl", "rclt", "rlig", "rvrn"], False)

GlyphLayout = list[tuple[Pixels, int, int, int, int]]  # bitmap, left, right, top, bottom


@dataclass(frozen=True)
class HandwritingStyle:
    """Rendering parameters that are constant across lines. Lengths are in pixels."""

    font: Font
    glyph_cache: GlyphCache
    word_spacing: float
    baseline_jitter: float  # maximum random vertical offset added per word
    warp_amplitude: float  # maximum vertical displacement
    ink_gain: float  # intensity multiplier: at 1 the pressure variation is unclipped; above 1.6 strokes saturate

    def render_line(self, text: str, language: str, random: Random) -> Pixels:
        """Return an image of shape [HEIGHT, width] with background 255. `text` must be within the font's charset."""
        # A ligature or alternate glyph can be blank even if each of its letters passed validation.
        for features in (None, _NO_SUBSTITUTIONS):
            if layout := self._lay_out_glyphs(text, language, features, random):
                if layout[-1][1] > _MAX_INK_WIDTH:
                    raise UserError(f"{text[:40]!r}…: too long for one line; split it")
                return self._warp_layout(layout, random).T
        raise UserError(f"{self.font.path}: cannot render every character of {text!r}; exclude this font")

    def _lay_out_glyphs(
        self, text: str, language: str, features: dict[str, bool] | None, random: Random
    ) -> GlyphLayout:
        """Return the position of each glyph, or an empty list if any non-space character would be blank."""
        glyph_cache, uniform = self.glyph_cache, random.uniform
        glyph_infos, glyph_positions = glyph_cache.shape_line(text, language, features)
        slope = random.triangular(-1, 1) * min(0.04, 0.8 / len(text))
        layout: GlyphLayout = []
        x = baseline = 0.0
        for info, position in zip(glyph_infos, glyph_positions, strict=True):
            glyph = glyph_cache[info.codepoint]
            if glyph is not None:
                ink, left, top = glyph
                width, height = ink.shape
                left += round(x + position.x_offset / SUBPIXELS_PER_PIXEL)
                top += round(baseline + slope * x - position.y_offset / SUBPIXELS_PER_PIXEL)
                layout.append((ink, left, left + width, top, top + height))
            elif text[info.cluster] == " ":
                x += self.word_spacing * uniform(0.8, 1.35)
                baseline = 0.5 * baseline + uniform(-self.baseline_jitter, self.baseline_jitter)
                continue
            elif not info.codepoint or not any(
                other.cluster == info.cluster and glyph_cache[other.codepoint] for other in glyph_infos
            ):
                return []
            x += position.x_advance / SUBPIXELS_PER_PIXEL
        return layout

    def _warp_layout(self, layout: GlyphLayout, random: Random) -> Pixels:
        """Scale and warp `layout` to [width, HEIGHT]. Margins exceed the maximum displacement, so no ink is clipped."""
        _, lefts, rights, tops, bottoms = zip(*layout, strict=True)
        left, top = min(lefts), min(tops)
        ink_width, ink_height = max(rights) - left, max(bottoms) - top
        min_margin = self.warp_amplitude + 1
        # Canvas pixels per output pixel. The lower bound limits upscaling of text without ascenders or descenders.
        scale = max((ink_height + 2 * min_margin) / (HEIGHT - 1 - random.triangular(0, 12, 0)), 0.9)
        top_margin = min_margin + random.random() * (scale * (HEIGHT - 1) - ink_height - 2 * min_margin)
        left_margin, right_margin = (
            _HORIZONTAL_WARP_RATIO * min_margin + scale * random.uniform(1, 10) for _ in range(2)
        )
        width = math.ceil((left_margin + ink_width + right_margin) / scale)

        # `cv2.remap` is much faster when it never reads outside the canvas.
        canvas = _composite_glyphs(
            layout,
            (round(scale * width) + 2 * _CANVAS_PADDING, round(scale * HEIGHT) + 2 * _CANVAS_PADDING),
            round(left_margin) + _CANVAS_PADDING - left,
            round(top_margin) + _CANVAS_PADDING - top,
        )
        if scale > 1.7:  # antialiasing: downsampling could otherwise skip a thin stroke
            cv2.blur(canvas, (round(scale), round(scale)), canvas)

        displacement_field, pressure_field = _generate_noise_fields()
        point_count, canvas_spacing = width // _GRID_SPACING + 3, _GRID_SPACING * scale
        offset = random.randrange(len(displacement_field) - point_count)
        grid = displacement_field[offset : offset + point_count] * self.warp_amplitude
        grid[:, :, 0] += _COORDINATES[:HEIGHT] * scale + _CANVAS_PADDING
        grid[:, :, 1] += _COORDINATES[:point_count, None] * canvas_spacing + (_CANVAS_PADDING - canvas_spacing / 2)
        # `cv2.resize` replicates the border control points, so the first and last grid cells are cropped.
        coordinate_map = cv2.resize(grid, (HEIGHT, point_count * _GRID_SPACING))[_GRID_SPACING : _GRID_SPACING + width]
        line = cv2.remap(canvas, coordinate_map, None, cv2.INTER_LINEAR)

        offset = random.randrange(len(pressure_field) - width)
        cv2.multiply(line, pressure_field[offset : offset + width], line, self.ink_gain / 255)
        return np.invert(line, out=line)


def sample_style(font: Font, random: Random) -> HandwritingStyle:
    """Sample a handwriting style for `font`. The order of the random draws determines the rendered pixels."""
    em_size = random.uniform(40, 58) / font.body_height
    stroke_width = font.stroke_width * em_size
    # Approach a sampled stroke width, clamped so that thin strokes do not vanish and counters do not fill.
    extra_stroke_width = min(max(random.triangular(1.2, 4.6, 2.0) - stroke_width, -0.3 * stroke_width), 0.7)
    glyph_cache = GlyphCache(
        font.load_face(),
        em_size,
        axes={tag: random.uniform(low, high) for tag, low, high in font.axes},
        slant=random.triangular(-0.25, 0.4, 0.0),
        horizontal_scale=random.triangular(0.8, 1.3, 1.0),
        extra_stroke_width=extra_stroke_width,
    )
    return HandwritingStyle(
        font,
        glyph_cache,
        word_spacing=random.triangular(13, 32, 16),
        baseline_jitter=random.uniform(0.3, 2.5),
        warp_amplitude=random.uniform(1.4, 3.0),
        ink_gain=random.uniform(1.0, 1.7),
    )


def _composite_glyphs(layout: GlyphLayout, canvas_shape: tuple[int, int], x_offset: int, y_offset: int) -> Pixels:
    """Composite `layout` on a canvas of `canvas_shape`, with the layout origin at (`x_offset`, `y_offset`)."""
    # Adjacent glyphs overlap but every second glyph rarely does, so with two layers most are copied, not added.
    layers = [np.zeros(canvas_shape, np.uint8), np.zeros(canvas_shape, np.uint8)]
    right_edges = [-x_offset, -x_offset]
    for ink, left, right, top, bottom in layout:
        layer_index = right_edges[1] < right_edges[0]
        layer = layers[layer_index]
        region = slice(left + x_offset, right + x_offset), slice(top + y_offset, bottom + y_offset)
        layer[region] = ink if left >= right_edges[layer_index] else cv2.add(layer[region], ink)
        if right > right_edges[layer_index]:
            right_edges[layer_index] = right
    cv2.add(layers[0], layers[1], layers[0])
    return layers[0]


@cache
def _generate_noise_fields() -> tuple[NDArray[np.float32], Pixels]:
    """Return smooth noise that each line slices: displacement [control points, HEIGHT, 2], pressure [width, HEIGHT]."""
    random = np.random.default_rng(0)

    def sample_noise(length: int, horizontal_spacing: int, vertical_sample_count: int) -> NDArray[np.float32]:
        coarse_grid = random.uniform(-1, 1, (length // horizontal_spacing, vertical_sample_count)).astype(np.float32)
        return cv2.resize(coarse_grid, (HEIGHT, length), interpolation=cv2.INTER_CUBIC).clip(-1, 1)

    vertical = 0.5 * sample_noise(_MAX_CONTROL_POINTS, 2, 4) + 0.5 * sample_noise(_MAX_CONTROL_POINTS, 5, 2)
    horizontal = _HORIZONTAL_WARP_RATIO * (
        0.3 * sample_noise(_MAX_CONTROL_POINTS, 1, 4) + 0.7 * sample_noise(_MAX_CONTROL_POINTS, 4, 2)
    )
    pressure = 205 + 30 * sample_noise(2 * MAX_WIDTH, 60, 2) + 20 * sample_noise(2 * MAX_WIDTH, 9, 6)
    return np.stack([vertical, horizontal], axis=-1), pressure.astype(np.uint8)

"""Verify from glyph shapes that a font maps a–z, A–Z and 0–9 to those characters.

The character map is insufficient: symbol fonts and capitals-only fonts also map every letter. Each glyph is
therefore compared with reference glyphs from the starter fonts, which include print and cursive styles.
"""

import unicodedata
from collections.abc import Mapping
from functools import cache
from string import ascii_lowercase, ascii_uppercase, digits

import cv2
import numpy as np
from numpy.typing import NDArray

from htrkit.imaging.rasterizer import SUBPIXELS_PER_PIXEL, Glyph, GlyphCache, open_face
from htrkit.synthesis.font_lists import list_starter_font_files

VALIDATION_EM_SIZE = 48  # pixels

GlyphsByCharacter = Mapping[str, Glyph]
Similarities = dict[str, dict[str, float]]  # mapped character -> reference character -> cosine similarity

_REFERENCE_CHARACTERS = ascii_lowercase + ascii_uppercase + digits
_CASE_DISTINCT_LETTERS = "abdeghnqrt"  # the lowercase and uppercase forms differ in shape, not only in size
_PATCH_SIZE, _CELLS_PER_SIDE, _ORIENTATION_BINS = 24, 6, 8
# Thresholds for `_compute_confusion`, where chance level is 0.5. In lowercase, typical handwriting scores below 0.1,
# 16th-century secretary script 0.17, and Greek glyphs mapped to Latin code points 0.3. Uppercase varies more.
_MAX_CONFUSION = {ascii_lowercase: 0.24, ascii_uppercase: 0.32, digits: 0.22}


def find_rejection_reason(glyph_cache: GlyphCache, glyphs: GlyphsByCharacter) -> str | None:
    """Return the reason that the whole font is unusable, or None."""
    if glyph_cache[glyph_cache.font.get_nominal_glyph(ord(" ")) or 0] or _has_guide_lines(glyph_cache, glyphs):
        return "renders guide lines or other ink between letters"
    if _is_dotted(glyph_cache):
        return "renders letters as dots or dashes"
    similarities = _compute_similarities(glyphs, ascii_lowercase)
    if _compute_confusion(similarities, ascii_lowercase) > _MAX_CONFUSION[ascii_lowercase]:
        return "renders symbols or illegible shapes instead of letters"
    if _is_case_swapped(similarities):
        return "has capitals only: lowercase letters would be rendered as uppercase"
    return None


def find_mismapped_characters(glyphs: GlyphsByCharacter) -> set[str]:
    """Return all uppercase letters (including accented ones) or all digits if that class maps to other shapes."""
    mismapped: set[str] = set()
    for alphabet in (ascii_uppercase, digits):
        similarities = _compute_similarities(glyphs, alphabet)
        if _compute_confusion(similarities, alphabet) > _MAX_CONFUSION[alphabet] or _is_case_swapped(similarities):
            mismapped |= {character for character in glyphs if unicodedata.normalize("NFD", character)[0] in alphabet}
    return mismapped


def _has_guide_lines(glyph_cache: GlyphCache, glyphs: GlyphsByCharacter) -> bool:
    """Return whether several letters share a pixel row in which ink spans the full advance width."""
    font = glyph_cache.font
    full_rows = []
    for letter in glyphs.keys() & set("cilnovx"):
        advance = font.get_glyph_h_advance(font.get_nominal_glyph(ord(letter))) / SUBPIXELS_PER_PIXEL
        ink_counts = np.count_nonzero(glyphs[letter].ink > 16, axis=0)
        full_rows.append(set(np.flatnonzero(ink_counts >= advance) + glyphs[letter].top))
    return len(full_rows) > 4 and bool(set.intersection(*full_rows))


def _is_dotted(glyph_cache: GlyphCache) -> bool:
    """Return whether single-stroke letters consist of several connected components."""
    enlarged_cache = GlyphCache(glyph_cache.font.face, 4 * VALIDATION_EM_SIZE)  # keeps adjacent dots separate
    component_counts = []
    for letter in "celosv":
        if glyph := enlarged_cache[enlarged_cache.font.get_nominal_glyph(ord(letter)) or 0]:
            areas = cv2.connectedComponentsWithStats((glyph.ink > 32).astype(np.uint8))[2][1:, cv2.CC_STAT_AREA]
            component_counts.append(areas.sum() / areas.max() if len(areas) else 1)  # area-weighted, to ignore noise
    return bool(component_counts and np.median(component_counts) > 3)


def _compute_confusion(similarities: Similarities, alphabet: str) -> float:
    """Return the mean fraction of `alphabet` that is more similar to a glyph than the glyph's mapped character is."""
    is_misranked = [
        scores[other] > scores[character]
        for character, scores in similarities.items()
        for other in alphabet
        if other != character
    ]
    return sum(is_misranked) / max(len(is_misranked), 1)


def _is_case_swapped(similarities: Similarities) -> bool:
    votes = [
        scores[character.swapcase()] > scores[character]
        for character, scores in similarities.items()
        if character.lower() in _CASE_DISTINCT_LETTERS
    ]
    return sum(votes) > 0.55 * len(votes)


def _compute_descriptor(glyph: Glyph) -> NDArray[np.float32]:
    """Return a unit-norm histogram of oriented gradients, invariant to the glyph's scale, slant and position."""
    ink = cv2.GaussianBlur(np.pad(glyph.ink, 2).astype(np.float32), (0, 0), 0.8)
    moments = cv2.moments(ink)  # the bitmap is transposed: x is vertical and y is horizontal
    slant = float(np.clip(moments["mu11"] / moments["mu20"], -1, 1))
    vertical_std = np.sqrt(moments["mu20"] / moments["m00"])
    horizontal_std = np.sqrt(
        (moments["mu02"] - 2 * slant * moments["mu11"] + slant**2 * moments["mu20"]) / moments["m00"]
    )
    linear_map = (
        np.array([[vertical_std, 0], [slant * vertical_std, max(horizontal_std, 0.4 * vertical_std)]])
        * 4.4
        / _PATCH_SIZE
    )
    centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    translation = centroid - linear_map.sum(1) * (_PATCH_SIZE - 1) / 2
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(ink, np.column_stack([linear_map, translation]), (_PATCH_SIZE, _PATCH_SIZE), flags=flags)
    angles = np.arange(_ORIENTATION_BINS) * 2 * np.pi / _ORIENTATION_BINS
    responses = np.stack(np.gradient(patch), -1) @ np.array([np.cos(angles), np.sin(angles)], np.float32)
    responses = np.maximum(responses - 0.7 * responses.max(-1, keepdims=True), 0)
    pooled_responses = cv2.resize(cv2.GaussianBlur(responses, (0, 0), 1.8), (_CELLS_PER_SIDE, _CELLS_PER_SIDE))
    descriptor = np.sqrt(pooled_responses).ravel()
    descriptor -= descriptor.mean()
    return descriptor / (np.linalg.norm(descriptor) + 1e-9)


@cache
def _compute_reference_descriptors() -> NDArray[np.float32]:
    """Return descriptors of shape [reference characters, starter fonts, features]."""
    glyph_caches = [GlyphCache(open_face(str(path), ""), VALIDATION_EM_SIZE) for path in list_starter_font_files()]
    rows = [
        [glyph_cache[glyph_cache.font.get_nominal_glyph(ord(character))] for glyph_cache in glyph_caches]
        for character in _REFERENCE_CHARACTERS
    ]
    return np.array([[_compute_descriptor(glyph) for glyph in row if glyph] for row in rows])


def _compute_similarities(glyphs: GlyphsByCharacter, alphabet: str) -> Similarities:
    """Score each glyph of `alphabet` against each reference character, averaging the two nearest starter fonts."""
    similarities = {}
    for character in alphabet:
        if character in glyphs:
            scores = np.sort(_compute_reference_descriptors() @ _compute_descriptor(glyphs[character]))[:, -2:].mean(1)
            similarities[character] = dict(zip(_REFERENCE_CHARACTERS, scores.tolist(), strict=True))
    return similarities

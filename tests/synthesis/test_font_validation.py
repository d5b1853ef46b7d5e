import string
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from fontTools.pens.ttGlyphPen import TTGlyphPen

from htrkit.core.errors import SkippedItem
from htrkit.synthesis.font_lists import list_starter_font_files
from htrkit.synthesis.font_validation import load_cached_validation, validate_font
from htrkit.synthesis.fonts import compute_family_weights, load_fonts


def replace_glyph(font, glyph_name, polygons, base_glyph=None, scale=1.0):
    """Replace the glyph `glyph_name` with `polygons` plus a copy of `base_glyph` scaled by `scale`."""
    pen = TTGlyphPen(font.getGlyphSet())
    if base_glyph:
        points, contour_ends, _ = font["glyf"][base_glyph].getCoordinates(font["glyf"])
        polygons = [*polygons, *np.split(np.array(points) * scale, np.array(contour_ends[:-1], int) + 1)]
    for polygon in polygons:
        pen.moveTo(tuple(polygon[0]))
        for point in polygon[1:]:
            pen.lineTo(tuple(point))
        pen.closePath()
    font["glyf"][glyph_name] = pen.glyph()


def make_rectangle(x, y, width, height):
    return [(x, y), (x, y + height), (x + width, y + height), (x + width, y)]


def convert_to_small_capitals(font, cmap):
    for letter in string.ascii_lowercase:
        replace_glyph(font, cmap[letter], [], base_glyph=cmap[letter.upper()], scale=0.75)


def make_glyph_randomizer(characters):
    def modify_font(font, cmap):
        random = np.random.default_rng(0)
        for character in characters:
            replace_glyph(font, cmap[character], [random.integers(0, 600, (7, 2)).tolist()])

    return modify_font


def rotate_character_map(font, cmap):
    letters = string.ascii_lowercase
    cmap.update({letter: cmap[other] for letter, other in zip(letters, letters[7:] + letters[:7], strict=True)})


def add_guide_lines(font, cmap):
    for glyph_name in map(cmap.get, string.ascii_lowercase):
        replace_glyph(
            font, glyph_name, [make_rectangle(0, -20, font["hmtx"][glyph_name][0], 15)], base_glyph=glyph_name
        )


def convert_to_dots(font, cmap):
    for glyph_name in map(cmap.get, string.ascii_lowercase):
        points = font["glyf"][glyph_name].getCoordinates(font["glyf"])[0]
        replace_glyph(
            font,
            glyph_name,
            [make_rectangle(x, y, 40, 40) for x, y in {(x // 80 * 80, y // 80 * 80) for x, y in points}],
        )


@pytest.mark.parametrize(
    ("modify_font", "expected_reason"),
    [
        (convert_to_small_capitals, "capitals only"),
        (lambda _, cmap: cmap.update({c: cmap[c.upper()] for c in string.ascii_lowercase}), "capitals only"),
        (make_glyph_randomizer(string.ascii_letters), "symbols"),
        (rotate_character_map, "symbols"),
        (add_guide_lines, "guide lines"),
        (convert_to_dots, "dots"),
    ],
)
def test_font_is_rejected_by_glyph_shape_regardless_of_its_name(write_modified_font, modify_font, expected_reason):
    assert expected_reason in validate_font(write_modified_font(modify_font)).reason


@pytest.mark.parametrize(
    ("modify_font", "removed_characters"),
    [
        (lambda font, cmap: replace_glyph(font, cmap["ñ"], []), "ñ"),
        (lambda _, cmap: cmap.pop("ß"), "ß"),
        (lambda _, cmap: cmap.update({"é": cmap["e"], "¿": cmap["?"]}), "é¿"),
        (lambda font, cmap: replace_glyph(font, cmap["ç"], [make_rectangle(0, 0, 30_000, 30_000)]), "ç"),
        (lambda _, cmap: cmap.update(dict.fromkeys("äöüß", cmap["@"])), "äöüß@"),
        (make_glyph_randomizer(string.digits), string.digits),
    ],
)
def test_incorrectly_rendered_character_is_removed_from_the_charset(
    write_modified_font, modify_font, removed_characters
):
    original = validate_font(write_modified_font(lambda *_: None, "original.ttf"))
    assert set(original.charset) - set(validate_font(write_modified_font(modify_font)).charset) == set(
        removed_characters
    )


def test_woff2_font_has_the_charset_and_metrics_of_its_ttf(write_modified_font):
    ttf_font = validate_font(write_modified_font(lambda *_: None))
    woff2_font = validate_font(
        write_modified_font(lambda font, _: setattr(font, "flavor", "woff2"), "compressed.woff2")
    )
    assert "é" in woff2_font.charset
    assert (woff2_font.charset, woff2_font.body_height) == (ttf_font.charset, ttf_font.body_height)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:5000] + bytes(999) + data[5999:]],
)
def test_corrupt_font_is_skipped_with_its_path(write_modified_font, corrupt_bytes):
    path = write_modified_font(lambda *_: None)
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    result = validate_font(path)
    assert result.source == str(path)
    assert "corrupt" in result.reason


def test_random_corruption_raises_no_exception(write_modified_font):
    path = write_modified_font(lambda *_: None)
    original, random, results = path.read_bytes(), Random(0), []
    for _ in range(15):
        offset = random.randrange(400)  # the table directory, and the small tables after it
        path.write_bytes(original[:offset] + random.randbytes(8) + original[offset + 8 :])
        results.append(validate_font(path))
    assert any(isinstance(result, SkippedItem) for result in results)


def test_validation_result_is_cached_until_the_file_changes(write_modified_font):
    path = write_modified_font(lambda *_: None)
    assert load_cached_validation(path) is None
    assert validate_font(path) == load_cached_validation(path)
    write_modified_font(convert_to_small_capitals)
    assert load_cached_validation(path) is None


def test_every_starter_font_is_usable():
    fonts, skipped = load_fonts(list_starter_font_files(), worker_count=1)
    assert not skipped
    assert all(set(string.ascii_letters + string.digits + "éñü") <= set(font.charset) for font in fonts)


def test_superfamily_has_the_total_weight_of_one_family():
    font = validate_font(list_starter_font_files()[0])
    families = ["Mr One", "Mr Two", "Mr Two", *(f"School {country}" for country in range(10))]
    weights = compute_family_weights([replace(font, family=family) for family in families])
    assert weights == [1, 0.5, 0.5, *[0.1] * 10]


def test_real_handwriting_fonts_are_accepted_and_unsuitable_fonts_are_skipped(shared_data_directory):
    fonts, skipped = load_fonts([shared_data_directory / "fonts", shared_data_directory / "fonts-odd"], worker_count=1)
    skipped_names = [item.source.rpartition("/")[2] for item in skipped]
    assert skipped_names == ["AmaticSC-Regular.ttf", "Humor-Sans.ttf", "RedactedScript-Regular.ttf"]
    (incomplete_font,) = (font for font in fonts if font.path.name == "femkeklaver.ttf")
    assert set(incomplete_font.charset) & set("æçñÿßÁÇ¿¡œŒéa") == set("éa")

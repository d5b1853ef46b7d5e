"""Factories for scans with known baselines."""

from importlib.resources import files

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from htrkit.document.geometry import create_box
from tests.page_factories import build_page_xml, write_files

_WORDS = ("the", "harbour", "quietly", "gives", "old", "ships", "a", "mooring", "by", "night", "and", "rain")
_FONT_PATH = str(files("fontpkg_kalam") / "files" / "Kalam-Regular.ttf")
LINE_SPACING = 28


def render_scan(column_count=1, row_count=6, column_width=280, seed=0):
    """Return a grayscale image of handwriting-like text, and its baselines in reading order."""
    rng, font = np.random.default_rng(seed), ImageFont.truetype(_FONT_PATH, 19)
    image = Image.new("L", (column_count * (column_width + 40) + 60, row_count * LINE_SPACING + 110), 215)
    baselines = []
    for column in range(column_count):
        for row in range(row_count):
            text, x, y = "", 50 + column * (column_width + 40), 70 + row * LINE_SPACING
            while font.getlength(longer_text := f"{text} {rng.choice(_WORDS)}".strip()) < column_width:
                text = longer_text
            ImageDraw.Draw(image).text((x, y), text, 50, font, anchor="ls")
            baselines.append(np.array([[x, y], [x + round(font.getlength(text)), y]], np.float32))
    return np.array(image), baselines


def create_line_polygon(baseline):
    return create_box(baseline[0, 0], baseline[0, 1] - 19, baseline[-1, 0], baseline[0, 1] + 8)


def build_scan_xml(xml_format, image_name, image, baselines):
    geometries = [(create_line_polygon(baseline).astype(int), baseline.astype(int)) for baseline in baselines]
    return build_page_xml(xml_format, image_name, [None] * len(baselines), geometries, image.shape[::-1])


def write_annotated_scans(directory, page_count):
    for index in range(page_count):
        image, baselines = render_scan(seed=index)
        xml = build_scan_xml("page", f"p{index}.png", image, baselines)
        write_files(directory, {f"p{index}.png": Image.fromarray(image), f"p{index}.xml": xml})
    return directory

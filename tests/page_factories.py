"""Factories for segmented test pages and image files."""

from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

from tests.factories import render_test_line

PAGE_SIZE = (400, 600)
LINE_TEXTS = ("abcdé", "ddcaba", "cabé")
NAMESPACES = {
    "alto": "http://www.loc.gov/standards/alto/ns-v4#",
    "page": "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15",
}


def render_page_image(texts=LINE_TEXTS):
    page = np.full(PAGE_SIZE[::-1], 220, np.uint8)
    for index, text in enumerate(texts):
        line = render_test_line(text)
        page[50 + 100 * index :][:64, 30 : 30 + line.shape[1]] = line
    return Image.fromarray(page)


def get_line_geometry(index, text):
    """Return the polygon and the baseline of a line in `render_page_image`."""
    left, top, right = 30, 50 + 100 * index, 29 + render_test_line(text).shape[1]
    return [(left, top), (right, top), (right, top + 63), (left, top + 63)], [(left, top + 50), (right, top + 50)]


def format_points(points, separator=","):
    return " ".join(f"{x}{separator}{y}" for x, y in points)


def build_page_xml(xml_format, image_name, texts=LINE_TEXTS, geometries=None, size=PAGE_SIZE):
    """Return an ALTO or PAGE document. `texts` has the transcription of each line, or None."""
    lines = []
    for index, text in enumerate(texts):
        polygon, baseline = geometries[index] if geometries else get_line_geometry(index, LINE_TEXTS[index])
        if xml_format == "alto":
            (left, top), (width, height) = np.min(polygon, 0), np.ptp(polygon, 0)
            lines.append(
                f'<TextLine ID="l{index}" BASELINE="{format_points(baseline, " ")}" HPOS="{left}" VPOS="{top}" '
                f'WIDTH="{width}" HEIGHT="{height}"><Shape><Polygon POINTS="{format_points(polygon, " ")}"/></Shape>'
                f"<String CONTENT={quoteattr(text or '')}/></TextLine>"
            )
        else:
            text_equiv = f"<TextEquiv><Unicode>{escape(text)}</Unicode></TextEquiv>" if text else ""
            lines.append(
                f'<TextLine id="l{index}"><Coords points="{format_points(polygon)}"/>'
                f'<Baseline points="{format_points(baseline)}"/>{text_equiv}<TextStyle bold="true"/></TextLine>'
            )
    namespace = NAMESPACES[xml_format]
    if xml_format == "alto":
        return (
            f'<alto xmlns="{namespace}"><!-- a comment --><Description><MeasurementUnit>pixel</MeasurementUnit>'
            f"<sourceImageInformation><fileName>{image_name}</fileName></sourceImageInformation></Description><Layout>"
            f'<Page ID="p" PHYSICAL_IMG_NR="1" WIDTH="{size[0]}" HEIGHT="{size[1]}"><PrintSpace><TextBlock ID="b">'
            f"{''.join(lines)}</TextBlock></PrintSpace></Page></Layout></alto>"
        )
    return (
        f'<PcGts xmlns="{namespace}"><!-- a comment --><Page imageFilename="{image_name}" imageWidth="{size[0]}" '
        f'imageHeight="{size[1]}"><TextRegion id="r"><Coords points="0,0 9,0 9,9"/>{"".join(lines)}'
        "<TextEquiv><Unicode/></TextEquiv></TextRegion></Page></PcGts>"
    )


def write_files(directory, files):
    """Write `files`, a mapping from relative path to text, bytes or image."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Image.Image):
            content.save(path, exif=content.getexif())
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def save_image_variant(pixels, variant, path):
    """Save `pixels` losslessly. `variant` is one of the names below, or a Pillow mode."""
    image = Image.fromarray(pixels)
    if variant == "16-bit":
        Image.fromarray(pixels.astype(np.uint16) * 257).save(path, "PNG")
    elif variant == "transparent":
        Image.fromarray(np.dstack([np.zeros_like(pixels), 255 - pixels])).save(path, "PNG")
    elif variant == "rotated":
        exif = Image.Exif()
        exif[0x0112] = 6
        image.transpose(Image.Transpose.ROTATE_90).save(path, "PNG", exif=exif)
    elif variant == "inverted":
        Image.fromarray(255 - pixels).save(path, "PNG")
    else:
        image.convert(variant).save(path, "TIFF")
    return path

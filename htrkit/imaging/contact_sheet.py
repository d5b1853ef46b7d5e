"""Contact sheets: line images stacked vertically, each with an optional caption."""

from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from htrkit.core.array_types import Pixels
from htrkit.core.console import escape_control_characters
from htrkit.core.errors import UserError
from htrkit.core.filesystem import write_atomically
from htrkit.imaging.captions import draw_caption

_MARGIN = 8
_CAPTION_HEIGHT, _CAPTION_BASELINE = 26, 19
_MAX_IMAGE_WIDTH = 2048


def require_png(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise UserError(f"{path}: a contact sheet is a PNG file; specify a path that ends in .png")


def write_contact_sheet(path: Path, rows: Iterable[tuple[str, Pixels]]) -> None:
    """Write (caption, grayscale image) rows as a PNG. An empty caption takes no vertical space."""
    require_png(path)
    captioned_images = [(escape_control_characters(caption), Image.fromarray(pixels)) for caption, pixels in rows]
    for _, image in captioned_images:
        image.thumbnail((_MAX_IMAGE_WIDTH, image.height))
    row_heights = [
        _CAPTION_HEIGHT * len(caption.splitlines()) + image.height + 2 for caption, image in captioned_images
    ]
    width = max([900, *(image.width for _, image in captioned_images)])
    contact_sheet = Image.new("L", (width + 2 * _MARGIN, sum(row_heights) + 2 * _MARGIN), 225)
    bottom = _MARGIN
    for (caption, image), row_height in zip(captioned_images, row_heights, strict=True):
        for index, caption_line in enumerate(caption.splitlines()):
            draw_caption(contact_sheet, caption_line, _MARGIN, bottom + index * _CAPTION_HEIGHT + _CAPTION_BASELINE)
        bottom += row_height
        contact_sheet.paste(image, (_MARGIN, bottom - image.height))
    with write_atomically(path) as temporary_path:
        contact_sheet.save(temporary_path, "PNG")

"""Encode a page's image as a one-page PDF, in color and with the orientation in which its lines were read."""

import io
from pathlib import Path

import cv2
import numpy as np
from pikepdf import Dictionary, Name, Pdf
from PIL import ExifTags, Image, ImageOps

from htrkit.core.archives import open_file, read_bytes
from htrkit.core.array_types import Pixels

_DEFAULT_RESOLUTION = 300.0  # pixels per inch
_MIN_RESOLUTION = 100  # cameras and editors store 72 or 96, whatever the size of the page
_MAX_SIDE_INCHES = 200  # the format's limit
_MAX_JPEG_SIDE = 65_500
_JPEG_QUALITY = 85
_THUMBNAIL_SIZE = (32, 32)
_COLOR_SPACES = {"L": Name.DeviceGray, "RGB": Name.DeviceRGB}


def encode_image_page(path: Path, frame_index: int, pixels: Pixels) -> bytes:
    """`pixels` is the decoded grayscale page. An upright JPEG is embedded unchanged, and a 1-bit image without loss."""
    if path.suffix.lower() == ".pdf":
        return _encode_image(Image.fromarray(pixels), _DEFAULT_RESOLUTION)
    with open_file(path) as file, Image.open(file) as original:
        original.seek(frame_index)
        resolution = float(original.info.get("dpi", [0])[0])
        resolution = resolution if resolution >= _MIN_RESOLUTION else _DEFAULT_RESOLUTION
        resolution = max(resolution, max(pixels.shape) / _MAX_SIDE_INCHES)
        if original.mode not in ("1", "L", "P", "RGB", "CMYK") or original.has_transparency_data:
            return _encode_image(Image.fromarray(pixels), resolution)
        image = _match_orientation(original, pixels)
        if image is original and original.format == "JPEG" and original.mode in _COLOR_SPACES:
            return _embed_jpeg(read_bytes(path), original, resolution)
        return _encode_image(image if image.mode in ("1", "L") else image.convert("RGB"), resolution)


def _match_orientation(image: Image.Image, pixels: Pixels) -> Image.Image:
    """Return `image` with or without its EXIF orientation, whichever resembles `pixels`: the tag can be wrong."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) == 1 and image.size == pixels.shape[::-1]:
        return image
    expected = cv2.resize(pixels, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(float)

    def measure_difference(candidate: Image.Image) -> float:
        return float(np.abs(candidate.convert("L").resize(_THUMBNAIL_SIZE, Image.Resampling.BOX) - expected).sum())

    candidates = [item for item in (image, ImageOps.exif_transpose(image)) if item.size == pixels.shape[::-1]]
    return min(candidates, key=measure_difference, default=Image.fromarray(pixels))


def _encode_image(image: Image.Image, resolution: float) -> bytes:
    if max(image.size) > _MAX_JPEG_SIDE:
        factor = max(image.size) // _MAX_JPEG_SIDE + 1
        image, resolution = image.convert("RGB").reduce(factor), resolution / factor
    options = {} if image.mode == "1" else {"quality": _JPEG_QUALITY}
    image.save(buffer := io.BytesIO(), "PDF", resolution=resolution, **options)
    return buffer.getvalue()


def _embed_jpeg(content: bytes, image: Image.Image, resolution: float) -> bytes:
    width, height = (side * 72 / resolution for side in image.size)
    with Pdf.new() as pdf:
        page = pdf.add_blank_page()
        page.MediaBox = [0, 0, width, height]
        stream = pdf.make_stream(
            content,
            Type=Name.XObject,
            Subtype=Name.Image,
            Width=image.width,
            Height=image.height,
            ColorSpace=_COLOR_SPACES[image.mode],
            BitsPerComponent=8,
            Filter=Name.DCTDecode,
        )
        page.Resources = Dictionary(XObject=Dictionary(Scan=stream))
        page.Contents = pdf.make_stream(f"{width:f} 0 0 {height:f} 0 0 cm /Scan Do".encode())
        pdf.save(buffer := io.BytesIO())
    return buffer.getvalue()

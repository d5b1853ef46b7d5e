"""Decode images to upright 8-bit grayscale. Line images are also made dark on light and scaled to `HEIGHT`."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from htrkit.core.archives import open_file
from htrkit.core.array_types import Pixels
from htrkit.core.errors import InvalidInputError
from htrkit.imaging.constants import HEIGHT, MAX_WIDTH

_UNSUPPORTED_FORMATS = {".heic": "HEIC", ".heif": "HEIF", ".jxl": "JPEG XL", ".djvu": "DjVu", ".dng": "DNG"}
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2", ".pgm", ".ppm", ".pbm", ".avif"),
    *_UNSUPPORTED_FORMATS,  # listed so that they are found, and reported by name
)
MAX_LINE_PIXELS = 50_000_000
MAX_PAGE_PIXELS = 170_000_000

_PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM", "AVIF")
_ASPECT_RATIO_TOLERANCE = 0.02
_EXIF_SCORE_FACTOR = 1.1  # another orientation must enclose this much more ink
_MIN_LINE_HEIGHT = 8
_MIN_PAGE_HEIGHT, _MAX_PAGE_ASPECT_RATIO = 500, 2  # an image within both bounds is classified as a page
_MIN_SPREAD_HEIGHT, _MAX_SPREAD_ASPECT_RATIO, _MIN_SPREAD_ROWS = 400, 5, 4  # a double page, or a strip of a page


@contextmanager
def _open_image(path: Path, content: bytes | None = None) -> Iterator[Image.Image]:
    try:
        source = open_file(path) if content is None else io.BytesIO(content)
        with source as file, Image.open(file, formats=_PILLOW_FORMATS) as image:
            yield image
    except FileNotFoundError:
        raise InvalidInputError("no such image") from None
    except UnidentifiedImageError:
        if format_name := _UNSUPPORTED_FORMATS.get(path.suffix.lower()):
            raise InvalidInputError(f"the {format_name} format is not supported; convert it to JPEG or PNG") from None
        raise InvalidInputError("not an image, or an empty file") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, Image.DecompressionBombError) as error:
        raise InvalidInputError(f"cannot be read ({error})") from None


def read_line_image(path: Path, content: bytes | None = None) -> Pixels:
    """Decode `content`, or else the file at `path`."""
    with _open_image(path, content) as image:
        return preprocess_line_image(image)


def is_page_shaped(path: Path) -> bool:
    """Return whether the image is a whole page rather than a line. Raise `InvalidInputError` if it is unreadable."""
    with _open_image(path) as image:
        return _is_page(image)


def _is_page(image: Image.Image) -> bool:
    """An image is a page if it is tall and not elongated, or if it has several separate rows of ink."""
    is_transposed = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
    width, height = image.size[::-1] if is_transposed else image.size
    if height >= _MIN_PAGE_HEIGHT and width < _MAX_PAGE_ASPECT_RATIO * height:
        return True
    if height < _MIN_SPREAD_HEIGHT or width > _MAX_SPREAD_ASPECT_RATIO * height:
        return False
    _require_pixel_limit(image, MAX_PAGE_PIXELS)
    thumbnail = _convert_to_grayscale(ImageOps.exif_transpose(image)).resize((1024, 384), Image.Resampling.BOX)
    # Horizontal contrast ignores ruled lines and the paper's edges. Narrow columns tolerate skew.
    contrast = np.abs(np.diff(np.asarray(thumbnail, np.float32), axis=1, append=0))[:, :-16]
    profiles = cv2.blur(contrast.reshape(384, 9, -1).mean(2), (1, 3)).T
    row_counts = [_count_ink_rows(profile) for profile in profiles]
    return sorted(row_counts)[-3] >= _MIN_SPREAD_ROWS


def _count_ink_rows(profile: np.ndarray) -> int:
    """Count the runs of high values that low values separate."""
    low, high = np.percentile(profile, [5, 98])
    if high < 1.5 * low + 1:
        return 0
    levels = (profile - low) / (high - low)
    is_ink = levels[(levels > 0.55) | (levels < 0.25)] > 0.5
    return int(np.count_nonzero(np.diff(is_ink.astype(int), prepend=0) > 0))


def list_page_frames(path: Path) -> list[int]:
    """Return the indices of a TIFF's frames that are pages, rather than thumbnails, pyramid levels or masks."""
    with _open_image(path) as image:
        frames = enumerate(ImageSequence.Iterator(image))
        return [index for index, frame in frames if not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & 5] or [0]


def read_size_in_inches(path: Path, frame_index: int = 0) -> tuple[float, float] | None:
    """Return None unless the image states a scanner's resolution; 72 and 96 dpi are defaults of image editors."""
    with _open_image(path) as image:
        image.seek(frame_index)
        x_dpi, y_dpi = map(float, image.info.get("dpi", (0, 0)))
        return (image.width / x_dpi, image.height / y_dpi) if x_dpi >= 99 and y_dpi >= 99 else None


def read_page_image(
    path: Path, declared_size: tuple[float, float] | None, frame_index: int = 0, polygons: Sequence[np.ndarray] = ()
) -> Pixels:
    """Decode a page at full resolution.

    The EXIF orientation is applied unless `declared_size` or the ink inside the lines' `polygons` contradicts it.
    """
    with _open_image(path) as image:
        if frame_index:
            image.seek(frame_index)
        _require_pixel_limit(image, MAX_PAGE_PIXELS)
        has_orientation = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        upright = np.asarray(_convert_to_grayscale(ImageOps.exif_transpose(image) if has_orientation else image))
        candidates = [upright]
        if has_orientation:
            candidates += [np.asarray(_convert_to_grayscale(image)), upright[::-1, ::-1]]
    if declared_size:
        width, height = declared_size
        candidates = [
            pixels
            for pixels in candidates
            if math.isclose(pixels.shape[1] * height, pixels.shape[0] * width, rel_tol=_ASPECT_RATIO_TOLERANCE)
        ]
        if not candidates:
            raise InvalidInputError(
                f"is {upright.shape[1]} × {upright.shape[0]} pixels, but its XML declares a different aspect ratio, "
                f"{width:g} × {height:g}; use the image that was segmented"
            )
    if len(candidates) == 1 or not polygons:
        return candidates[0]
    scores = [_measure_enclosed_ink(pixels, declared_size, polygons) for pixels in candidates]
    scores[0] *= _EXIF_SCORE_FACTOR
    return np.ascontiguousarray(candidates[int(np.argmax(scores))])


def _measure_enclosed_ink(pixels: Pixels, size: tuple[float, float] | None, polygons: Sequence[np.ndarray]) -> float:
    """Return the sum of the local contrast inside `polygons`, on a thumbnail."""
    thumbnail = cv2.resize(np.ascontiguousarray(pixels), (1024, 1024), interpolation=cv2.INTER_AREA)
    contrast = cv2.morphologyEx(thumbnail, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    mask, scale = np.zeros_like(thumbnail), 1024 / np.array(size or pixels.shape[::-1])
    for polygon in polygons:
        if len(polygon) >= 3:
            cv2.fillPoly(mask, [(polygon * scale).clip(0, 1024).round().astype(np.int32)], [1])
    return float(np.maximum(contrast[mask > 0] - np.median(contrast), 0).sum())


def is_blank(pixels: Pixels) -> bool:
    """Return whether no part of a line image differs from its background by more than noise."""
    smoothed = cv2.blur(pixels, (3, 3)).astype(np.float32)
    deviations = np.abs(smoothed - np.median(smoothed))
    return bool(deviations.max() < np.clip(8 * np.median(deviations), 6, 20))


def preprocess_line_image(image: Image.Image) -> Pixels:
    if _is_page(image):
        raise InvalidInputError(
            f"{image.width} × {image.height} pixels is a whole page; "
            "find its lines with `htrkit segment`, or add its ALTO or PAGE segmentation"
        )
    _require_pixel_limit(image, MAX_LINE_PIXELS)
    image = ImageOps.exif_transpose(image)
    pixels = resize_to_line_height(image)
    return ~pixels if is_light_on_dark(pixels) else pixels


def resize_to_line_height(image: Image.Image) -> Pixels:
    size_description = f"{image.width} × {image.height} pixels"
    width = round(image.width * HEIGHT / image.height)
    if image.height < _MIN_LINE_HEIGHT or width < 2:
        raise InvalidInputError(f"{size_description} is too thin to contain text")
    if width > MAX_WIDTH:
        raise InvalidInputError(f"{size_description} exceeds the limit of {MAX_WIDTH:,} pixels at height {HEIGHT}")
    return np.asarray(_convert_to_grayscale(image).resize((width, HEIGHT), Image.Resampling.LANCZOS))


def _require_pixel_limit(image: Image.Image, max_pixels: int) -> None:
    if image.width * image.height > max_pixels:
        raise InvalidInputError(f"{image.width} × {image.height} exceeds the limit of {max_pixels:,} pixels")


def _convert_to_grayscale(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion clips these modes to 255 instead of scaling them
        values = np.asarray(image, np.float32)
        maximum = values.max()  # scanners store 10, 12 or 14 bits per pixel in 16-bit files
        white_level = next((2**bits - 1 for bits in (1, 8, 10, 12, 14) if maximum < 2**bits - 0.5), 65_535)
        return Image.fromarray((values * (255 / white_level)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L")


def is_light_on_dark(pixels: Pixels) -> bool:
    """Return whether the background (the median gray level) is dark and the outliers are light."""
    cumulative_counts = np.bincount(pixels[::2, ::2].ravel(), minlength=256).cumsum()
    quantile_counts = cumulative_counts[-1] * np.array([0.01, 0.5, 0.99])
    darkest, background, lightest = np.searchsorted(cumulative_counts, quantile_counts)
    return bool(background < 128 and lightest - background > 2 * (background - darkest) + 16)

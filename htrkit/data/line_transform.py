"""The geometric transform that adapts a stored line image to an encoder, before packing."""

import math
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from htrkit.core.array_types import Indices, Pixels
from htrkit.data.dataset import Dataset, split_into_chunks
from htrkit.imaging.constants import HEIGHT, STRIP_WIDTH
from htrkit.imaging.straightening import straighten_line

CANVAS_WIDTH = 1024

_MAX_CACHED_LINES = 200_000
_MAX_CACHED_DATASET_BYTES = 2 << 30  # of stored pixels
_TRANSFORMED_IMAGES: WeakKeyDictionary[Dataset, dict["LineTransform", dict[int, Pixels]]] = WeakKeyDictionary()


def count_strips(width: Any) -> Any:
    """Return the number of strips that cover `width` pixels. `width` can be an integer, an array or a tensor."""
    return (width + STRIP_WIDTH - 1) // STRIP_WIDTH


@dataclass(frozen=True)
class LineTransform:
    canvas: bool = False  # downscale to at most CANVAS_WIDTH pixels; packing pads to that width
    squeeze: float = 1  # horizontal downscaling factor
    straighten: bool = False

    def __call__(self, image: Pixels) -> Pixels:
        if self.straighten:
            image = straighten_line(image, self.squeeze)
        elif self.squeeze != 1:
            columns = Image.fromarray(np.ascontiguousarray(image.T))  # the layout of both shards and batches
            size = HEIGHT, math.ceil(image.shape[1] / self.squeeze)
            image = np.asarray(columns.resize(size, Image.Resampling.BILINEAR)).T
        return _downscale_to_canvas(image) if self.canvas else image

    def read_images(self, dataset: Dataset, indices: Indices, retain: bool = False) -> list[Pixels]:
        """Return transformed lines. With `retain`, they stay cached while `dataset` exists, if it is small enough."""
        caches = _TRANSFORMED_IMAGES.setdefault(dataset, {})
        if retain and self != IDENTITY_TRANSFORM and self not in caches and _is_cacheable(dataset):
            caches.setdefault(self, {})
        cache = caches.get(self, {})
        missing = [index for index in indices.tolist() if index not in cache]
        images = dict(zip(missing, map(self, dataset.read_images(np.array(missing, np.int64))), strict=True))
        if retain:
            cache.update(images)
        return [images[index] if index in images else cache[index] for index in indices.tolist()]

    def count_frames(self, dataset: Dataset, indices: Indices) -> Indices:
        """Return the number of strips in each line after the transform."""
        if self.canvas or not self.straighten:
            return self.estimate_frame_counts(dataset.widths[indices])
        chunks = split_into_chunks(indices, 256)
        widths = [image.shape[1] for chunk in chunks for image in self.read_images(dataset, chunk, retain=True)]
        return count_strips(np.array(widths, np.int64))

    def estimate_frame_counts(self, widths: NDArray[np.integer]) -> Indices:
        """Estimate `count_frames` from the stored `widths`. It is exact unless straightening changes a width."""
        scaled_widths = np.ceil(widths.astype(float) / self.squeeze).astype(np.int64)
        return count_strips(np.full(len(widths), CANVAS_WIDTH) if self.canvas else scaled_widths)


IDENTITY_TRANSFORM = LineTransform()


def _is_cacheable(dataset: Dataset) -> bool:
    return len(dataset) <= _MAX_CACHED_LINES and int(dataset.widths.sum()) * HEIGHT <= _MAX_CACHED_DATASET_BYTES


def _downscale_to_canvas(image: Pixels) -> Pixels:
    """Downscale a wide line, preserving its aspect ratio. Cropping would invalidate its label."""
    if image.shape[1] <= CANVAS_WIDTH:
        return image
    height = max(1, round(HEIGHT * CANVAS_WIDTH / image.shape[1]))
    canvas = Image.new("L", (CANVAS_WIDTH, HEIGHT), 255)
    canvas.paste(Image.fromarray(image).resize((CANVAS_WIDTH, height)), (0, (HEIGHT - height) // 2))
    return np.asarray(canvas)

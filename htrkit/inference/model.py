"""`htrkit.load`: a frozen encoder with an optional head, for feature extraction and recognition."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from htrkit.core.array_types import Indices, Pixels
from htrkit.core.errors import InvalidInputError, UserError
from htrkit.core.filesystem import StrPath
from htrkit.data.batch import Batch, pack_images, read_batch, unpack_images
from htrkit.data.dataset import Dataset, split_into_chunks
from htrkit.data.line import Line
from htrkit.imaging.decoding import preprocess_line_image, read_line_image
from htrkit.inference.feature_cache import bucket_by_length, encode_batch
from htrkit.inference.training_overlap import log_training_overlap
from htrkit.models.ctc_head import LinePrediction
from htrkit.models.serialization import AnyHead, ImageEncoder, read_weights
from htrkit.models.trocr import TrocrEncoder
from htrkit.runtime.context import ExecutionContext, create_execution_context

LineImage = StrPath | Image.Image | Pixels | Line
Output = TypeVar("Output")

LINES_PER_CHUNK = 256

_MIN_INK_CONTRAST = 16  # gray levels below the background
_TROCR_PATCH_COUNT = 577  # per line, regardless of its width


@dataclass(frozen=True)
class Model:
    encoder: ImageEncoder
    head: AnyHead | None
    context: ExecutionContext
    origin: Mapping[str, Any] = field(default_factory=dict)  # training metadata
    _checked_fingerprints: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def features(self, images: Iterable[LineImage]) -> list[NDArray[np.float32]]:
        """Return [frames, width] for each line: one frame per four pixels at height 64 (a CRNN may have fewer)."""
        return list(self._map_images(self._extract_features, images))

    def transcribe(self, images: Iterable[LineImage]) -> list[str]:
        return [prediction.text for prediction in self.read(images)]

    def read(self, images: Iterable[LineImage]) -> Iterator[LinePrediction]:
        """Lazily yield the text and confidence of each line."""
        return self._map_images(self._predict_lines, images)

    def read_dataset(self, dataset: Dataset, indices: Indices) -> Iterator[LinePrediction]:
        """Lazily yield the prediction for each of the dataset's `indices`. Synthetic lines get a background."""
        if dataset.fingerprint not in self._checked_fingerprints:
            self._checked_fingerprints.add(dataset.fingerprint)
            log_training_overlap(self.origin, dataset)
        load_batch = partial(read_batch, dataset, line_transform=self.encoder.settings.line_transform)
        for chunk in split_into_chunks(indices, LINES_PER_CHUNK):
            yield from self._map_batches(self._predict_lines, dataset.widths[chunk], chunk, load_batch)

    def require_head(self) -> AnyHead:
        if self.head is None:
            raise UserError("this run has an encoder and no head; train a recognizer from it with `htrkit finetune`")
        return self.head

    def _extract_features(self, batch: Batch) -> list[NDArray[np.float32]]:
        features = encode_batch(self.encoder, batch, self.context).float().cpu()
        # TrOCR returns [lines, patches, width]; the other encoders return packed frames.
        lines = features.split(batch.packing.lengths.tolist()) if features.ndim == 2 else features
        return [line.numpy() for line in lines]

    @torch.no_grad()
    def _predict_lines(self, batch: Batch) -> list[LinePrediction]:
        features = encode_batch(self.encoder, batch, self.context)
        head = self.require_head()
        with self.context.autocast():
            predictions = head.predict_lines(features, batch)
        return [
            LinePrediction("", 1.0) if _is_blank(image) else prediction
            for image, prediction in zip(unpack_images(batch), predictions, strict=True)
        ]

    def _map_images(self, function: Callable[[Batch], list[Output]], images: Iterable[LineImage]) -> Iterator[Output]:
        is_single_image = isinstance(images, str | os.PathLike | Image.Image | Line) or getattr(images, "ndim", 0) == 2
        remaining = map(_load_pixels, [images] if is_single_image else images)  # type: ignore[arg-type]

        def load_batch(indices: Indices) -> Batch:
            line_transform = self.encoder.settings.line_transform
            return pack_images([lines[index] for index in indices], indices, line_transform=line_transform)

        while lines := list(islice(remaining, LINES_PER_CHUNK)):
            widths = np.array([line.shape[1] for line in lines])
            yield from self._map_batches(function, widths, np.arange(len(lines)), load_batch)

    def _map_batches(
        self,
        function: Callable[[Batch], list[Output]],
        widths: NDArray[np.integer],
        keys: Indices,
        load_batch: Callable[[Indices], Batch],
    ) -> list[Output]:
        """Apply `function` to batches of similar width, and return the outputs in the order of `keys`."""
        outputs: dict[int, Output] = {}
        frame_counts = self.encoder.settings.line_transform.estimate_frame_counts(widths)
        if isinstance(self.encoder, TrocrEncoder):
            frame_counts = frame_counts.clip(min=_TROCR_PATCH_COUNT)
        for indices in bucket_by_length(frame_counts, self.context):
            outputs.update(zip(indices.tolist(), function(load_batch(keys[indices])), strict=True))
        return [outputs[index] for index in range(len(outputs))]


def load(run: StrPath, *, device: str = "auto", precision: str = "fp32", kernels: str = "auto") -> Model:
    """Load a run directory or weights file. In fp32, a line's result does not depend on the rest of its batch."""
    weights = read_weights(Path(run))
    context = create_execution_context(device, precision, kernels)
    encoder, head = weights.load_recognizer()
    return Model(encoder.to(context.device), head and head.to(context.device), context, weights.origin)


def _is_blank(image: Pixels) -> bool:
    """Return whether no 3 × 3 area is darker than the background. Models can hallucinate text on such lines."""
    blurred = cv2.blur(image.T, (3, 3))
    background = int(np.median(blurred[::8, ::8]))
    return background - int(blurred.min()) < _MIN_INK_CONTRAST


def _load_pixels(image: LineImage) -> Pixels:
    if isinstance(image, Line):
        return image.image
    try:
        if isinstance(image, str | os.PathLike):
            return read_line_image(Path(image))
        return preprocess_line_image(image if isinstance(image, Image.Image) else Image.fromarray(image))
    except InvalidInputError as error:
        raise UserError(f"{image if isinstance(image, str | os.PathLike) else 'input image'}: {error}") from None

"""Training batches whose lines are cropped loosely or tightly and scaled at random before they are straightened."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from htrkit.core.array_types import Pixels
from htrkit.data.batch import pack_images
from htrkit.data.ctc_targets import CharacterEncoder
from htrkit.data.sampling import EpochShuffler
from htrkit.data.tokenization import pack_ctc_targets
from htrkit.imaging.constants import HEIGHT
from htrkit.imaging.straightening import straighten_line
from htrkit.tasks.batches import TrainingBatch
from recipes.builtin.corpus import Source

_LOOSE_PROBABILITY, _TIGHT_PROBABILITY = 0.25, 0.12
_PLAIN_STEPS = 300  # without augmentation, which prolongs the initial plateau of the CTC loss


@dataclass
class MixtureSampler:
    """A pure function of the step. Each source is read in shuffled epochs, at a rate set by its probability."""

    sources: Sequence[Source]
    probabilities: np.ndarray
    charset: str
    batch_size: int
    squeeze: float
    seed: int
    buckets_per_octave: int
    is_pretrained: bool

    def __post_init__(self) -> None:
        self._shufflers = [
            EpochShuffler(len(source.texts), self.seed, index) for index, source in enumerate(self.sources)
        ]
        # One cycle of source indices, in which each source's samples are evenly spaced.
        random = np.random.default_rng(self.seed)
        self._counts = np.ceil(self.probabilities * 4096).astype(int)
        order = np.concatenate([(np.arange(count) + random.random(count)) / count for count in self._counts]).argsort()
        self._source_indices = np.repeat(np.arange(len(self._counts)), self._counts)[order]
        self._ranks = np.concatenate([np.arange(count) for count in self._counts])[order]

    def __call__(self, step: int) -> list[TrainingBatch]:
        random = np.random.default_rng([self.seed, step])
        strength = float(self.is_pretrained or step >= _PLAIN_STEPS)
        images, texts, synthetic = [], [], []
        for sample_index in range(step * self.batch_size, (step + 1) * self.batch_size):
            cycle, offset = divmod(sample_index, len(self._ranks))
            source_index = self._source_indices[offset]
            source = self.sources[source_index]
            position = self._shufflers[source_index][cycle * self._counts[source_index] + self._ranks[offset, None]]
            (image,) = source.subset.dataset.read_images(source.subset.indices[position])
            image = vary_crop(image, random) if strength else image
            images.append(straighten_line(image, self.squeeze * np.exp(strength * random.triangular(-0.2, 0, 0.2))))
            texts.append(source.texts[position[0]])
            synthetic.append(source.subset.dataset.synthetic)
        keys = random.integers(1 << 62, size=self.batch_size)
        batch = pack_images(images, keys, synthetic, buckets_per_octave=self.buckets_per_octave)
        return [TrainingBatch(replace(batch, texts=pack_ctc_targets(CharacterEncoder(self.charset)(texts))), strength)]


def vary_crop(image: Pixels, random: np.random.Generator) -> Pixels:
    """Return `image` unchanged, with rows cut off, or with margins that may show parts of adjacent lines."""
    columns, draw = np.ascontiguousarray(image.T), random.random()
    if draw < _TIGHT_PROBABILITY:
        top, bottom = random.integers(0, 10, 2)
        columns = columns[:, top : HEIGHT - bottom]
    elif draw < _TIGHT_PROBABILITY + _LOOSE_PROBABILITY:
        top, bottom, left, right = (random.triangular(0, 0, 1, 4) * [36, 36, 60, 60]).astype(int).tolist()
        background = int(np.quantile(columns[::8, ::2], 0.6))
        canvas = cv2.copyMakeBorder(
            columns, left, right, 2 * HEIGHT, 2 * HEIGHT, cv2.BORDER_CONSTANT, value=(background,)
        )
        for sign, margin in ((-1, top), (1, bottom)):
            if random.random() < 0.6:  # the line itself, shifted horizontally, serves as the adjacent line
                start = 2 * HEIGHT + sign * (margin + int(random.integers(36, 56)))
                region = canvas[left : left + len(columns), start : start + HEIGHT]
                np.minimum(region, np.roll(columns, random.integers(len(columns)), 0), out=region)
        columns = canvas[:, 2 * HEIGHT - top : 3 * HEIGHT + bottom]
    else:
        return image
    width = max(1, round(len(columns) * HEIGHT / columns.shape[1]))
    return np.asarray(cv2.resize(columns, (HEIGHT, width)), np.uint8).T

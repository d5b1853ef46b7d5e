"""Backgrounds for synthetic lines and contrast normalization, applied to a whole batch on its device."""

from dataclasses import replace

import htrkit_kernels
from htrkit.data.batch import Batch
from htrkit.imaging.constants import MIN_CONTRAST


def preprocess_batch(batch: Batch, contrast: bool) -> Batch:
    """Return the encoder's input before augmentation. `contrast` enables contrast normalization."""
    batch = add_background(batch)
    return normalize_contrast(batch) if contrast else batch


def add_background(batch: Batch) -> Batch:
    """Composite each synthetic line onto a random background, with stains, ink fading and pixel noise."""
    if batch.synthetic is None:
        return batch
    return replace(batch, strips=htrkit_kernels.add_background(batch, batch.synthetic))


def normalize_contrast(batch: Batch) -> Batch:
    """Map each line's background level to white and its ink level to black."""
    return replace(batch, strips=htrkit_kernels.normalize_contrast(batch, MIN_CONTRAST))

"""The paper's augmentation, applied to a whole batch on its device."""

from dataclasses import replace

import htrkit_kernels
from htrkit.data.batch import Batch


def augment(batch: Batch, strength: float, stream: str = "view", synthetic_too: bool = False) -> Batch:
    """Augment each real line. `strength` scales all amplitudes and probabilities; `stream` names the random stream."""
    if not strength:
        return batch
    excluded = None if synthetic_too else batch.synthetic
    return replace(batch, strips=htrkit_kernels.augment(batch, excluded, strength, stream))

"""Line images for display. Importing torch takes about a second, so it is deferred until a function needs it."""

from htrkit.core.array_types import Indices, Pixels
from htrkit.data.dataset import Dataset


def load_preview_images(dataset: Dataset, indices: Indices) -> list[Pixels]:
    """Return real lines as stored, and synthetic lines with a background."""
    if not dataset.synthetic:
        return dataset.read_images(indices)
    from htrkit.data.batch import read_batch, unpack_images
    from htrkit.data.preprocessing import add_background

    return unpack_images(add_background(read_batch(dataset, indices)))


def load_augmented_images(dataset: Dataset, indices: Indices, stream: str) -> list[Pixels]:
    """Return the lines augmented at strength 1 with the random stream named `stream`."""
    from htrkit.data.augment import augment
    from htrkit.data.batch import read_batch, unpack_images
    from htrkit.data.preprocessing import add_background

    return unpack_images(augment(add_background(read_batch(dataset, indices)), 1.0, stream, synthetic_too=True))

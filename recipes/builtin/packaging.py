"""Copy a trained model into the package."""

from pathlib import Path

import numpy as np

from htrkit.inference.training_overlap import hash_texts
from htrkit.models.serialization import read_weights, save_recognizer
from htrkit.pretrained import BUILTIN_LINE_HASHES_PATH, BUILTIN_NAME, BUILTIN_WEIGHTS_PATH
from recipes.builtin.corpus import load_sources


def install_weights(data_directory: Path, weights_path: Path) -> None:
    """Write the weights, marked as built-in, and the hashes of the real training lines in `data_directory`."""
    sources = [source for source in load_sources(data_directory, ())[0] if not source.subset.dataset.synthetic]
    np.save(BUILTIN_LINE_HASHES_PATH, np.unique(hash_texts(text for source in sources for text in source.texts)))
    weights = read_weights(weights_path)
    encoder, head = weights.load_recognizer()
    assert head
    label_count = sum(len(source.texts) for source in sources)
    origin = weights.origin | {
        BUILTIN_NAME: True,
        "regime": "mixed",
        "datasets": sorted({source.name for source in sources}),
        "labels": label_count,
        "labels_used": {"training the built-in recognizer": label_count},
    }
    save_recognizer(BUILTIN_WEIGHTS_PATH, encoder, head, origin)

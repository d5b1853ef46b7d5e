"""The transformed strips of every training line, in one tensor on the GPU."""

from collections.abc import Sequence

import numpy as np
import torch

from htrkit.core.array_types import Indices
from htrkit.core.concurrency import map_with_prefetch
from htrkit.data.batch import pack_transformed_images
from htrkit.data.dataset import Dataset, split_into_chunks
from htrkit.data.device_rows import has_capacity
from htrkit.data.line_transform import LineTransform
from htrkit.imaging.constants import STRIP_PIXELS

_MAX_LINES = 200_000  # larger corpora are rendered ones, whose lines are rarely sampled twice
_LINES_PER_CHUNK = 256

Selection = tuple[Dataset, Indices]


class StripTable:
    """`strips` [rows + 1, STRIP_PIXELS] ends with one white row, for padding."""

    def __init__(self, selections: Sequence[Selection], line_transform: LineTransform, device: torch.device) -> None:
        """A line that occurs in several `selections` is stored once."""
        unique_indices = _merge_selections(selections)

        def read_chunk(chunk: Selection) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            images = line_transform.read_images(*chunk, retain=True)
            batch = pack_transformed_images(images, chunk[1], canvas=line_transform.canvas)
            return batch.strips, batch.packing.lengths, batch.widths

        chunks = [
            (dataset, chunk)
            for dataset, indices in unique_indices.items()
            for chunk in split_into_chunks(indices, _LINES_PER_CHUNK)
        ]
        parts = [(strips.to(device), *sizes) for strips, *sizes in map_with_prefetch(read_chunk, chunks)]
        strips, lengths, widths = zip(*parts, strict=True)
        self.strips = torch.cat([*strips, strips[0].new_full((1, STRIP_PIXELS), 255)])
        self.lengths, self.widths = torch.cat(lengths).numpy(), torch.cat(widths).numpy()
        self.starts = self.lengths.cumsum() - self.lengths
        first_lines = dict(zip(unique_indices, np.cumsum([0, *map(len, unique_indices.values())]), strict=False))
        # For each selection, the table's line index at each of its positions.
        self.line_indices = [
            first_lines[dataset] + np.searchsorted(unique_indices[dataset], indices) for dataset, indices in selections
        ]


def load_strip_table(
    selections: Sequence[Selection], line_transform: LineTransform, device: torch.device
) -> StripTable | None:
    """Return None on a CPU, and if the lines do not fit on `device`."""
    if device.type == "cpu" or any(len(indices) > _MAX_LINES for _, indices in selections):
        return None
    widths = np.concatenate([dataset.widths[indices] for dataset, indices in _merge_selections(selections).items()])
    byte_count = int(line_transform.estimate_frame_counts(widths).sum()) * STRIP_PIXELS
    fits = len(widths) <= _MAX_LINES and has_capacity(device, 2 * byte_count)  # concatenation makes a copy
    return StripTable(selections, line_transform, device) if fits else None


def _merge_selections(selections: Sequence[Selection]) -> dict[Dataset, Indices]:
    merged: dict[Dataset, Indices] = {}
    for dataset, indices in selections:
        merged[dataset] = np.union1d(merged.get(dataset, indices), indices)
    return merged

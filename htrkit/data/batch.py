"""The packed batch: the uint8 strips of a fixed number of lines, concatenated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from htrkit.core.array_types import Indices, Pixels
from htrkit.data.dataset import Dataset
from htrkit.data.device_rows import DeviceRows
from htrkit.data.line_transform import CANVAS_WIDTH, IDENTITY_TRANSFORM, LineTransform, count_strips
from htrkit.imaging.constants import HEIGHT, STRIP_PIXELS, STRIP_WIDTH
from htrkit_kernels import PackedImages, Packing

Nested = TypeVar("Nested")


@dataclass(frozen=True)
class TokenBatch:
    """Tokenized transcriptions, packed like strips."""

    tokens: Tensor  # int64 [rows]
    packing: Packing
    identities: Tensor | None = None  # int64 [lines]: a hash of each text
    utf8: "TokenBatch | None" = None  # the same texts as bytes


@dataclass(frozen=True)
class Batch(PackedImages):
    synthetic: Tensor | None = None  # bool [lines]: lines that need a background; None if no dataset is synthetic
    texts: TokenBatch | None = None
    lines_before: int = 0  # lines of the global batch on lower ranks
    lines_after: int = 0  # lines of the global batch on higher ranks


def map_leaves(value: Nested, leaf_type: Any, function: Callable[[Any], Any]) -> Nested:
    """Apply `function` to each instance of `leaf_type` in nested dataclasses and lists, in a deterministic order."""
    if isinstance(value, leaf_type):
        return function(value)
    if isinstance(value, list):
        return [map_leaves(item, leaf_type, function) for item in value]  # type: ignore[return-value]
    if is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in fields(value) if field.init]
        return replace(value, **{name: map_leaves(getattr(value, name), leaf_type, function) for name in names})
    return value


def map_tensors(value: Nested, function: Callable[[Tensor], Any]) -> Nested:
    return map_leaves(value, Tensor, function)


def to_device(value: Nested, device: torch.device) -> Nested:
    def move_leaf(leaf: Tensor | DeviceRows) -> Tensor:
        return leaf.gather() if isinstance(leaf, DeviceRows) else leaf.to(device, non_blocking=device.type == "cuda")

    return map_leaves(value, Tensor | DeviceRows, move_leaf)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def round_to_bucket(row_count: int, buckets_per_octave: int) -> int:
    """Round up to one of `buckets_per_octave` evenly spaced sizes per power of two; with 0, do not round."""
    if not (buckets_per_octave and row_count):
        return row_count
    return round_up(row_count, max(1, (1 << (row_count.bit_length() - 1)) // buckets_per_octave))


def make_packing(lengths: Sequence[int], buckets_per_octave: int = 0, length_multiple: int = 0) -> Packing:
    """Pack lines of these `lengths`.

    With `buckets_per_octave`, the row count is padded to a bucket size, and `longest` is a power of two. With
    `length_multiple`, `longest` is a multiple of that instead: an LSTM on a GPU runs for `longest` steps.
    """
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    valid_row_count, max_length = int(offsets[-1]), max(lengths)
    if length_multiple:
        max_length = round_up(max_length, length_multiple)
    elif buckets_per_octave:
        max_length = max(256, 1 << (max_length - 1).bit_length())
    positions = np.zeros(round_to_bucket(valid_row_count, buckets_per_octave), np.int32)
    positions[:valid_row_count] = np.arange(valid_row_count) - np.repeat(offsets[:-1], lengths)
    return Packing(torch.from_numpy(offsets), torch.from_numpy(positions), max_length)


def pack_images(
    images: Sequence[Pixels],
    keys: Indices,
    synthetic: Sequence[bool] | None = None,
    line_transform: LineTransform = IDENTITY_TRANSFORM,
    buckets_per_octave: int = 0,
) -> Batch:
    """Apply `line_transform` to [HEIGHT, width] images and pack their strips."""
    images = list(map(line_transform, images))
    return pack_transformed_images(images, keys, synthetic, line_transform.canvas, buckets_per_octave)


def pack_transformed_images(
    images: Sequence[Pixels],
    keys: Indices,
    synthetic: Sequence[bool] | None = None,
    canvas: bool = False,
    buckets_per_octave: int = 0,
    length_multiple: int = 0,
) -> Batch:
    widths = [image.shape[1] for image in images]
    lengths = [count_strips(CANVAS_WIDTH if canvas else width) for width in widths]
    packing = make_packing(lengths, buckets_per_octave, length_multiple)
    columns = np.full((packing.rows * STRIP_WIDTH, HEIGHT), 255, np.uint8)
    for image, start in zip(images, (packing.offsets * STRIP_WIDTH).tolist(), strict=False):
        columns[start : start + image.shape[1]] = image.T
    strips = torch.from_numpy(columns).view(-1, STRIP_PIXELS)
    is_synthetic = None if synthetic is None else torch.tensor(synthetic)
    return Batch(strips, packing, torch.tensor(widths), torch.tensor(keys), is_synthetic)


def read_batch(dataset: Dataset, indices: Indices, line_transform: LineTransform = IDENTITY_TRANSFORM) -> Batch:
    """Read lines for evaluation. The keys are `indices`, so a synthetic line always gets the same background."""
    synthetic = [True] * len(indices) if dataset.synthetic else None
    return pack_transformed_images(
        line_transform.read_images(dataset, indices), indices, synthetic, line_transform.canvas
    )


def unpack_images(batch: Batch) -> list[Pixels]:
    """Return the batch's lines as [HEIGHT, width] images."""
    columns = batch.strips.cpu().numpy().reshape(-1, HEIGHT)
    starts = (batch.packing.offsets[:-1] * STRIP_WIDTH).tolist()
    return [columns[start : start + width].T for start, width in zip(starts, batch.widths.tolist(), strict=True)]


def count_padded_frames(max_length: int) -> int:
    return round_up(max_length, 8)  # few distinct lengths, so that the CPU reuses its LSTM plans


def pad_lines(rows: Tensor, packing: Packing) -> Tensor:
    """Packed [rows, width] → [frames, lines, width]. Padding repeats a line's last frame.

    On a GPU the frame count is `packing.longest`, because reading the lengths would synchronize with the host.
    """
    frame_count = count_padded_frames(int(packing.lengths.max())) if rows.is_cpu else packing.longest
    steps = torch.arange(frame_count, device=rows.device)[:, None]
    index = packing.offsets[:-1] + torch.minimum(steps, packing.lengths - 1)
    return rows.index_select(0, index.flatten()).view(frame_count, packing.lines, -1)


def unpad_lines(padded: Tensor, packing: Packing) -> Tensor:
    """[frames, lines, width] → packed [rows, width], for lines whose positions are 0, 1, 2, …"""
    return padded.flatten(0, 1).index_select(0, packing.positions * packing.lines + packing.line)

"""Random access to a dataset: flat index arrays in memory, and one seek per requested line.

No file stays open between reads, so a Dataset is safe to share between threads and processes.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import zstandard
from numpy.typing import NDArray

from htrkit.core.array_types import Indices, Pixels
from htrkit.core.console import log_message
from htrkit.core.errors import SkippedItem, UserError, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.data.line import SPLITS, Line
from htrkit.data.manifest import Manifest, find_manifests, read_manifest
from htrkit.data.shard import INK_CODEC, TEXT_FIELDS, decode_image, make_corrupt_shard_error, open_shard
from htrkit.document.page import MODEL_SOURCES, TEXT_SOURCES

_LINES_PER_READ = 128  # bounds the number of open files
_MAX_VALUE_BYTES = 1 << 24


@dataclass(frozen=True)
class DatasetSummary:
    path: Path
    lines: int
    labelled: int
    splits: dict[str, int]
    bytes: int
    skipped: list[SkippedItem]
    synthetic: bool
    checked: int = 0  # labels that a model wrote and a person checked; included in `labelled`
    model_labelled: int = 0  # not included in `labelled`


class Dataset:
    """The lines stored in a dataset directory, by index: `Dataset(path)[0]` is a `Line`."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.name = self.path.resolve().name
        self.shards, manifests = _list_shards(self.path)
        self.skipped = list(dict.fromkeys(item for manifest in manifests for item in manifest.skipped))
        self.has_given_splits = not manifests[0].has_hash_splits
        widths, splits, digests = [], [], []
        self._codecs: list[str] = []
        for shard in self.shards:
            with open_shard(shard) as file:
                widths.append(file["width"][:])
                splits.append(file["split"][:])
                digests.append(file.attrs["digest"])
                self._codecs.append(file.attrs["codec"])
        self._shard_starts = np.cumsum([0, *map(len, widths)])
        if not self._shard_starts[-1]:
            raise UserError(f"{self.path}: the dataset is empty; import or render some lines")
        self.widths: NDArray[np.uint16] = np.concatenate(widths)
        self._split_codes = np.concatenate(splits)
        self._offset_cache: dict[tuple[str, int], Indices] = {}
        self.synthetic = INK_CODEC in self._codecs
        self.fingerprint = hashlib.sha256("".join(digests).encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.widths)

    def __getitem__(self, index: int) -> Line:
        return next(self.read_lines([range(len(self))[index]]))

    def __iter__(self) -> Iterator[Line]:
        return self.read_lines(np.arange(len(self)))

    @cached_property
    def has_text(self) -> NDArray[np.bool_]:
        return self.text_byte_counts > 0

    @cached_property
    def is_model_labeled(self) -> NDArray[np.bool_]:
        """Whether the source had a model's unchecked text for each line. That text is not stored."""
        return np.isin(self._text_source_codes, [TEXT_SOURCES.index(source) for source in MODEL_SOURCES])

    @cached_property
    def _text_source_codes(self) -> NDArray[np.integer]:
        return self._read_optional_array("source")

    @cached_property
    def _line_numbers(self) -> NDArray[np.integer]:
        return self._read_optional_array("number")

    def _read_optional_array(self, name: str) -> NDArray[np.integer]:
        arrays = []
        for shard in self.shards:
            with open_shard(shard) as file:
                arrays.append(file[name][:] if name in file else np.zeros(len(file["width"]), np.uint8))
        return np.concatenate(arrays)

    def read_line_numbers(self, indices: Indices) -> list[int]:
        """Return each line's 1-based number in its page's reading order, or 0 if that is unknown."""
        return self._line_numbers[indices].tolist()

    @property
    def text_byte_counts(self) -> Indices:
        return np.concatenate([np.diff(self._get_field_offsets("text", index)) for index in range(len(self.shards))])

    def get_split_indices(self, name: str, labeled_only: bool = False) -> Indices:
        """Return the indices of the lines in split `name`; with `labeled_only`, of those with a transcription."""
        require_choice("split", name, SPLITS)
        in_split = self._split_codes == SPLITS.index(name)
        return np.flatnonzero(in_split & self.has_text if labeled_only else in_split)

    def read_images(self, indices: Indices) -> list[Pixels]:
        """Return [HEIGHT, width] images. A synthetic line has ink but no background."""
        decompressor = zstandard.ZstdDecompressor()
        images = []
        for shard_index, data in self._read_field("image", indices):
            try:
                images.append(decode_image(decompressor.decompress(data), self._codecs[shard_index]))
            except (zstandard.ZstdError, ValueError, MemoryError) as error:
                raise make_corrupt_shard_error(self.shards[shard_index], error) from error
        return images

    def read_strings(self, field: str, indices: Indices) -> list[str]:
        """Return `field`, one of `TEXT_FIELDS`, of each line. A missing value is the empty string."""
        strings = []
        for shard_index, data in self._read_field(field, indices):
            try:
                strings.append(data.decode())
            except UnicodeDecodeError as error:
                raise make_corrupt_shard_error(self.shards[shard_index], error) from error
        return strings

    def read_lines(self, indices: Indices | list[int]) -> Iterator[Line]:
        for chunk in split_into_chunks(np.asarray(indices, np.int64), _LINES_PER_READ):
            fields = [self.read_strings(field, chunk) for field in TEXT_FIELDS]
            for index, image, line_id, text, *metadata in zip(chunk, self.read_images(chunk), *fields, strict=True):
                split, (language, page, origin) = SPLITS[self._split_codes[index]], metadata
                number, text_source = int(self._line_numbers[index]), TEXT_SOURCES[self._text_source_codes[index]]
                yield Line(line_id, image, text or None, split, language, page, origin, number, text_source)

    def summarize(self) -> DatasetSummary:
        return DatasetSummary(
            path=self.path,
            lines=len(self),
            labelled=int(self.has_text.sum()),
            splits={name: int((self._split_codes == code).sum()) for code, name in enumerate(SPLITS)},
            bytes=sum(shard.stat().st_size for shard in self.shards),
            skipped=self.skipped,
            synthetic=self.synthetic,
            checked=int((self._text_source_codes == TEXT_SOURCES.index("checked")).sum()),
            model_labelled=int(self.is_model_labeled.sum()),
        )

    def _get_field_offsets(self, field: str, shard_index: int) -> Indices:
        """Return the file offsets [lines + 1] that delimit the values of `field` in a shard."""
        if (field, shard_index) not in self._offset_cache:
            with open_shard(self.shards[shard_index]) as file:
                start = file[f"{field}/bytes"].id.get_offset() or 0
                self._offset_cache[field, shard_index] = start + np.concatenate([[0], file[f"{field}/ends"][:]])
        return self._offset_cache[field, shard_index]

    def _read_field(self, field: str, indices: Indices) -> Iterator[tuple[int, bytes]]:
        """Yield the shard index and the stored bytes of `field` for each line."""
        for chunk in split_into_chunks(indices, _LINES_PER_READ):
            shard_indices = np.searchsorted(self._shard_starts, chunk, side="right") - 1
            rows = chunk - self._shard_starts[shard_indices]
            spans = [
                (shard_index, *self._get_field_offsets(field, shard_index)[row : row + 2].tolist())
                for shard_index, row in zip(shard_indices.tolist(), rows.tolist(), strict=True)
            ]
            with ExitStack() as stack:
                files = {
                    index: stack.enter_context(self.shards[index].open("rb", 0))
                    for index in set(shard_indices.tolist())
                }
                for shard_index, start, end in spans:
                    if not 0 <= end - start <= _MAX_VALUE_BYTES:
                        raise make_corrupt_shard_error(self.shards[shard_index], f"invalid offsets in {field}/ends")
                    if end > start and hasattr(os, "posix_fadvise"):  # prefetches all lines concurrently
                        os.posix_fadvise(files[shard_index].fileno(), start, end - start, os.POSIX_FADV_WILLNEED)
                for shard_index, start, end in spans:
                    files[shard_index].seek(start)
                    yield shard_index, files[shard_index].read(end - start)


def split_into_chunks(indices: Indices, size: int) -> Iterable[Indices]:
    return (indices[start : start + size] for start in range(0, len(indices), size))


def _list_shards(directory: Path) -> tuple[list[Path], list[Manifest]]:
    if not directory.exists():
        raise UserError(f"{directory}: no such dataset; create one with `htrkit import` or `htrkit render`")
    manifests = {path: read_manifest(path) for path in find_manifests(directory)}
    if not manifests:
        raise UserError(
            f"{directory}: not a dataset (no manifest.json); create one from your files with `htrkit import`"
        )
    settings, part_count = next((manifest.settings, manifest.part[1]) for manifest in manifests.values())
    for path, manifest in manifests.items():
        if (manifest.settings, manifest.part[1]) != (settings, part_count):
            raise UserError(
                f"{path}: its settings or part count differ from the other parts; move it out of {directory}"
            )
    present_parts = {manifest.part[0] for manifest in manifests.values()}
    if len(present_parts) < part_count:
        log_message(f"{directory}: contains {len(present_parts)} of the corpus's {part_count} parts")
    shards = {name: path.parent / name for path, manifest in manifests.items() for name in manifest.shards}
    for shard in shards.values():
        if not shard.exists():
            raise UserError(f"{shard}: missing; rerun the command that created the dataset to complete it")
    return [shards[name] for name in sorted(shards)], list(manifests.values())

"""A shard: one HDF5 file of lines.

Every variable-length field is two arrays, `<field>/bytes` and `<field>/ends`, stored contiguously and without HDF5
filters. Any h5py version can read them, and a random access is one seek. Images are stored in column-major order:
four columns are a strip, so packing a batch is a contiguous copy.
"""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import zstandard

from htrkit.core.array_types import Pixels
from htrkit.core.errors import UserError
from htrkit.core.filesystem import write_atomically
from htrkit.data.line import SPLITS, Line
from htrkit.document.page import TEXT_SOURCES
from htrkit.imaging.constants import HEIGHT, MAX_WIDTH

FORMAT_VERSION = 1
GRAY_CODEC = "grey8-zstd"  # lossless 8-bit grayscale
INK_CODEC = "ink4-zstd"  # 4-bit ink, two pixels per byte; preprocessing adds the background
TEXT_FIELDS = ("id", "text", "language", "page", "origin")


def encode_image(image: Pixels, codec: str) -> bytes:
    """Return the uncompressed bytes of a [HEIGHT, width] image. Fastest when `image.T` is contiguous."""
    columns = np.ascontiguousarray(image.T)
    if codec == GRAY_CODEC:
        return columns.tobytes()
    pairs = columns.view("<u2") & 0xF0F0
    pairs |= pairs << 4  # combines the high nibbles of both pixels in the high byte
    pairs >>= 8
    return pairs.astype(np.uint8).tobytes()


def decode_image(data: bytes, codec: str) -> Pixels:
    """Invert `encode_image`. The [HEIGHT, width] result is a column-major view."""
    values = np.frombuffer(data, np.uint8)
    if codec == INK_CODEC:
        pairs = values.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        pairs *= 17
        values = pairs.view(np.uint8)
    return values.reshape(-1, HEIGHT).T


def write_shard(path: Path, lines: Iterable[Line], codec: str) -> int:
    """Write `lines` to `path` atomically, and return the line count."""
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    fields: dict[str, list[bytes]] = {name: [] for name in ("image", *TEXT_FIELDS)}
    widths, splits, numbers, text_sources = [], [], [], []
    for line in lines:
        height, width = line.image.shape
        if height != HEIGHT or not 0 < width <= MAX_WIDTH:
            raise ValueError(
                f"line {line.id} is {width} × {height} pixels; expected height {HEIGHT} and width 1 to {MAX_WIDTH}"
            )
        widths.append(width)
        splits.append(SPLITS.index(line.split))
        numbers.append(line.number)
        text_sources.append(TEXT_SOURCES.index(line.text_source))
        # The copy frees the compressor's worst-case allocation, five times the size of the result.
        fields["image"].append(bytes(memoryview(compressor.compress(encode_image(line.image, codec)))))
        for name in TEXT_FIELDS:  # a value can be a file name that is not valid UTF-8
            fields[name].append((getattr(line, name) or "").encode(errors="backslashreplace"))

    arrays: dict[str, np.ndarray] = {"width": np.array(widths, np.uint16), "split": np.array(splits, np.uint8)}
    for name, values in fields.items():
        arrays[f"{name}/ends"] = np.cumsum([len(value) for value in values], dtype=np.int64)
        arrays[f"{name}/bytes"] = np.frombuffer(b"".join(values), np.uint8)
        values.clear()
    digest, buffer = hashlib.sha256(), io.BytesIO()
    with h5py.File(buffer, "w") as file:  # HDF5 does not recover from a failed write, so Python writes the file
        for name in list(arrays):
            file.create_dataset(name, data=arrays[name], track_times=False)
            digest.update(arrays.pop(name).data)
        # These arrays are optional and outside the digest, because they do not affect training.
        for name, array in (("number", np.array(numbers, np.uint32)), ("source", np.array(text_sources, np.uint8))):
            if array.any():
                file.create_dataset(name, data=array, track_times=False)
        file.attrs.update(format=FORMAT_VERSION, codec=codec, digest=digest.hexdigest())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
    return len(widths)


def make_corrupt_shard_error(path: Path, cause: object) -> UserError:
    return UserError(f"{path}: corrupt shard ({cause}); restore it from a backup, or recreate the dataset")


@contextmanager
def open_shard(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            if file.attrs["format"] > FORMAT_VERSION or file.attrs["codec"] not in (GRAY_CODEC, INK_CODEC):
                raise UserError(f"{path}: its format is newer than this release supports; upgrade htrkit")
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise make_corrupt_shard_error(path, error) from error

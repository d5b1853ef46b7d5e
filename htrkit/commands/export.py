"""`htrkit export`: write a dataset as PNG files with a table per split, or as Parquet files."""

import filecmp
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from PIL import Image

from htrkit.core.array_types import Indices, Pixels
from htrkit.core.console import track_progress
from htrkit.core.errors import UserError, require_choice
from htrkit.core.filesystem import StrPath, create_staging_directory, list_visible_entries, lock_directory, move_output
from htrkit.core.formatting import format_count
from htrkit.core.output_ledger import require_replaceable
from htrkit.core.paths import make_file_name
from htrkit.core.table_cells import format_table_row
from htrkit.data.dataset import Dataset, split_into_chunks
from htrkit.data.line import SPLITS
from htrkit.data.preview import load_preview_images
from htrkit.readers.output_markers import mark_outputs
from htrkit.writers.parquet import STRING_COLUMNS, write_parquet

_LINES_PER_CHUNK = 128
_PARQUET_NAMES = {"train": "train.parquet", "val": "validation.parquet", "test": "test.parquet"}


@dataclass(frozen=True)
class ExportResult:
    path: Path
    lines: int


def export(data: StrPath, output: StrPath, *, format: str = "png", force: bool = False) -> ExportResult:
    """Write a dataset in a layout that `import_lines` reads. Synthetic lines get a background.

    `format` is "png" for images with a TSV per split, or "parquet". `force` replaces only unchanged outputs of htrkit.
    """
    require_choice("format", format, ("png", "parquet"))
    dataset, output_directory = Dataset(data), Path(output)
    with lock_directory(output_directory, [dataset.path]):
        if (has_entries := bool(list_visible_entries(output_directory))) and not force:
            raise UserError(
                f"{output_directory}: is not empty; specify another --output, or pass --force to replace an export"
            )
        with create_staging_directory(output_directory) as staging_directory:
            (_write_images_and_tables if format == "png" else _write_parquet_files)(dataset, staging_directory)
            staged_paths = {
                output_directory / ("images" if path.suffix == ".png" else "") / path.name: path
                for path in sorted(staging_directory.iterdir(), key=lambda path: path.suffix)  # tables come last
            }
            table_names = _PARQUET_NAMES.values() if format == "parquet" else ()
            stale_paths = {output_directory / name for name in table_names} - staged_paths.keys()
            require_replaceable(
                [*staged_paths, *stale_paths],
                force,
                lambda path: path in staged_paths and filecmp.cmp(path, staged_paths[path], shallow=False),
            )
            mark_outputs(output_directory, staged_paths if has_entries else [output_directory])
            for path, staged_path in staged_paths.items():
                path.parent.mkdir(exist_ok=True)
                move_output(staged_path, path)
            for path in stale_paths:
                path.unlink(missing_ok=True)
    return ExportResult(output_directory, len(dataset))


def _write_images_and_tables(dataset: Dataset, directory: Path) -> None:
    for split in SPLITS:
        (directory / f"{split}.tsv").touch()
    for split, indices, names, images in _encode_chunks(dataset):
        with (directory / f"{split}.tsv").open("a", encoding="utf-8", newline="\n") as table:
            for name, image, text in zip(names, images, dataset.read_strings("text", indices), strict=True):
                (directory / name).write_bytes(image)
                table.write(format_table_row([f"images/{name}", text]) + "\n")


def _write_parquet_files(dataset: Dataset, directory: Path) -> None:
    for split, chunks in groupby(_encode_chunks(dataset), lambda chunk: chunk[0]):
        tables = (
            {
                "image": [{"bytes": image, "path": name} for name, image in zip(names, images, strict=True)],
                **{column: dataset.read_strings(column, indices) for column in STRING_COLUMNS},
            }
            for _, indices, names, images in chunks
        )
        write_parquet(directory / _PARQUET_NAMES[split], tables)


def _encode_chunks(dataset: Dataset) -> Iterator[tuple[str, Indices, list[str], list[bytes]]]:
    """Yield the split, the line indices, the file names and the PNG files of each chunk."""
    used_names: set[str] = set()
    with ThreadPoolExecutor(os.cpu_count()) as pool, track_progress("export") as update_progress:
        for split in SPLITS:
            for indices in split_into_chunks(dataset.get_split_indices(split), _LINES_PER_CHUNK):
                names = [_reserve_file_name(line_id, used_names) for line_id in dataset.read_strings("id", indices)]
                yield split, indices, names, list(pool.map(_encode_png, load_preview_images(dataset, indices)))
                update_progress(len(used_names) / len(dataset), format_count(len(used_names), "line"))


def _encode_png(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _reserve_file_name(line_id: str, used_names: set[str]) -> str:
    """Return a file name that is unique on case-insensitive file systems too, and add its stem to `used_names`."""
    name = make_file_name(line_id)
    while name.lower() in used_names:
        name = f"{name}~{len(used_names)}"
    used_names.add(name.lower())
    return f"{name}.png"

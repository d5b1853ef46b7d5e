"""The parts from which an output file is assembled: one for each group of lines."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class StoredFragment:
    read_text: Callable[[], str]  # lazy, so that one fragment is in memory at a time
    image_path: Path | None  # contains `LineGroup.encoded_image`
    source_path: Path | None  # the file that contains the page's image
    frame_index: int  # of the page in `source_path`
    temporary_directory: Path  # removed after the assembly


def write_strings(path: Path, strings: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(strings)

"""Mark htrkit's outputs, so that they are not read as part of a source that contains them."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from htrkit.core.archives import read_bytes

OUTPUT_MARKER_FILE = ".htrkit-outputs"  # one JSON string per row: a path relative to the marker's directory


def mark_outputs(directory: Path, paths: Iterable[Path]) -> None:
    """Mark `paths`, which are `directory` itself or paths under it. Call this before writing them."""
    directory.mkdir(parents=True, exist_ok=True)
    names = {Path(os.path.relpath(path, directory)).as_posix() for path in paths} - read_output_names(directory)
    with (directory / OUTPUT_MARKER_FILE).open("a", encoding="ascii") as file:
        file.writelines(f"\n{json.dumps(name)}" for name in sorted(names))


def read_output_names(directory: Path) -> set[str]:
    names = set()
    with suppress(OSError):
        for row in read_bytes(directory / OUTPUT_MARKER_FILE).split(b"\n"):
            with suppress(ValueError):  # a killed process can leave an incomplete row
                names.add(str(json.loads(row)))
    return names

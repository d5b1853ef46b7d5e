"""The names of pages and line images, from which every command derives its line ids."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from htrkit.readers.file_index import normalize_name


def make_unique_names(paths: Sequence[Path], stems: Sequence[str] | None = None) -> list[str]:
    """Return a name for each of `paths`: its stem, prefixed with its directories if another has the same stem.

    Names that still collide get the file's suffix, and then a counter.
    """
    names = [path.stem for path in paths] if stems is None else list(stems)

    def find_collisions() -> list[int]:
        counts = Counter(map(normalize_name, names))
        return [index for index, name in enumerate(names) if counts[normalize_name(name)] > 1]

    if not (directories := {index: paths[index].parent.resolve() for index in find_collisions()}):
        return names
    common_directory = os.path.commonpath(list(directories.values()))
    for index, directory in directories.items():
        names[index] = "_".join([*directory.relative_to(common_directory).parts, names[index]])
    for index in find_collisions():
        names[index] += f"_{paths[index].suffix[1:]}"
    counts = Counter[str]()
    for index in sorted(find_collisions(), key=lambda index: paths[index].absolute()):
        counts[key := normalize_name(names[index])] += 1
        names[index] += f"~{counts[key]}"
    return names

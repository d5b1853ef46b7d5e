"""Import and render the datasets on which the built-in recognizer is trained."""

import csv
from collections import defaultdict
from pathlib import Path

import htrkit

_PAGE_COLLECTIONS_WITHOUT_ALIGNED_SPLITS = ("stanford",)  # its pages overlap the test split of en-stanford
_CHARACTERS_PER_RENDERED_LINE = 34


def prepare_datasets(source_directory: Path, font_directory: Path, data_directory: Path) -> None:
    """Write lines/, pages/ and rendered/ in `data_directory`. docs/builtin.md describes `source_directory`."""
    for path in sorted([*source_directory.glob("hands/*/"), *source_directory.glob("lines/*/")]):
        htrkit.import_lines(path, output=data_directory / "lines" / path.name)
    page_paths = defaultdict(list)
    with (source_directory / "layout" / "splits.tsv").open(encoding="utf-8") as file:
        for relative_path, split in csv.reader(file, delimiter="\t"):
            name = Path(relative_path).parent.name
            if split == "train" and name not in _PAGE_COLLECTIONS_WITHOUT_ALIGNED_SPLITS:
                page_paths[name].append(source_directory / "layout" / relative_path)
    for name, paths in page_paths.items():
        htrkit.import_lines(paths, output=data_directory / "pages" / name)
    for seed, (name, line_count, text) in enumerate(
        [("books", 50_000, source_directory / "text"), ("words", 15_000, None)]
    ):
        htrkit.render(
            "all",
            lines=line_count,
            characters=_CHARACTERS_PER_RENDERED_LINE,
            text=text,
            fonts=font_directory,
            seed=seed,
            output=data_directory / "rendered" / name,
        )

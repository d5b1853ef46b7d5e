"""The output formats, keyed by the value of `--format`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from htrkit.core.array_types import Pixels
from htrkit.document.line_group import LineGroup
from htrkit.writers import html, pdf, plain_text
from htrkit.writers.fragments import StoredFragment


@dataclass(frozen=True)
class FileWriter:
    """Writes all inputs to one file. Each group of lines becomes a fragment, so a killed process can resume."""

    format_fragment: Callable[[LineGroup], str]
    assemble: Callable[[Sequence[StoredFragment], Path, str], None]  # (fragments, path, description of the model)
    encode_page_image: Callable[[Path, int, Pixels], bytes] | None = None  # (path, frame index, decoded page)


@dataclass(frozen=True)
class OutputFormat:
    file_writer: FileWriter | None = None  # None: one XML file per page
    default_output: Path | None = None  # None: the fragments go to a stream
    requires_pages: bool = False
    preserves_existing_text: bool = True
    shows_every_line: bool = False  # needs the image and the words of each line, also of those with a text


FORMATS = {
    "tsv": OutputFormat(FileWriter(plain_text.format_table, plain_text.assemble), preserves_existing_text=False),
    "txt": OutputFormat(FileWriter(plain_text.format_rows, plain_text.assemble)),
    "alto": OutputFormat(default_output=Path("transcribed"), requires_pages=True),
    "page": OutputFormat(default_output=Path("transcribed"), requires_pages=True),
    "pdf": OutputFormat(
        FileWriter(pdf.format_fragment, pdf.assemble, pdf.encode_page_image),
        Path("transcribed.pdf"),
        requires_pages=True,
        shows_every_line=True,
    ),
    "html": OutputFormat(
        FileWriter(html.format_fragment, html.assemble), Path("transcribed.html"), shows_every_line=True
    ),
}

"""Read plain or compressed text files, stripping Project Gutenberg boilerplate."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import zstandard

from htrkit.core.errors import SkippedItem, UserError, make_no_usable_input_error
from htrkit.core.paths import find_files
from htrkit.text.normalization import normalize_text
from htrkit.text.starter_text import LANGUAGES

MAX_CORPUS_BYTES = 500_000_000  # total after decompression; splitting the text uses up to eight times this in memory

_HEADER_BYTES = 20_000
_LATIN_1_HEADER = re.compile(rb"^Character set encoding: *(ISO[- ]?8859-1\b|(ISO[- ])?Latin[- ]?1)", re.I | re.M)
_LANGUAGE_HEADER = re.compile(r"^Language: *(\w+)", re.M)
_START_MARKER = re.compile(
    r"^ *(\*+ ?START OF (THE|THIS) (COPYRIGHTED )?PROJECT GUTENBERG([^*]{0,300}\*+)?"
    r"|\*END\*? ?THE SMALL PRINT).*",
    re.I | re.M,
)
_END_MARKER = re.compile(r"^[ *]*END OF (THE |THIS )?(COPYRIGHTED )?PROJECT GUTENBERG", re.I | re.M)
_BOILERPLATE = re.compile(r"gutenberg|https?://|www\.|\be-?(text|book)|proofread|transcriber|trascrittore", re.I)
_CREDIT = re.compile(r"\s*(produced|prepared|transcribed|scanned|digitized) (by|from)", re.I)
_ANNOTATION = re.compile(r"\[[^\[\]]{0,2000}\]")  # illustrations, footnotes and footnote references
_MARKUP = re.compile(r"[_=*|~]|</?[a-z]{1,3}>")
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        member_names = [name for name in archive.namelist() if name.lower().endswith(".txt")]
        if len(member_names) != 1:
            raise zipfile.BadZipFile(f"expected one .txt member, found {len(member_names)}")
        return archive.open(member_names[0])


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstandard.open,
    ".zip": _open_zip,
}
_TEXT_SUFFIXES = (".txt", ".utf-8", *_OPENERS)
_READ_ERRORS = (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, zstandard.ZstdError)


@dataclass(frozen=True)
class CorpusFile:
    path: Path
    language: str | None
    paragraphs: list[str]


def read_corpus_files(
    roots: Sequence[Path], languages: Sequence[str]
) -> tuple[dict[str, list[str]], list[SkippedItem]]:
    """Return the paragraphs under `roots` for each code in `languages`, and the skipped files."""
    files, skipped = _read_files(roots, {*languages, *LANGUAGES})
    if len(languages) == 1:
        # Files of unknown language are assigned the requested language. If no file qualifies, all files are.
        matching_languages = {file.language for file in files} & {languages[0], None}
        files = [
            replace(file, language=languages[0])
            if file.language in matching_languages or not matching_languages
            else file
            for file in files
        ]
    paragraphs: dict[str, list[str]] = {code: [] for code in languages}
    for file in files:
        if file.language in paragraphs:
            paragraphs[file.language] += file.paragraphs
        elif file.language:
            skipped.append(SkippedItem(str(file.path), f"language {file.language} was not requested"))
        else:
            skipped.append(SkippedItem(str(file.path), "unknown language; move it to a directory such as fr/"))
    for code in languages:
        if not paragraphs[code]:
            hint = f"pass --text a file or directory named {code}" if files else "pass a different --text"
            raise make_no_usable_input_error(f"no usable text for {code}; {hint}", skipped)
    return paragraphs, skipped


def _read_files(roots: Sequence[Path], language_codes: Set[str]) -> tuple[list[CorpusFile], list[SkippedItem]]:
    """Read every text file. Its language is the last path component in `language_codes`, else the header's."""
    files, skipped, remaining_capacity = [], [], MAX_CORPUS_BYTES
    for path, path_stems in find_text_files(roots):
        path_languages = [stem for stem in path_stems if stem in language_codes]
        try:
            text = _read_text(path, remaining_capacity)
        except ValueError as error:
            skipped.append(SkippedItem(str(path), str(error)))
            continue
        remaining_capacity -= len(text)
        if paragraphs := list(extract_paragraphs(text)):
            language = path_languages[-1] if path_languages else parse_declared_language(text)
            files.append(CorpusFile(path, language, paragraphs))
        else:
            skipped.append(SkippedItem(str(path), "contains no text to render"))
    return files, skipped


def find_text_files(roots: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each text file with the stems of the path components that may name its language, outermost first."""
    for root in roots:
        for path in find_files(root, _TEXT_SUFFIXES, "text files"):
            components = (*root.absolute().parts[-2:], *path.relative_to(root).parts)
            yield path, [component.partition(".")[0] for component in components]


def extract_paragraphs(text: str) -> Iterator[str]:
    """Yield the unwrapped, normalized paragraphs of `text`, without Project Gutenberg boilerplate."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\N{SOFT HYPHEN}", "").replace("\N{NO-BREAK SPACE}", " ")
    start, end = _START_MARKER.search(text, 0, _HEADER_BYTES), _END_MARKER.search(text)
    if start or end:
        paragraphs = _split_gutenberg_body(text[start.end() if start else 0 : end.start() if end else None])
    else:
        paragraphs = iter(_PARAGRAPH_BREAK.split(text))
    return filter(None, map(normalize_text, paragraphs))


def _split_gutenberg_body(body: str) -> Iterator[str]:
    for paragraph in _PARAGRAPH_BREAK.split(_ANNOTATION.sub("", body)):
        if not (_BOILERPLATE.search(paragraph) or _CREDIT.match(paragraph)) and re.search(r"\w", paragraph):
            yield re.sub("--+", "—", _MARKUP.sub("", paragraph))


def _read_text(path: Path, capacity: int) -> str:
    """Return the text of `path`. Raise `UserError` if its file size or decoded length exceeds `capacity`."""
    blocks, file_size = [], path.stat().st_size
    for block in read_text_blocks(path, 1 << 20):
        if file_size > capacity or len(block) > capacity:
            raise UserError(
                f"{path}: the total text exceeds the {MAX_CORPUS_BYTES // 10**6:,} MB limit; pass less text"
            )
        blocks.append(block)
        file_size, capacity = 0, capacity - len(block)  # the file size is checked with the first block only
    return "".join(blocks)


def read_text_blocks(path: Path, block_size: int = _HEADER_BYTES) -> Iterator[str]:
    """Yield blocks of about `block_size` characters, ending at line boundaries. Raise `ValueError` if unreadable."""
    open_file = _OPENERS.get(path.suffix.lower(), lambda path: path.open("rb"))
    try:
        with open_file(path) as file:
            encoding = "latin-1" if _LATIN_1_HEADER.search(file.read(_HEADER_BYTES)) else "utf-8-sig"
        with io.TextIOWrapper(open_file(path), encoding) as stream:
            while block := stream.read(block_size) + stream.readline(block_size):
                if "\0" in block:
                    raise ValueError("is not UTF-8 text (it contains NUL bytes); save it as UTF-8")
                yield block
    except UnicodeDecodeError as error:
        raise ValueError("is not UTF-8; save it as UTF-8") from error
    except _READ_ERRORS as error:
        raise ValueError(f"cannot be read ({error}); download or extract it again") from error


def parse_declared_language(text: str) -> str | None:
    """Return the code of the starter language named in the "Language:" header of `text`, or None."""
    match = _LANGUAGE_HEADER.search(text, 0, _HEADER_BYTES)
    return next((code for code, name in LANGUAGES.items() if match and match[1] == name), None)

"""Read the benchmark corpora in the directory layouts in which they are distributed."""

import html
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from htrkit.core.console import log_message
from htrkit.core.errors import InvalidInputError, UserError
from htrkit.document.geometry import LineGeometry, create_box, create_empty_points
from htrkit.formats.xml_tree import parse_numbers, parse_xml
from htrkit.readers.file_index import FileIndex
from htrkit.readers.records import LineRecord, ScanResult, read_text
from htrkit.readers.splits import is_split_list, parse_page_name, parse_split_name
from htrkit.text.normalization import normalize_text

_RIMES_VALIDATION_PARAGRAPHS = 100  # taken from the end of the training set
_IAM_LINE_PATTERN = re.compile(r"^([a-z]\d\d-\w+-\d+) (?:ok|err)(?: -?\d+){6} (.*)$", re.MULTILINE)
_IAM_FORM_PATTERN = re.compile(r"[a-z]\d\d-\d{3}[a-z]?")
_WASHINGTON_TOKENS = {
    **{"pt": ".", "cm": ",", "mi": "-", "qo": ":", "sq": ";", "qt": "'", "bl": "(", "br": ")", "sl": "/"},
    **{"s": "ſ", "GW": "G.W.", "et": "&", "lb": "£"},
    **{name: name for name in ("1st", "2nd", "3rd", *"0123456789", *(f"{digit}th" for digit in range(10)))},
}
_HISTDB_TOKENS = {f"s_{name}": text for name, text in _WASHINGTON_TOKENS.items()} | {"pt": ".", "et": "&", "eq": "-"}
_PRIVATE_USE_START, _PRIVATE_USE_COUNT = 0xF0000, 0xFFFE  # Unicode plane 15


@dataclass(frozen=True)
class BenchmarkCorpus:
    name: str
    scan: ScanResult
    split_directory: Path | None = None  # contains the standard split lists, if the records have no split


@dataclass(frozen=True)
class CorpusFiles:
    file_index: FileIndex
    image_index: FileIndex
    encoding: str

    def match_images(
        self,
        texts: Iterable[tuple[str, str]],
        get_page_name: Callable[[str], str] = parse_page_name,
        preferred_directory: str = "",
    ) -> ScanResult:
        """Pair each (id, text) with the image whose stem is the id, preferring one under `preferred_directory`."""
        scan = ScanResult()
        for line_id, text in texts:
            if candidates := self.image_index.find_images_by_stem(line_id):
                path = min(candidates, key=lambda candidate: preferred_directory not in candidate.parts)
                scan.records.append(
                    LineRecord(line_id, path, normalize_text(text) or None, path.name, page=get_page_name(line_id))
                )
            else:
                scan.add_skipped(line_id, "no such image; extract the images too, or pass --images DIRECTORY")
        return scan

    def read_rows(self, path: Path) -> Iterator[tuple[str, str]]:
        """Split each row at its first space into (id, remainder)."""
        rows = (row.strip().partition(" ") for row in read_text(path, self.encoding).split("\n"))
        return ((line_id, remainder) for line_id, _, remainder in rows if line_id)

    def find_split_directory(self, *endings: str) -> Path | None:
        """Return the first directory of split lists whose path ends with one of `endings`, tried in order."""
        directories = [path.parent for path in self.file_index.files if is_split_list(path)]
        matches = (path for ending in endings for path in directories if path.as_posix().lower().endswith(ending))
        return next(matches, None)

    def find_unique_file(self, subpath: str) -> Path | None:
        paths = self.file_index.find_by_subpath(subpath)
        if len(paths) > 1:
            raise UserError(
                f"{self.file_index.root}: contains several corpora ({paths[0]}, {paths[1]}); import each separately"
            )
        return paths[0] if paths else None


def read_benchmark_corpus(files: CorpusFiles) -> BenchmarkCorpus | None:
    """Return the first corpus whose layout matches `files`, or None."""
    readers = (_read_histdb, _read_rodrigo, _read_line_text_files, _read_lam, _read_rimes_paragraphs, _read_iam)
    return next(filter(None, (reader(files) for reader in readers)), None)


def _read_iam(files: CorpusFiles) -> BenchmarkCorpus | None:
    """Prefer the XML files of the forms: lines.txt tokenizes punctuation, which changes error rates."""
    texts, scan = dict[str, str](), ScanResult()
    for path in files.file_index.find_by_suffix(".xml"):
        try:
            if _IAM_FORM_PATTERN.fullmatch(path.stem) and (form := parse_xml(path)).tag == "form":
                texts |= {line.get("id", ""): html.unescape(line.get("text", "")) for line in form.iter("line")}
        except InvalidInputError as error:
            scan.add_skipped(path, str(error))
    name = "IAM (text from its XML)"
    for path in [] if texts else files.file_index.find_by_subpath("lines.txt"):
        rows = _IAM_LINE_PATTERN.findall(read_text(path, "latin-1"))
        texts |= {line_id: text.replace("|", " ") for line_id, text in rows}
        name = "IAM (text from lines.txt, with tokenized punctuation)"
    if not texts:
        return None
    scan.extend(files.match_images(texts.items()))
    aachen_lists = files.file_index.find_by_subpath("train.uttlist")
    return BenchmarkCorpus(name, scan, aachen_lists[0].parent if aachen_lists else files.find_split_directory(""))


def _read_line_text_files(files: CorpusFiles) -> BenchmarkCorpus | None:
    """Read Bentham or line-level RIMES, which have one text file per line."""
    for name, subpath in (("Bentham", "Partitions/TrainLines.lst"), ("RIMES", "Sets/TrainLines.txt")):
        if train_list := files.find_unique_file(subpath):
            paths = [path for path in files.file_index.find_by_suffix(".txt") if path.parent.name == "Transcriptions"]
            texts = [(path.stem, read_text(path, files.encoding)) for path in paths]
            if name == "RIMES":
                texts = [(line_id, _remove_rimes_markers(text)) for line_id, text in texts]
                return BenchmarkCorpus(name, files.match_images(texts), train_list.parent)
            plain_texts = ((line_id, html.unescape(text).replace("<gap/>", " ")) for line_id, text in texts)
            scan = files.match_images(plain_texts, lambda line_id: "_".join(line_id.split("_")[:3]), "Lines")
            return BenchmarkCorpus(name, scan, train_list.parent)
    return None


def _remove_rimes_markers(text: str) -> str:
    """Keep the first reading of `¤{a/b}¤`, which can span lines. None of the markup is in the images."""
    text = re.sub(r"¤\{?([^/|¤{}]*)[/|][^¤}]*\}?¤|¤\{([^/|¤}]*)(?:[/|][^¤}]*)?(?:\}¤?|$)", r"\1\2", text)
    return re.sub(r"(?:[/|][^¤{}]*)?\}¤|¤\{?", "", text)


def _read_rimes_paragraphs(files: CorpusFiles) -> BenchmarkCorpus | None:
    paths = files.file_index.find_by_subpath("training_2011.xml", "eval_2011_annotated.xml")
    scan = ScanResult()
    for path in paths:
        try:
            pages = parse_xml(path).findall("*[@FileName]")
        except InvalidInputError as error:
            raise UserError(f"{path}: {error}; download it again") from None
        train_count = len(pages) - min(_RIMES_VALIDATION_PARAGRAPHS, len(pages) // 10)
        for page_index, page in enumerate(pages):
            split = "test" if path.name.lower().startswith("eval") else "train" if page_index < train_count else "val"
            page_scan = files.match_images([(Path(page.get("FileName")).stem, "")])
            scan.skipped += page_scan.skipped
            for paragraph in page_scan.records:
                for line_index, line in enumerate(page.iter("Line")):
                    edges = parse_numbers(*map(line.get, ("Left", "Top", "Right", "Bottom")))
                    polygon = create_box(*edges) if len(edges) == 4 else create_empty_points()
                    scan.records.append(
                        LineRecord(
                            id=f"{paragraph.id}_{line_index:02}",
                            image_path=paragraph.image_path,
                            text=normalize_text(_remove_rimes_markers(html.unescape(line.get("Value", "")))) or None,
                            origin=f"{paragraph.origin}#{line_index}",
                            split=split,
                            page=paragraph.id,
                            geometry=LineGeometry(polygon, create_empty_points(), None),
                        )
                    )
    return BenchmarkCorpus("RIMES", scan) if paths else None


def _read_lam(files: CorpusFiles) -> BenchmarkCorpus | None:
    if not (train_path := files.find_unique_file("split/basic/train.json")):
        return None
    scan = ScanResult()
    for path in sorted(train_path.parent.glob("*.json")):
        if split := parse_split_name(path.stem):
            try:
                rows = json.loads(read_text(path, files.encoding))
                split_scan = files.match_images((Path(row["img"]).stem, row["text"]) for row in rows)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UserError(
                    f"{path}: expected a LAM list of objects with img and text ({error!r}); download it again"
                ) from error
            scan.extend(ScanResult([replace(record, split=split) for record in split_scan.records], split_scan.skipped))
    return BenchmarkCorpus("LAM", scan)


def _read_rodrigo(files: CorpusFiles) -> BenchmarkCorpus | None:
    if not (path := files.find_unique_file("text/transcriptions.txt")):
        return None
    scan = files.match_images(files.read_rows(path))
    return BenchmarkCorpus("Rodrigo", scan, files.find_split_directory("partitions"))


def _read_histdb(files: CorpusFiles) -> BenchmarkCorpus | None:
    """Read Saint Gall, Parzival or Washington from IAM-HistDB."""
    if not (path := files.find_unique_file("ground_truth/transcription.txt")):
        return None
    unknown_tokens: dict[str, str] = {}
    # Saint Gall has a third field with the words of the printed edition, which is ignored.
    rows = [(line_id, remainder.partition(" ")[0]) for line_id, remainder in files.read_rows(path)]
    first_id = rows[0][0] if rows else ""
    name = "Saint Gall" if first_id.startswith("csg") else "Parzival" if first_id.startswith("d-") else "Washington"
    # Saint Gall marks punctuation with `pt` in its training split only, so every predicted one would be an error.
    symbols = _HISTDB_TOKENS | ({"pt": ""} if name == "Saint Gall" else {})
    texts = [(line_id, _decode_histdb_text(text, symbols, unknown_tokens)) for line_id, text in rows]
    if unknown_tokens:
        tokens = ", ".join(f"{token} U+{ord(symbol):X}" for token, symbol in sorted(unknown_tokens.items()))
        log_message(f"{name}: each of these tokens is stored as one private-use character: {tokens}")
    scan = files.match_images(texts, lambda line_id: parse_page_name(line_id).rstrip("ab"), "line_images_normalized")
    return BenchmarkCorpus(name, scan, files.find_split_directory("sets/cv1", "sets1", "sets"))


def _decode_histdb_text(encoded_text: str, symbols: dict[str, str], unknown_tokens: dict[str, str]) -> str:
    """Decode a transcription in which `|` separates words and `-` separates the tokens of a word.

    An unknown token is hashed to one private-use character and recorded in `unknown_tokens`.
    """

    def decode_token(token: str) -> str:
        if len(token) <= 1 or token in symbols:
            return symbols.get(token, token)
        code_point = _PRIVATE_USE_START + zlib.crc32(token.encode()) % _PRIVATE_USE_COUNT
        return unknown_tokens.setdefault(token, chr(code_point))

    return " ".join("".join(map(decode_token, word.split("-"))) for word in encoded_text.split("|"))

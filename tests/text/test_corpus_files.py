import bz2
import gzip
import io
import lzma
import zipfile

import pytest
import zstandard

from htrkit import UserError
from htrkit.text import corpus_files
from htrkit.text.corpus_files import read_corpus_files

BOOK_TEMPLATE = """The Project Gutenberg EBook of Le Héron

Language: French
Character set encoding: {encoding}

{start}

Produced by Somebody Kind

Le héron _très_ maigre attendait
près du moulin[1]--sans bouger.

[Illustration: un héron

et un moulin]

   *   *   *

Il pêchait   à l'aube.

{end}

Licence terms follow here.
"""
EXPECTED_PARAGRAPHS = ["Le héron très maigre attendait près du moulin—sans bouger.", "Il pêchait à l'aube."]
MARKERS = [
    ("*** START OF THIS PROJECT GUTENBERG EBOOK LE HÉRON ***", "End of Project Gutenberg's Le Héron"),
    ("***START OF THE PROJECT GUTENBERG EBOOK LE\nHÉRON***", "***END OF THE PROJECT GUTENBERG EBOOK***"),
    ("*END*THE SMALL PRINT! FOR PUBLIC DOMAIN ETEXTS*END*", "End of the Project Gutenberg Etext"),
]


def compress_zip(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("book.txt", data)
    return buffer.getvalue()


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(("start", "end"), MARKERS)
@pytest.mark.parametrize(("declared_encoding", "codec"), [("ISO-8859-1", "latin-1"), ("UTF-8", "utf-8-sig")])
def test_gutenberg_boilerplate_and_markup_are_removed(tmp_path, start, end, declared_encoding, codec):
    text = BOOK_TEMPLATE.format(encoding=declared_encoding, start=start, end=end).replace("\n", "\r\n")
    assert read_corpus_files([write_file(tmp_path / "1.txt", text.encode(codec))], ["fr"]) == (
        {"fr": EXPECTED_PARAGRAPHS},
        [],
    )


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", zstandard.compress),
        ("zip", compress_zip),
    ],
)
def test_compressed_text_is_read_and_a_truncated_file_is_skipped(tmp_path, suffix, compress):
    data = compress("e\u0301te\u0301 [x] a_b".encode())
    write_file(tmp_path / f"complete.txt.{suffix}", data)
    truncated_path = write_file(tmp_path / f"truncated.txt.{suffix}", data[:8])
    paragraphs, skipped = read_corpus_files([tmp_path], ["fr"])
    assert paragraphs == {"fr": ["été [x] a_b"]}
    assert [item.source for item in skipped] == [str(truncated_path)]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [(b" \n", "no text"), ("été".encode("latin-1"), "not UTF-8"), ("ete".encode("utf-16-le"), "not UTF-8")],
)
def test_error_names_the_unusable_file_and_the_cause(tmp_path, data, expected_message):
    with pytest.raises(UserError, match=rf"book\.txt: .*{expected_message}"):
        read_corpus_files([write_file(tmp_path / "book.txt", data)], ["fr"])


def test_language_is_inferred_from_directory_file_name_or_header(tmp_path):
    write_file(tmp_path / "de" / "1.txt", b"Reiher")
    write_file(tmp_path / "it.txt", b"airone")
    write_file(
        tmp_path / "2.txt", BOOK_TEMPLATE.format(encoding="UTF-8", start=MARKERS[0][0], end=MARKERS[0][1]).encode()
    )
    unknown_language_path = write_file(tmp_path / "3.txt", b"heron")
    paragraphs, skipped = read_corpus_files([tmp_path], ["de", "fr", "it"])
    assert paragraphs == {"de": ["Reiher"], "fr": EXPECTED_PARAGRAPHS, "it": ["airone"]}
    assert [item.source for item in skipped] == [str(unknown_language_path)]
    assert read_corpus_files([tmp_path], ["de"])[0] == {"de": ["heron", "Reiher"]}
    with pytest.raises(UserError, match="no usable text for es"):
        read_corpus_files([tmp_path], ["de", "es"])


def test_decompressed_text_over_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_files, "MAX_CORPUS_BYTES", 1000)
    with pytest.raises(UserError, match=r"big\.gz: the total text exceeds"):
        read_corpus_files([write_file(tmp_path / "big.gz", gzip.compress(b"word " * 300))], ["en"])


def test_boilerplate_is_removed_from_real_books(shared_data_directory):
    paragraphs, skipped = read_corpus_files([shared_data_directory / "text"], ["de", "en", "es", "fr", "it"])
    assert not skipped
    for language_paragraphs in paragraphs.values():
        text = " ".join(language_paragraphs).lower()
        assert len(text) > 500_000
        assert not [
            substring for substring in ("gutenberg", "http", "prepared by chuck", "_", "ã", "[") if substring in text
        ]

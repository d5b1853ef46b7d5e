import pytest

from htrkit import UserError
from htrkit.readers.tables import read_table

CANONICAL_TSV = 'im/a, b.png\t"Oui", dit-il\nim/é.JPG\tété; fin\nim/c.png\t\n'


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CANONICAL_TSV.replace("\n", "\r\n"),
        "My lines\n\nimage\ttext\n" + CANONICAL_TSV.replace("\n", "\n\t\n"),
        CANONICAL_TSV.replace("/", "\\").replace("été", " e\u0301te\u0301\u200b").replace("png\t\n", "png"),
        '"im/a, b.png","""Oui"", dit-il"\nim/é.JPG,été; fin\nim/c.png,\n',
        'path;text\nim/a, b.png;"""Oui"", dit-il"\nim/é.JPG;"été; fin"\nim/c.png;\n',
        '"im/a, b.png"\t"""Oui"", dit-il"\n"im/é.JPG"\t"été; fin"\n"im/c.png"\t""\n',
        '"Oui", dit-il\tim/a, b.png\nété; fin\tim/é.JPG\n\tim/c.png\n',
        'text,image\n"""Oui"", dit-il","im/a, b.png"\nété; fin,im/é.JPG\n,im/c.png\n',
        'im/a, b.png\t"""Oui"", dit-il"\nim/é.JPG\tété; fin\nim/c.png\t\n',
        'im/a, b.png "Oui", dit-il\nim/é.JPG été; fin\nim/c.png \n',
        'n\tText\tfile\n1\t"Oui", dit-il\tim/a, b.png\n2\tété; fin\tim/é.JPG\n3\t\tim/c.png\n',
    ],
)
def test_table_dialects_yield_the_same_records(content, tmp_path):
    (tmp_path / "train.tsv").write_bytes(content.encode())
    records = read_table(tmp_path / "train.tsv", None, "utf-8").records
    assert [(record.origin, record.text) for record in records] == [
        ("im/a, b.png", '"Oui", dit-il'),
        ("im/é.JPG", "été; fin"),
        ("im/c.png", None),
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_wrong_encoding_raises_and_the_correct_one_is_read(encoding, tmp_path):
    (tmp_path / "train.tsv").write_text(CANONICAL_TSV, encoding=encoding)
    with pytest.raises(UserError, match="--encoding"):
        read_table(tmp_path / "train.tsv", None, "utf-8")
    assert read_table(tmp_path / "train.tsv", None, encoding).records[1].text == "été; fin"


def test_row_with_an_unnamed_column_is_skipped(tmp_path):
    (tmp_path / "train.tsv").write_text("a.png\t17\tthe text\n")
    scan = read_table(tmp_path / "train.tsv", None, "utf-8")
    assert not scan.records
    assert scan.skipped[0].source.endswith("train.tsv:1")


@pytest.mark.parametrize(
    ("texts", "is_ambiguous"),
    [(['"Oui"', "a"], False), (['"a, b"', "c, d"], False), (['"a, b"', "c"], True), (['"a ""b"""', 'c "d"'], True)],
)
def test_enclosing_quotes_are_text_unless_ambiguous(tmp_path, texts, is_ambiguous):
    (tmp_path / "train.tsv").write_text("".join(f"a.png\t{text}\n" for text in texts))
    if is_ambiguous:
        with pytest.raises(UserError, match="save the table as CSV"):
            read_table(tmp_path / "train.tsv", None, "utf-8")
    else:
        assert [record.text for record in read_table(tmp_path / "train.tsv", None, "utf-8").records] == texts

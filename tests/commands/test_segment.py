import shutil
from pathlib import Path

import numpy as np
import pytest
from lxml import etree
from PIL import Image

import htrkit
from htrkit.imaging import decoding, pdf_pages
from tests.page_factories import write_files
from tests.scan_factories import render_scan

# A one-page PDF whose encryption dictionary matches no empty password.
ENCRYPTED_PDF = (
    b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
    b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj\n"
    b"4 0 obj<</Filter/Standard/V 1/R 2/P -4/O(" + b"o" * 32 + b")/U(" + b"u" * 32 + b")>>endobj\n"
    b"trailer<</Root 1 0 R/Encrypt 4 0 R/ID[(a)(a)]>>\n%%EOF"
)


def make_scan(row_count=3, **options):
    return Image.fromarray(render_scan(row_count=row_count, **options)[0])


def count_lines(directory):
    paths = sorted(directory.rglob("*.xml"))
    return {path.relative_to(directory).as_posix(): len(etree.parse(path).findall(".//{*}TextLine")) for path in paths}


@pytest.mark.parametrize("xml_format", ["alto", "page"])
def test_output_can_be_imported_and_has_an_overlay(run_cli, xml_format):
    write_files(Path("scans"), {"lettre é.jpg": make_scan()})
    result = run_cli("segment", "scans", "--format", xml_format, "--overlay", "--json").json()
    assert (result["path"], result["pages"], result["lines"]) == ("segmented", 1, 3)
    assert "MainZone" in Path("segmented/lettre é.xml").read_text(encoding="utf-8")
    with Image.open("segmented/overlays/lettre é.overlay.jpg") as overlay:
        assert np.ptp(np.array(overlay), axis=2).max() > 100
    assert htrkit.import_lines("segmented", images="scans", output="lines").lines == 3


def test_pdf_and_tiff_pages_are_extracted_at_their_resolution(tmp_path):
    first, second = make_scan(2, column_width=420), make_scan(3, column_width=420)
    first.copy().save(tmp_path / "a.pdf", save_all=True, append_images=[second.copy()], resolution=150)
    first.save(tmp_path / "b.tif", save_all=True, append_images=[second])
    assert htrkit.segment(tmp_path, output=tmp_path).pages == 4
    assert count_lines(tmp_path) == {"a_0001.xml": 2, "a_0002.xml": 3, "b_0001.xml": 2, "b_0002.xml": 3}
    for name in ("a_0002.png", "b_0002.png"):
        with Image.open(tmp_path / name) as image:
            assert np.abs(np.array(image, int) - np.array(second)).mean() < 2
    resumed = htrkit.segment(tmp_path, output=tmp_path)  # the extracted images are not new sources
    assert (resumed.pages, resumed.resumed, resumed.skipped) == (4, 4, [])


def test_images_of_the_same_name_in_a_zip_stay_apart(tmp_path):
    write_files(tmp_path / "scans", {"a/1.png": make_scan(2), "b/1.png": make_scan(3), "b/1.jpg": make_scan(4)})
    htrkit.segment(shutil.make_archive(tmp_path / "scans", "zip", tmp_path / "scans"), output=tmp_path / "out")
    assert count_lines(tmp_path / "out") == {"a/1.xml": 2, "b/1.xml": 4, "b/1_png.xml": 3}


def test_bad_pages_are_named_and_the_others_are_segmented(run_cli, monkeypatch):
    for module in (decoding, pdf_pages):
        monkeypatch.setattr(module, "MAX_PAGE_PIXELS", 200_000)
    blank = Image.new("L", (60, 60), 230)
    write_files(
        Path("scans"), {"locked.pdf": ENCRYPTED_PDF, "cut.pdf": b"%PDF-1.4", "empty.tif": b"", "wall.png": blank}
    )
    make_scan(column_width=420).save("scans/book.pdf", save_all=True, append_images=[blank.resize((900, 900))])
    result = run_cli("segment", "scans")
    assert result.exit_code == 0
    for expected in (
        "locked.pdf: is an encrypted PDF",
        "cut.pdf: is a corrupt PDF",
        "empty.tif: not an image",
        "book.pdf, page 2: 900 × 900 exceeds the limit",
        "wall.png: no text lines found",
    ):
        assert expected in result.stdout
    assert count_lines(Path("segmented")) == {"book_0001.xml": 3, "wall.xml": 0}
    assert run_cli("segment", "scans/locked.pdf").exit_code == 2


def test_resuming_overwrites_nothing_without_force_and_never_a_foreign_file(tmp_path):
    scans = write_files(tmp_path / "scans", {"a.png": make_scan(2), "b.png": make_scan(2)})
    output = write_files(tmp_path / "out", {"b.xml": "<mine/>"})
    assert "no record of writing it" in htrkit.segment(scans, output=output).skipped[0].reason
    corrected = (output / "a.xml").read_text() + "<!-- corrected -->"
    (output / "a.xml").write_text(corrected)
    assert htrkit.segment(scans, output=output).resumed == 1
    with pytest.raises(htrkit.UserError, match="format page"):
        htrkit.segment(scans, format="page", output=output)
    make_scan(3).save(scans / "a.png")
    with pytest.raises(htrkit.UserError, match="another image"):
        htrkit.segment(scans, output=output)
    assert (output / "a.xml").read_text() == corrected
    with pytest.raises(htrkit.UserError, match="has changed since"):
        htrkit.segment(scans, output=output, force=True)
    (output / "a.xml").write_text(corrected.removesuffix("<!-- corrected -->"))
    htrkit.segment(scans, output=output, force=True)
    assert count_lines(output) == {"a.xml": 3, "b.xml": 0}

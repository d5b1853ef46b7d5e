"""End-to-end tests of transcribe: refreshing, resuming, unsegmented pages and the output formats."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pikepdf
import pypdfium2 as pdfium
import pytest
from lxml import etree, html
from PIL import Image

import htrkit
from htrkit.commands import transcribe as transcribe_command
from htrkit.document.page import Page, TextLine, TextRegion
from htrkit.inference import loading
from htrkit.models.serialization import read_weights, save_recognizer
from htrkit.readers.file_index import FileIndex
from htrkit.readers.pages import find_page_files, read_page
from htrkit.readers.records import ScanResult
from tests.factories import render_test_line
from tests.page_factories import (
    LINE_TEXTS,
    PAGE_SIZE,
    build_page_xml,
    get_line_geometry,
    render_page_image,
    write_files,
)
from tests.scan_factories import render_scan

for_each_format = pytest.mark.parametrize("xml_format", ["alto", "page"])


@pytest.fixture
def create_model(crnn_result, tmp_path):
    """A function that writes the test recognizer with some of its symbols replaced."""

    def save_model(name="model", **replacements):
        encoder, head = read_weights(crnn_result.path).load_recognizer()
        head.charset = head.charset.translate(str.maketrans(replacements))
        save_recognizer(path := tmp_path / f"{name}.safetensors", encoder, head, {})
        return path

    return save_model


@pytest.fixture
def segmented_names(monkeypatch):
    """Replace the detector, which cannot find the test glyphs. Returns the names of the pages that it is given."""
    names = []

    def segment_page(detector, pixels, name, image_path):
        names.append(name)
        scale = pixels.shape[1] / PAGE_SIZE[0]
        lines = [
            TextLine(f"l{index}", None, *(np.float32(points) * scale for points in get_line_geometry(index, text)))
            for index, text in enumerate(LINE_TEXTS)
        ]
        regions = (
            TextRegion(lines[0].polygon, tuple(lines[:2]), type="MainZone"),
            TextRegion(lines[2].polygon, (lines[2],), type="MarginTextZone"),
        )
        return Page(name, image_path, pixels.shape[::-1], regions if np.ptp(pixels) > 50 else ())

    monkeypatch.setattr(loading, "segment_page", segment_page)
    return names


def write_pages(directory, xml_format, names, texts=(None,) * 3):
    for name in names:
        content = build_page_xml(xml_format, f"{name}.png", texts)
        write_files(Path(directory), {f"{name}.xml": content, f"{name}.png": render_page_image()})


def write_pdf(path, images):
    images[0].save(path, save_all=True, append_images=images[1:], resolution=72, quality=95)


def read_output_page(path, image_directory="in"):
    (page_file,), _ = find_page_files(FileIndex(Path(path)), FileIndex(Path(image_directory)), ScanResult())
    return read_page(page_file)


def read_texts(path):
    return [line.text for line in read_output_page(path).lines]


def replace_in_file(path, old, new):
    content = Path(path).read_text(encoding="utf-8")
    assert old in content
    Path(path).write_text(content.replace(old, new), encoding="utf-8")


def find_in_pdf(path, page_index, text):
    """Return the (left, top, right, bottom) of `text` as fractions of the displayed page."""
    page = pdfium.PdfDocument(path)[page_index]
    text_page = page.get_textpage()
    start, count = text_page.search(text).get_next()
    boxes = np.array([text_page.get_charbox(index) for index in range(start, start + count)])
    converter = pdfium.PdfPosConv(page, (0, 0, 1000, 1000, 0))
    points = np.array([converter.to_bitmap(*point) for point in boxes.reshape(-1, 2).tolist()]) / 1000
    return np.concatenate([points.min(0), points.max(0)])


@for_each_format
def test_new_model_refreshes_predictions_and_preserves_corrections(create_model, run_cli, xml_format):
    write_pages("in", xml_format, "p", ["typed", None, None])
    run_cli("transcribe", create_model(), "in", "--format", xml_format, "-o", "first")
    replace_in_file("first/p.xml", LINE_TEXTS[1], "corrected")
    model = create_model("second", c="k")
    arguments = ("transcribe", model, "first", "--images", "in", "--format", xml_format, "-o", "second", "--json")
    result = run_cli(*arguments).json()
    assert (result["lines"], result["kept"]) == (1, 2)
    assert read_texts("second/p.xml") == ["typed", "corrected", "kabé"]
    assert [line.is_model_labeled for line in read_output_page("second/p.xml").lines] == [False, False, True]


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_same_command_updates_its_files_but_never_an_edited_one(create_model, run_cli, flags):
    write_pages("in", "alto", "pq")
    arguments = ("transcribe", create_model(), "in", "--format=alto", "--json")
    run_cli(*arguments)
    assert run_cli(*arguments).json()["resumed"] == 2
    replace_in_file("transcribed/p.xml", LINE_TEXTS[1], "corrected")
    create_model(c="k")
    result = run_cli(*arguments, *flags).json()
    assert [Path(item["source"]).name for item in result["skipped"]] == ["p.xml"]
    assert read_texts("transcribed/p.xml") == [LINE_TEXTS[0], "corrected", LINE_TEXTS[2]]
    assert read_texts("transcribed/q.xml")[2] == "kabé"


def test_other_model_or_image_needs_force_and_a_foreign_file_is_never_replaced(create_model, run_cli):
    write_pages("in", "alto", "p")
    write_pages("other", "alto", "p")
    write_files(Path(), {"other/p.png": render_page_image(LINE_TEXTS[:2]), "foreign/p.xml": "x", "table.tsv": "x"})
    model = create_model()
    run_cli("transcribe", model, "in", "--format=alto")
    for arguments in ((create_model("second"), "in"), (model, "other")):
        assert "--force" in run_cli("transcribe", *arguments, "--format=alto").stderr
    assert run_cli("transcribe", model, "other", "--format=alto", "--force").exit_code == 0
    assert run_cli("transcribe", model, "in", "--format=alto", "-o", "foreign", "--force").exit_code == 2
    assert run_cli("transcribe", model, "in", "-o", "table.tsv", "--force").exit_code == 2
    assert Path("foreign/p.xml").read_bytes() == Path("table.tsv").read_bytes() == b"x"


@pytest.mark.parametrize("output_format", ["txt", "alto", "pdf"])
def test_interrupted_call_resumes_without_repeating_pages(crnn_result, run_cli, monkeypatch, output_format):
    write_pages("in", "alto", "pqr")
    recognized_names, recognize_group = [], transcribe_command.recognize_group

    def recognize_and_interrupt_once(model, group, **options):
        recognized_names.append(group.page.name)
        if len(recognized_names) == 3:
            raise KeyboardInterrupt
        return recognize_group(model, group, **options)

    monkeypatch.setattr(transcribe_command, "recognize_group", recognize_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        htrkit.transcribe(crnn_result.path, "in", format=output_format, output="out/result")
    result = htrkit.transcribe(crnn_result.path, "in", format=output_format, output="out/result")
    assert (recognized_names, result.resumed, result.lines) == (list("pqrr"), 2, 9)
    if output_format == "txt":
        assert result.path.read_text(encoding="utf-8").split() == [*LINE_TEXTS] * 3
    assert not list(Path("out").glob(".htrkit-progress*"))


@pytest.mark.parametrize("flags", [["-oin/p.pdf"], ["--format=page", "-oin/existing"], ["--format=alto", "-oin"]])
def test_outputs_inside_a_source_are_not_inputs(crnn_result, run_cli, segmented_names, flags):
    write_files(Path("in"), {"p.png": render_page_image(), "existing/notes.md": ""})
    for _ in range(2):
        result = run_cli("transcribe", crnn_result.path, "in", *flags, "--force", "--json").json()
        assert (result["pages"], result["lines"], result["skipped"]) == (1, 3, [])


def test_txt_has_a_row_for_each_unreadable_line(crnn_result, run_cli):
    write_files(Path("lines"), {name: Image.fromarray(render_test_line("cabé")) for name in ("1.png", "3.png")})
    write_files(Path("lines"), {"2.png": b""})
    assert run_cli("transcribe", crnn_result.path, "lines", "--format=txt").stdout == "cabé\n\ncabé\n"
    write_pages("in", "page", "pq", [None, "typed", None])
    write_files(Path("in"), {"p.png": b""})
    rows = run_cli("transcribe", crnn_result.path, "in", "--format=txt").stdout.splitlines()
    assert rows == ["", "typed", "", "", LINE_TEXTS[0], "typed", LINE_TEXTS[2], ""]


def test_table_has_no_formula_and_evaluates_unchanged(create_model, run_cli):
    write_files(Path("s"), {"=1.png": Image.fromarray(render_test_line("cabé")), "test.tsv": "=1.png\t=abé\n"})
    run_cli("transcribe", create_model(c="="), "s", "-o", "table.tsv")
    assert not any(cell.startswith("=") for cell in Path("table.tsv").read_text(encoding="utf-8").split("\t"))
    assert htrkit.evaluate("table.tsv", htrkit.import_lines("s").path).results[0].cer == 0


def test_stale_page_words_are_removed(crnn_result, run_cli):
    write_pages("in", "page", "p")
    word = '<Word id="w1"><Coords points="0,0 1,1 0,1"/><Glyph id="g"><Coords points="0,0 1,1 0,1"/></Glyph></Word>'
    replace_in_file("in/p.xml", "<TextStyle", f"{word}<TextStyle")
    run_cli("transcribe", crnn_result.path, "in", "--format=page")
    assert not etree.parse("transcribed/p.xml").xpath("//*[local-name() = 'Word' or local-name() = 'Glyph']")


@for_each_format
def test_words_have_the_boxes_of_their_ink(create_model, run_cli, xml_format):
    write_pages("in", xml_format, "p")
    run_cli("transcribe", create_model(c=" "), "in", "--format", xml_format, "--words")
    line = etree.parse("transcribed/p.xml").find(".//{*}TextLine")
    if xml_format == "alto":
        words = [(word.get("CONTENT"), word.get("WC"), int(word.get("HPOS"))) for word in line.iter("{*}String")]
    else:
        assert [etree.QName(child).localname for child in line][2:] == ["Word", "Word", "TextEquiv", "TextStyle"]
        words = [
            (word.findtext(".//{*}Unicode"), word[1].get("conf"), int(word[0].get("points").split(",")[0]))
            for word in line.iter("{*}Word")
        ]
    assert [(text, 0.5 < float(confidence) <= 1) for text, confidence, _ in words] == [("ab", True), ("dé", True)]
    assert [left for *_, left in words] == pytest.approx([34, 70], abs=12)
    assert read_texts("transcribed/p.xml")[0] == "ab dé"


@pytest.mark.parametrize(("source_format", "output_format"), [("alto", "page"), ("page", "alto")])
def test_conversion_preserves_geometry_text_and_provenance(crnn_result, run_cli, source_format, output_format):
    write_pages("in", source_format, "p", ["typed <b>", None, None])
    replace_in_file("in/p.xml", '"l1"', '"1 x"')
    render_page_image().resize((800, 1200)).save("in/p.png")
    run_cli("transcribe", crnn_result.path, "in", "--format", output_format)
    source, page = read_output_page("in/p.xml"), read_output_page("transcribed/p.xml")
    assert (page.source_format, page.size) == (output_format, (800, 1200))
    assert [(line.id, line.text, line.is_model_labeled) for line in page.lines] == [
        ("l0", "typed <b>", False),
        ("l1_x", LINE_TEXTS[1], True),
        ("l2", LINE_TEXTS[2], True),
    ]
    for old, new in zip(source.lines, page.lines, strict=True):
        assert np.array_equal(2 * old.polygon, new.polygon) and np.array_equal(2 * old.baseline, new.baseline)


def test_scans_become_text_with_page_names_and_region_breaks(crnn_result, run_cli, segmented_names):
    write_files(Path("in"), {"a.png": render_page_image(), "corrupt.pdf": b"%PDF-1.4"})
    write_pdf("in/b.pdf", [Image.new("L", PAGE_SIZE, 220), render_page_image()])
    page_text = "{}\n{}\n\n{}\n".format(*LINE_TEXTS)
    process = run_cli("transcribe", crnn_result.path, "in", "--format=txt")
    assert process.stdout == f"=== a ===\n{page_text}\n=== b_0001 ===\n\n=== b_0002 ===\n{page_text}\n"
    assert "corrupt.pdf: is a corrupt PDF" in process.stderr and "b.pdf, page 1: no text found" in process.stderr
    run_cli("transcribe", crnn_result.path, "in", "--format=txt", "-o", "pages/")
    assert Path("pages/b_0002.txt").read_text(encoding="utf-8") == page_text
    result = htrkit.transcribe(crnn_result.path, "in/a.png", regions="marginalia")
    assert [(line.id, line.text) for line in result.results] == [("a_l2", LINE_TEXTS[2])]
    assert "MainZone, MarginTextZone" in run_cli("transcribe", crnn_result.path, "in", "--region=Title").stderr


def test_pdf_pages_become_xml_with_images_and_no_labels(crnn_result, run_cli, segmented_names):
    write_pdf("scans.pdf", [render_page_image()] * 2)
    run_cli("transcribe", crnn_result.path, "scans.pdf", "--format=alto")
    page = read_output_page("transcribed/scans_0002.xml", "transcribed")
    assert (page.image_path.name, [line.text for line in page.lines]) == ("scans_0002.png", [*LINE_TEXTS])
    summary = htrkit.import_lines("transcribed")
    assert (summary.lines, summary.labelled) == (6, 0)


def test_export_gets_its_unsegmented_pages_segmented_but_not_its_pdf(crnn_result, run_cli, segmented_names):
    write_pages("in", "page", "b")
    write_files(Path("in"), {f"{name}.png": render_page_image() for name in "acd"})
    write_files(Path("in"), {"c.xml": build_page_xml("page", "c.png", []), "d.xml": "<PcGts>truncated"})
    write_pdf("in/all.pdf", [render_page_image()])
    ids = [line.id for line in htrkit.transcribe(crnn_result.path, "in").results]
    assert (ids[::3], sorted(segmented_names)) == (["a_l0", "b_l0", "c_l0"], ["a", "c"])


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_pdf_text_is_at_its_ink_and_is_replaced_by_a_second_call(create_model, run_cli, segmented_names, rotation):
    scan = Image.new("L", (PAGE_SIZE[0] + 40, PAGE_SIZE[1] + 40), 0)
    scan.paste(render_page_image(), (20, 20))
    write_pdf("plain.pdf", [scan.rotate(rotation, expand=True)])
    with pikepdf.open("plain.pdf") as pdf:
        page = pdf.pages[0]
        page.Rotate, page.CropBox = rotation, [20, 20, page.MediaBox[2] - 20, page.MediaBox[3] - 20]
        with pdf.open_outline() as outline:
            outline.root.append(pikepdf.OutlineItem("First", 0))
        pdf.save("scans.pdf")
    run_cli("transcribe", create_model(), "scans.pdf", "-o", "first.pdf")
    run_cli("transcribe", create_model(c="k"), "first.pdf", "-o", "second.pdf")
    box = find_in_pdf("second.pdf", 0, "ddkaba") * (PAGE_SIZE * 2)
    assert box == pytest.approx([34, 160, 100, 204], abs=12)
    source, output = (pdfium.PdfDocument(name)[0] for name in ("scans.pdf", "second.pdf"))
    assert output.get_textpage().get_text_range().split() == ["abkdé", "ddkaba", "kabé"]
    assert np.array_equal(source.render().to_numpy(), output.render().to_numpy())
    with pikepdf.open("second.pdf") as pdf, pdf.open_outline() as outline:
        assert [item.title for item in outline.root] == ["First"]


def test_pdf_has_any_unicode_text_and_the_original_images(crnn_result, run_cli, segmented_names):
    text = "ſ𝔄ꝑ 漢字 (\\) Ωж"
    write_files(Path("in"), {"a.xml": build_page_xml("alto", "a.jpg", [text, None, None]), "c.png": b""})
    render_page_image().convert("RGB").save("in/a.jpg", quality=95)
    render_page_image().convert("1", dither=Image.Dither.NONE).save("in/b.tif")
    write_pdf("d.pdf", [render_page_image()] * 2)
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.write("d.pdf")
    assert (
        run_cli("transcribe", crnn_result.path, "in", "d.zip", "--format=pdf", "--overwrite", "-o", "x").exit_code == 0
    )
    run_cli("transcribe", crnn_result.path, "in", "--format=pdf")
    document = pdfium.PdfDocument("transcribed.pdf")
    assert document[0].get_textpage().get_text_range().splitlines() == [text, *LINE_TEXTS[1:]]
    assert Path("in/a.jpg").read_bytes() in Path("transcribed.pdf").read_bytes()
    assert (len(document), len(pdfium.PdfDocument("x"))) == (2, 4)


def test_proofreading_page_has_images_marks_and_inert_text(create_model, run_cli, monkeypatch):
    write_pages("in", "alto", "p", ["<script>x</script>", None, None])
    run_cli("transcribe", create_model(c="<"), "in", "--format=html")
    page = html.parse("transcribed.html")
    assert [line.text_content() for line in page.xpath("//section//p")] == ["<script>x</script>", "dd<aba", "<abé"]
    assert [source[:23] for source in page.xpath("//section//@src")] == ["data:image/jpeg;base64,"] * 3
    assert not page.xpath("//script")


def test_builtin_model_is_the_default_but_never_a_fallback(crnn_result, run_cli, monkeypatch, tmp_path):
    weights_path = shutil.copy(crnn_result.path / "weights.safetensors", tmp_path / "tiny.safetensors")
    for module_name in ("htrkit.pretrained", "htrkit.commands.transcribe"):
        monkeypatch.setattr(f"{module_name}.BUILTIN_WEIGHTS_PATH", weights_path)
    write_pages("in", "alto", "p")
    process = run_cli("transcribe", "in")
    assert LINE_TEXTS[0] in process.stdout and "wrong characters in 100" in process.stderr
    assert htrkit.transcribe("in").results == htrkit.transcribe("builtin", "in").results
    assert htrkit.transcribe(crnn_result.path, "in").expected_cer is None
    Path("empty").mkdir()
    for arguments, expected_message in {
        ("runs/missing", "in"): "no such run",
        ("missing.safetensors", "in"): "missing.safetensors",
        ("empty", "in"): "neither a run nor a source",
        (crnn_result.path.parent, "in"): "contains one",
        ("in", crnn_result.path): "first argument",
        (crnn_result.path,): "nothing to transcribe",
    }.items():
        process = run_cli("transcribe", *arguments)
        assert (process.exit_code, expected_message in process.stderr, process.stdout) == (2, True, ""), arguments


def test_builtin_detector_finds_the_lines_of_a_scan(crnn_result, run_cli):
    image, baselines = render_scan(row_count=14)
    write_pdf("scan.pdf", [Image.fromarray(image)])
    assert htrkit.transcribe(crnn_result.path, "scan.pdf", stream=io.StringIO()).lines == len(baselines)

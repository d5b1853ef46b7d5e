import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from lxml import etree

import htrkit
from htrkit.commands.import_lines import open_or_import_datasets
from htrkit.formats.xml_tree import find_line_elements
from htrkit.provenance.recording import record_predictions
from htrkit.provenance.store import get_store_path
from htrkit.readers.file_index import FileIndex
from htrkit.readers.pages import find_page_files, read_page
from htrkit.readers.records import ScanResult
from tests.page_factories import build_page_xml, render_page_image, write_files

PREDICTIONS = ("typed by hand", "first guess", "second guess")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_only_page(directory):
    (page_file,), _ = find_page_files(FileIndex(Path(directory)), None, ScanResult())
    return read_page(page_file)


def read_sources(xml, image_name="p.png"):
    shutil.rmtree("edited", ignore_errors=True)
    write_files(Path("edited"), {"p.xml": xml, image_name: render_page_image()})
    return [line.text_source for line in read_only_page("edited").lines]


def fill_page(xml_format, source_texts=("typed by hand", None, None), metadata=""):
    """Return the XML with PREDICTIONS in the lines that have no text, as a writer produces it."""
    source_xml = build_page_xml(xml_format, "p.png", source_texts)
    source_page = read_only_page(write_files(Path("source"), {"p.xml": source_xml, "p.png": render_page_image()}))
    lines = zip(source_page.lines, PREDICTIONS, strict=True)
    page = source_page.replace_lines(
        [line if line.text else replace(line, text=text, confidence=0.5) for line, text in lines]
    )
    xml = build_page_xml(xml_format, "p.png", PREDICTIONS).replace("<!-- a comment -->", metadata)
    root = etree.fromstring(xml)
    record_predictions(root, find_line_elements(root), source_page, page, "runs/model")
    return etree.tostring(root, encoding="unicode")


def remove_markup(xml):
    return re.sub(r' custom="[^"]*"|<Processing .*</Processing>', "", xml)


def add_confidences(xml):
    return xml.replace('guess"/>', 'guess" WC="0.5"/>').replace("<TextEquiv>", '<TextEquiv conf="0.5">')


@pytest.mark.parametrize("xml_format", ["alto", "page"])
@pytest.mark.parametrize("lost", ["markup", "record"])
def test_markup_and_record_each_identify_predictions_and_corrections(xml_format, lost):
    xml = add_confidences(fill_page(xml_format)).replace(' conf="0.5"', "", 1)
    assert b"guess" not in get_store_path().read_bytes()
    if lost == "markup":
        xml = remove_markup(xml)
    else:
        get_store_path().unlink()
    assert read_sources(xml) == ["person", "htrkit", "htrkit"]
    assert read_sources(xml.replace("first guess", "first guest")) == ["person", "person", "htrkit"]


def test_record_survives_renaming_reencoding_new_ids_and_another_format():
    fill_page("alto")
    xml = build_page_xml("page", "0001_scan.jpg", PREDICTIONS).replace('id="l', 'id="line_')
    assert read_sources(xml, "0001_scan.jpg") == ["person", "htrkit", "htrkit"]


def test_text_of_another_line_is_a_label():
    fill_page("alto")
    assert read_sources(build_page_xml("alto", "p.png", ["second guess", "a", "b"])) == ["person"] * 3


def test_label_stays_a_label_after_a_model_predicts_the_same_text():
    fill_page("alto", PREDICTIONS)
    fill_page("alto", [None] * 3)
    assert read_sources(build_page_xml("alto", "p.png", PREDICTIONS)) == ["person"] * 3


def test_checked_status_does_not_cover_later_predictions():
    xml = fill_page("page", metadata='<Metadata><TranskribusMetadata status="GT"/></Metadata>')
    assert read_sources(xml) == ["person", "htrkit", "htrkit"]
    assert read_sources(xml.replace("IN_PROGRESS", "FINAL")) == ["person", "checked", "checked"]


@pytest.mark.parametrize(
    ("creator", "status", "expected"),
    [
        ("name=PyLaia:model_id=1", "IN_PROGRESS", "other_model"),
        ("name=PyLaia:model_id=1", "GT", "checked"),
        ("Transkribus", "IN_PROGRESS", "person"),
    ],
)
def test_other_tool_is_identified_by_its_metadata(creator, status, expected):
    metadata = f'<Metadata><Creator>{creator}</Creator><TranskribusMetadata status="{status}"/></Metadata>'
    assert read_sources(build_page_xml("page", "p.png").replace("<!-- a comment -->", metadata)) == [expected] * 3


def test_other_tool_is_identified_by_its_confidences():
    assert read_sources(add_confidences(build_page_xml("alto", "p.png", PREDICTIONS))) == [
        "person",
        "other_model",
        "other_model",
    ]


def test_checked_page_is_remembered_and_a_changed_export_is_imported_again(run_cli):
    xml = remove_markup(fill_page("page"))
    write_files(Path("export"), {"p.xml": xml, "p.png": render_page_image()})
    process = run_cli("import", "export", "--json")
    assert (process.json()["labelled"], process.json()["model_labelled"]) == (1, 2)
    assert "2 model-labelled by htrkit" in process.stderr
    assert "--checked p" in process.stderr
    assert "matches no page" in run_cli("import", "export", "--checked", "q*").stderr
    assert run_cli("import", "export", "--checked", "p*.xml", "--json").json()["checked"] == 2

    write_files(Path("export"), {"p.xml": xml.replace("first guess", "corrected")})
    (dataset,) = open_or_import_datasets([Path("export")])
    assert dataset.path == Path("data/export")
    assert [(line.number, line.text) for line in dataset] == [
        (1, "typed by hand"),
        (2, "corrected"),
        (3, "second guess"),
    ]
    assert not dataset.has_given_splits

    other_source = write_files(
        Path("other/export"), {"p.xml": build_page_xml("page", "p.png"), "p.png": render_page_image()}
    )
    assert open_or_import_datasets([other_source])[0].path != dataset.path
    assert htrkit.Dataset(dataset.path)[1].text == "corrected"

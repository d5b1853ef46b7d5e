from dataclasses import replace

import pytest

from htrkit import UserError
from htrkit.readers.file_index import FileIndex
from htrkit.readers.pages import find_page_files, read_page
from htrkit.readers.records import ScanResult
from htrkit.writers import page_xml
from htrkit.writers.pages import update_source_document
from htrkit.writers.xml_editing import serialize_xml
from tests.page_factories import (
    LINE_TEXTS,
    PAGE_SIZE,
    build_page_xml,
    get_line_geometry,
    render_page_image,
    write_files,
)

for_each_format = pytest.mark.parametrize("xml_format", ["alto", "page"])


def read_single_page(path):
    (page_file,), _ = find_page_files(FileIndex(path), None, ScanResult())
    return read_page(page_file)


def predict_last_line(page):
    return page.replace_lines([*page.lines[:-1], replace(page.lines[-1], text="new", confidence=0.5)])


@for_each_format
def test_lines_are_updated_by_source_index_despite_duplicate_ids_and_reordering(xml_format, tmp_path):
    content = build_page_xml(xml_format, "p.png").replace('"l1"', '""').replace('"l2"', '"l0"')
    write_files(tmp_path, {"p.xml": content, "p.png": render_page_image()})
    page = read_single_page(tmp_path / "p.xml")
    assert (page.size, page.source_format, len(page.regions)) == (PAGE_SIZE, xml_format, 1)
    assert [(line.id, line.source_index) for line in page.lines] == [("l0", 0), ("002", 1), ("l0003", 2)]
    page = predict_last_line(page)
    root, _ = update_source_document(page.replace_lines(page.lines[::-1]))
    write_files(tmp_path, {"output.xml": serialize_xml(root)})
    assert [line.text for line in read_single_page(tmp_path / "output.xml").lines] == [*LINE_TEXTS[:2], "new"]


@for_each_format
def test_source_that_changes_after_reading_raises(xml_format, tmp_path):
    write_files(tmp_path, {"p.xml": build_page_xml(xml_format, "p.png"), "p.png": render_page_image()})
    page = predict_last_line(read_single_page(tmp_path / "p.xml"))
    for content, message in ((build_page_xml(xml_format, "p.png", ["a"]), "was removed"), ("<", "well-formed")):
        write_files(tmp_path, {"p.xml": content})
        with pytest.raises(UserError, match=message):
            update_source_document(page)


def test_region_text_is_joined_a_constant_number_of_times(tmp_path, monkeypatch):
    content = build_page_xml("page", "p.png", [None] * 50, [get_line_geometry(0, "a")] * 50)
    page = read_single_page(write_files(tmp_path, {"p.xml": content, "p.png": render_page_image()}) / "p.xml")
    read_lines, get_line_text = [], page_xml.get_line_text
    monkeypatch.setattr(page_xml, "get_line_text", lambda line: read_lines.append(line) or get_line_text(line))
    root, _ = update_source_document(page.replace_lines([replace(line, text="a", confidence=1) for line in page.lines]))
    assert root.findtext(".//{*}TextRegion/{*}TextEquiv/{*}Unicode") == "\n".join("a" * 50)
    assert len(read_lines) <= 100

import io
import re
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageOps

import htrkit
from htrkit.data.manifest import find_manifests
from htrkit.text.normalization import normalize_text
from tests.factories import render_test_line
from tests.page_factories import (
    LINE_TEXTS,
    PAGE_SIZE,
    build_page_xml,
    get_line_geometry,
    render_page_image,
    write_files,
)

parametrize_xml_format = pytest.mark.parametrize("xml_format", ["alto", "page"])


@pytest.fixture
def import_files(tmp_path):
    def write_and_import(files, source="", **options):
        directory = write_files(tmp_path / "export", files)
        return htrkit.Dataset(
            htrkit.import_lines(directory / source, output=tmp_path / "data", force=True, **options).path
        )

    return write_and_import


def compute_pixel_error(line, text):
    expected = render_test_line(text)
    assert abs(line.image.shape[1] - expected.shape[1]) <= 3
    return np.abs(np.asarray(Image.fromarray(line.image).resize(expected.shape[::-1]), int) - expected).mean()


def assert_lines_match(dataset, tolerance=0):
    assert [line.text for line in dataset] == list(LINE_TEXTS)
    assert max(compute_pixel_error(line, line.text) for line in dataset) <= tolerance


@parametrize_xml_format
@pytest.mark.parametrize(
    ("xml_path", "declared_path", "image_path"),
    [
        ("p 1.xml", "p 1.png", "p 1.png"),
        ("page/é.xml", "é.png", "e\u0301.PNG"),
        ("alto/p.xml", "C:\\scans\\p.jpg", "scans/p.tif"),
        ("p.normalised.xml", "", "p.png"),
        ("a.xml", "b.png", "b.png"),
        ("a.xml", "scan.12", "scan.12.png"),
    ],
)
def test_page_image_is_found_and_lines_are_cropped_exactly(
    import_files, xml_format, xml_path, declared_path, image_path
):
    dataset = import_files(
        {
            xml_path: build_page_xml(xml_format, declared_path),
            image_path: render_page_image(),
            "mets.xml": "<mets/>",
            "._p.xml": b"\0",
        }
    )
    assert_lines_match(dataset)
    assert not dataset.skipped


def test_missing_image_requires_the_images_option_and_other_documents_are_ignored(import_files, tmp_path):
    files = {
        "one/1.xml": build_page_xml("alto", "1.png"),
        "two/alto/1.xml": build_page_xml("alto", "1.png"),
        "two/1.png": render_page_image(),
    }
    with pytest.raises(htrkit.UserError, match=r"1\.png not found.*--images"):
        import_files(files, "one")
    assert_lines_match(
        import_files({}, "one", images=write_files(tmp_path / "external", {"deep/1.png": render_page_image()}))
    )
    assert [line.page for line in import_files({"one/1.png": render_page_image()})] == ["one_1"] * 3 + [
        "two_alto_1"
    ] * 3


def test_duplicate_pages_resolve_to_the_copy_with_the_most_transcriptions(import_files):
    copies = {"page/p.xml": build_page_xml("page", "p.png", [None] * 3), "alto/p.xml": build_page_xml("alto", "p.png")}
    dataset = import_files(
        {**copies, "alto/p.normalised.xml": build_page_xml("alto", "p.png", "xyz"), "p.png": render_page_image()}
    )
    assert_lines_match(dataset)
    assert [item.reason.split(",")[0][-10:] for item in dataset.skipped] == ["alto/p.xml"] * 2


@pytest.mark.parametrize(
    ("xml_format", "pattern", "replacement"),
    [
        ("alto", "ns-v4#", "ns-v2#"),
        ("alto", "<Shape>.*?</Shape>", ""),
        ("alto", 'BASELINE="[^"]*"', 'BASELINE="100"'),
        ("alto", r"(\d+) (\d+)", r"\1.0,\2.0"),
        ("page", "2019", "2013"),
        ("page", "<Baseline[^>]*>", ""),
        ("page", r'Coords points="(\S+) (\S+) (\S+) ([\d,]+)"', r'Coords points="\1 \3 \2 \4"'),
        ("page", "(<TextEquiv><Unicode>[^<]+</Unicode></TextEquiv>)", r"<Word>\1</Word>\1"),
        ("page", "(<TextEquiv><Unicode>[^<]+</Unicode></TextEquiv>)", r"<Word>\1</Word>"),
    ],
)
def test_xml_variants_yield_the_same_lines(import_files, xml_format, pattern, replacement):
    text, count = re.subn(pattern, replacement, build_page_xml(xml_format, "p.png"))
    assert count
    assert_lines_match(import_files({"p.xml": text, "p.png": render_page_image()}))


def test_alto_words_are_joined(import_files):
    text = build_page_xml("alto", "p.png").replace('"abcdé"/>', '"ab"/><SP/><String CONTENT="cd"/><HYP CONTENT="-"/>')
    assert import_files({"p.xml": text, "p.png": render_page_image()})[0].text == "ab cd-"


@pytest.mark.parametrize("variant", ["scaled", "exif", "exif ignored", "inverted", "16-bit"])
def test_page_image_variants_yield_the_same_lines(import_files, variant):
    image = render_page_image()
    if variant == "scaled":
        image = image.resize((2 * PAGE_SIZE[0], 2 * PAGE_SIZE[1]))
    elif variant.startswith("exif"):
        image = image.transpose(Image.Transpose.ROTATE_90) if variant == "exif" else image
        image.getexif()[0x0112] = 6
    else:
        image = ImageOps.invert(image) if variant == "inverted" else Image.fromarray(np.asarray(image, np.uint16) * 257)
    assert_lines_match(
        import_files({"p.xml": build_page_xml("page", "p.png"), "p.png": image}), 12 if variant == "scaled" else 0
    )


@pytest.mark.parametrize("degrees", [12, 90, -90])
def test_rotated_line_is_deskewed(import_files, degrees):
    padded_image = ImageOps.expand(render_page_image(), (200, 100), 220)
    rotation = np.exp(-1j * np.radians(degrees))

    def rotate_points(points):
        rotated = [(complex(x + 200, y + 100) - 399.5 - 399.5j) * rotation + 399.5 + 399.5j for x, y in points]
        return [(round(point.real, 2), round(point.imag, 2)) for point in rotated]

    geometries = [tuple(map(rotate_points, get_line_geometry(index, text))) for index, text in enumerate(LINE_TEXTS)]
    image = padded_image.rotate(degrees, Image.Resampling.BILINEAR, fillcolor=220)
    assert_lines_match(
        import_files({"p.xml": build_page_xml("page", "p.png", LINE_TEXTS, geometries, (800, 800)), "p.png": image}), 12
    )


def test_curved_line_is_dewarped_and_adjacent_lines_are_masked(import_files):
    x = np.arange(400)
    center_y, page = 200 + 40 * np.sin(x / 100), np.full(PAGE_SIZE[::-1], 220, np.uint8)
    for offset, ink in ((0, 100), (-45, 0)):
        page[np.abs(np.arange(600)[:, None] - center_y - offset) < 4] = ink
    baseline = [(int(column), round(center_y[column])) for column in x[40:360:10]]
    polygon = [(column, y - 32) for column, y in baseline] + [(column, y + 31) for column, y in reversed(baseline)]
    (line,) = import_files(
        {"p.xml": build_page_xml("alto", "p.png", ["a"], [(polygon, baseline)]), "p.png": Image.fromarray(page)}
    )
    assert line.image.min() > 60
    assert np.ptp((line.image[:, 10:-10] < 160).argmax(0)) <= 8


def test_invalid_lines_and_pages_are_skipped_individually(import_files, tmp_path):
    off_page, partly_off_page = [(900, 900), (990, 900), (990, 990)], [(-50, 50), (94, 50), (94, 113), (-50, 113)]
    geometries = [(off_page, []), ([(5, 5)], []), (partly_off_page, [])]
    external_file = write_files(tmp_path, {"external_file": "private"}) / "external_file"
    entity = f'<!DOCTYPE PcGts [<!ENTITY e SYSTEM "{external_file.as_uri()}">]>'
    dataset = import_files(
        {
            "a.xml": entity + build_page_xml("page", "a.png", LINE_TEXTS, geometries).replace("cabé", "cabé&e;"),
            "b.xml": build_page_xml("page", "b.png")[:200],
            "c.xml": build_page_xml("page", "c.png"),
            "d.xml": build_page_xml("page", "d.png"),
            **{f"{name}.png": render_page_image() for name in "ab"},
            "c.png": render_page_image().resize((400, 400)),
            "d.png": b"",
        }
    )
    (line,) = dataset
    assert line.text == "cabé&e;"
    reasons = " ".join(item.reason for item in dataset.skipped)
    for expected_reason in (
        "no area",
        "no polygon",
        "well-formed",
        "different aspect ratio",
        "empty file",
        "no usable ALTO",
    ):
        assert expected_reason in reasons


def test_splits_are_assigned_per_page_and_are_stable_when_pages_are_added(import_files):
    def get_page_splits(count):
        files = {f"p{index}.xml": build_page_xml("alto", "") for index in range(count)} | {
            f"p{index}.png": render_page_image() for index in range(count)
        }
        return {(line.page, line.split) for line in import_files(files)}

    initial_splits, extended_splits = get_page_splits(12), get_page_splits(40)
    assert (len(initial_splits), len(extended_splits)) == (12, 40)
    assert initial_splits < extended_splits
    assert {split for _, split in extended_splits} == {"train", "val", "test"}


def test_zip_archive_is_imported_like_a_directory(run_cli, tmp_path):
    write_files(
        tmp_path / "f",
        {"doc/page/é.xml": build_page_xml("page", "é.png"), "doc/é.png": render_page_image(), "doc/x.xml": "<"},
    )
    with zipfile.ZipFile(shutil.make_archive("letters", "zip", "f"), "a") as archive:
        archive.writestr("__MACOSX/doc/._é.png", "x")
    assert run_cli("import", "letters.zip", "--json").json()["skipped"][0]["source"] == "letters.zip/doc/x.xml"
    assert_lines_match(htrkit.Dataset("data/letters"))
    assert "already imported" in run_cli("import", "letters.zip").stderr
    (tmp_path / "truncated.zip").write_bytes((tmp_path / "letters.zip").read_bytes()[:300])
    assert "cannot be extracted" in run_cli("import", "truncated.zip").stderr


def test_line_images_use_sidecar_texts_and_the_directory_split(import_files):
    image = Image.fromarray(render_test_line("ab"))
    files = {
        "train/a.bin.png": image,
        "train/a.gt.txt": "\ufeffe\u0301 b \r\n",
        "train/b.JPG": image,
        "test/c.png": image,
    }
    dataset = import_files({**files, "test/c.gt.txt": "c", "test/d.gt.txt": "d", "scan.png": render_page_image()})
    assert [(line.text, line.split) for line in dataset] == [("é b", "train"), (None, "train"), ("c", "test")]
    assert [item.reason[-13:] for item in dataset.skipped] == ["matching name", " segmentation"]
    with pytest.raises(htrkit.UserError, match="--encoding"):
        import_files({"test/c.gt.txt": b"\xe9"})


def test_table_provides_texts_and_splits_and_split_lists_override_it(import_files, tmp_path):
    files = {f"im/{name}.png": Image.fromarray(render_test_line("ab")) for name in ("p_1", "p_2", "q_1")}
    table = "file;split;text\nim/p_1.png;train;a\nim/p_2.png;Validation;b\nim/q_1.png;test;c\n"
    assert [line.split for line in import_files({**files, "index.csv": table})] == ["train", "val", "test"]
    split_directory = write_files(tmp_path / "lists", {"train.txt": "im\\q_1.png\r\np_1\r\n", "test.lst": "p_1"})
    dataset = import_files({}, splits=split_directory)
    assert [(line.id, line.split) for line in dataset] == [("q_1", "train"), ("p_1", "test")]
    assert [item.source for item in dataset.skipped] == ["p_2"]


def test_export_in_both_formats_with_metadata_tables_yields_one_page(import_files):
    files = {
        f"{xml_format}/p.{suffix}": content
        for xml_format in ("alto", "page")
        for suffix, content in (("xml", build_page_xml(xml_format, "p.png")), ("png", render_page_image()))
    }
    assert_lines_match(import_files(files | {"notes/dev.csv": "a,b", "train.csv": "page/p.png,DONE"}))


@pytest.mark.parametrize(
    "labels",
    [
        {"metadata.csv": "file_name,text\n1.png,a\n2.png,b"},
        {"1.txt": "a", "2.gt.txt": "b"},
        {"x.tsv": "1.png\ta", "2.gt.txt": "b"},
    ],
)
@pytest.mark.parametrize("sources", [["."], ["train", "test"]])
def test_directory_split_is_preserved_for_every_label_format(tmp_path, labels, sources):
    for split in ("train", "test"):
        write_files(
            tmp_path / "s" / split,
            labels | {f"{index}.png": Image.fromarray(render_test_line("ab")) for index in (1, 2)},
        )
    dataset = htrkit.Dataset(
        htrkit.import_lines([tmp_path / "s" / name for name in sources], output=tmp_path / "d").path
    )
    assert [(line.split, line.text) for line in dataset] == [
        ("train", "a"),
        ("train", "b"),
        ("test", "a"),
        ("test", "b"),
    ]


def test_real_exports_match_the_expected_line_counts_and_text(shared_data_directory, tmp_path):
    for row in (shared_data_directory / "pages/expected.tsv").read_text(encoding="utf-8").splitlines():
        name, line_count, labeled_count, first_text = row.split("\t")
        if name.startswith("noimage"):
            with pytest.raises(htrkit.UserError, match="--images"):
                htrkit.import_lines(shared_data_directory / "pages" / name, output=tmp_path / "none")
            continue
        summary = htrkit.import_lines(shared_data_directory / "pages" / name, output=tmp_path / "data", force=True)
        assert (summary.lines, summary.labelled) == (int(line_count), int(labeled_count))
        assert htrkit.Dataset(summary.path)[0].text == normalize_text(first_text)


@pytest.mark.parametrize(
    "stated_path", ["scans/1.png", "scans\\1.png", "../letters/scans/1.png", "D:/work/scans/1.png"]
)
def test_stated_image_path_wins(import_files, stated_path):
    other_image = render_page_image(["d"] * 3)
    files = {"letters/1.xml": build_page_xml("alto", stated_path), "letters/scans/1.png": render_page_image()}
    assert_lines_match(import_files(files | {"diary/1.png": other_image, "letters/1.png": other_image}))


@pytest.mark.parametrize(("xml_directory", "image_directory"), [("vol1", "vol2"), ("vol1_xml", "vol2_images")])
def test_image_of_another_volume_is_not_used(import_files, xml_directory, image_directory):
    files = {f"{xml_directory}/1.xml": build_page_xml("alto", "1.png"), f"{image_directory}/1.png": render_page_image()}
    with pytest.raises(htrkit.UserError, match="--images"):
        import_files(files)


def test_each_file_gets_its_frame_of_a_tiff(import_files):
    buffer = io.BytesIO()
    render_page_image(["d"] * 3).save(buffer, "TIFF", save_all=True, append_images=[render_page_image()])
    xml = build_page_xml("page", "book.tif")
    with pytest.raises(htrkit.UserError, match="which of the 2 frames"):
        import_files({"book.tif": buffer.getvalue(), "book.xml": xml})
    assert_lines_match(import_files({"book_2.xml": xml}, "book_2.xml"))
    dataset = import_files({"book.xml": "<mets/>", "book_1.xml": xml})
    assert [line.page for line in dataset] == ["book_0001"] * 3 + ["book_0002"] * 3


def test_physical_unit_is_converted_by_the_resolution(import_files):
    xml = build_page_xml("alto", "p.png").replace(">pixel<", ">mm10<").replace(' WIDTH="400" HEIGHT="600"', "")
    with pytest.raises(htrkit.UserError, match="mm10"):
        import_files({"p.xml": xml, "p.png": render_page_image()})
    buffer = io.BytesIO()
    render_page_image().resize((800, 1200)).save(buffer, "PNG", dpi=(508, 508))
    assert_lines_match(import_files({"p.png": buffer.getvalue()}), 12)


@pytest.mark.parametrize("has_box", [True, False])
def test_polygon_is_derived_from_the_baseline(import_files, has_box):
    baselines = [get_line_geometry(index, text)[1] for index, text in enumerate(LINE_TEXTS)]
    xml = build_page_xml("alto", "p.png", LINE_TEXTS, [(baseline, baseline) for baseline in baselines])
    xml = re.sub("<Shape>.*?</Shape>" if has_box else ' HPOS="[^"]*"|<Shape>.*?</Shape>', "", xml)
    dataset = import_files({"p.xml": xml, "p.png": render_page_image()})
    expected_widths = [render_test_line(text).shape[1] for text in LINE_TEXTS]
    assert [line.image.shape[1] for line in dataset] == pytest.approx(expected_widths, rel=0.3)


@pytest.mark.parametrize("is_tag_correct", [True, False])
def test_exif_half_turn_is_applied_only_if_the_polygons_then_enclose_the_ink(import_files, is_tag_correct):
    image = render_page_image().rotate(180 * is_tag_correct)
    image.getexif()[0x0112] = 3
    assert_lines_match(import_files({"p.xml": build_page_xml("page", "p.png"), "p.png": image}))


def test_blank_crop_is_not_a_labeled_line(import_files):
    dataset = import_files({"p.xml": build_page_xml("page", "p.png"), "p.png": render_page_image(LINE_TEXTS[:2])})
    assert (len(dataset), "blank" in dataset.skipped[0].reason) == (2, True)


def test_region_orientation_makes_lines_without_baselines_upright(import_files):
    polygons = [get_line_geometry(index, text)[0] for index, text in enumerate(LINE_TEXTS)]
    geometries = [([(y, 399 - x) for x, y in polygon], []) for polygon in polygons]
    xml = build_page_xml("page", "p.png", LINE_TEXTS, geometries, (600, 400)).replace(
        'id="r"', 'id="r" orientation="90"'
    )
    assert_lines_match(import_files({"p.xml": xml, "p.png": render_page_image().rotate(90, expand=True)}))


def test_lines_follow_the_reading_order(import_files):
    xml = build_page_xml("page", "p.png").replace(
        '<TextLine id="l2"', '</TextRegion><TextRegion id="s"><TextLine id="l2"'
    )
    references = '<RegionRefIndexed index="1" regionRef="r"/><RegionRefIndexed index="0" regionRef="s"/>'
    xml = xml.replace(
        "<TextRegion", f"<ReadingOrder><OrderedGroup>{references}</OrderedGroup></ReadingOrder><TextRegion", 1
    )
    dataset = import_files({"p.xml": xml, "p.png": render_page_image()})
    assert [(line.number, line.id) for line in dataset] == [(1, "p_l2"), (2, "p_l0"), (3, "p_l1")]


def test_index_zero_is_the_label_and_a_lone_alternative_is_not(import_files):
    xml = build_page_xml("page", "p.png").replace("<TextEquiv><Unicode>dd", '<TextEquiv index="1"><Unicode>dd')
    xml = xml.replace("<TextStyle", '<TextEquiv index="0"><Unicode>right</Unicode></TextEquiv><TextStyle', 1)
    assert [line.text for line in import_files({"p.xml": xml, "p.png": render_page_image()})] == ["right", None, "cabé"]


def test_avif_is_read_and_heic_is_named(import_files):
    with pytest.raises(htrkit.UserError, match="HEIC"):
        import_files({"a.xml": build_page_xml("alto", "a.heic"), "a.heic": b"\0\0\0\x18ftypheic"})
    assert_lines_match(import_files({"p.xml": build_page_xml("alto", "p.avif"), "p.avif": render_page_image()}), 12)


def test_xml_with_too_many_nodes_is_refused_before_parsing(import_files):
    with pytest.raises(htrkit.UserError, match="1,500,000 elements"):
        import_files({"p.xml": "<alto>" + "<a/>" * 1_500_000 + "</alto>"})


def test_foreign_manifest_is_not_a_dataset(tmp_path):
    assert not find_manifests(write_files(tmp_path, {"manifest.json": '{"type": "Manifest"}'}))

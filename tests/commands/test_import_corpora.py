"""Minimal replicas of the benchmark corpus layouts, with synthetic content."""

import json

import pytest
from PIL import Image

import htrkit
from tests.factories import render_test_line
from tests.page_factories import render_page_image, write_files

LINE_IMAGE = Image.fromarray(render_test_line("abc"))
IAM_FILES = {
    **{f"lines/k07/k07-{index}/k07-{index}-00.png": LINE_IMAGE for index in ("001", "002a", "003")},
    "ascii/lines.txt": "# a comment\nk07-001-00 ok 1 2 3 4 5 6 Rain|,|then|U S A\nk07-002a-00 err 1 2 -3 4 5 6 no\n"
    "k07-003-00 ok 1 2 3 4 5 6 is|n't\n",
}
AACHEN_SPLIT_FILES = {
    "splits/train.uttlist": "k07-001\n",
    "splits/validation.uttlist": "k07-002a\n",
    "splits/test.uttlist": "k07-003",
}
TASK_SPLIT_FILES = {
    "task/trainset.txt": "k07-001-00",
    "task/validationset2.txt": "k07-002a-00",
    "task/testset.txt": "k07-003-00",
}
IAM_FORM_FILES = {
    f"xml/k07-{index}.xml": (
        '<?xml version="1.0" encoding="ISO-8859-1"?><!DOCTYPE form SYSTEM "absent.dtd"><form><handwritten-part>'
        f'<line id="k07-{index}-00" text="{text}"><word text="x"/></line></handwritten-part></form>'
    ).encode("latin-1")
    for index, text in {"001": "Rain, then &amp;quot;hail&amp;quot;", "002a": "café", "003": "isn't"}.items()
}


def build_split_files(ids, image_template, list_template, split_names, listed_ids=None):
    """Return an image for each of three ids, and three split lists with one id each."""
    return {image_template.format(name): LINE_IMAGE for name in ids} | {
        list_template.format(split): f"{name}\r\n" for split, name in zip(split_names, listed_ids or ids, strict=True)
    }


def build_paragraph_xml(index, text):
    line = f'<Line Value="{text}" Top="50" Bottom="113" Left="-4" Right="94"/>'
    return f'<SinglePage FileName="images/r-{index}.png"><Paragraph>{line}</Paragraph></SinglePage>'


LONG_SPLIT_NAMES, SHORT_SPLIT_NAMES = ("Train", "Validation", "Test"), ("train", "valid", "test")
HISTDB_IMAGE_TEMPLATE = "data/line_images_normalized/{}.png"
BENTHAM_IDS = ["7_1_1_02_03", "7_2_1_01_01", "7_3_1_01_01"]
CORPORA = {
    "IAM Aachen": (IAM_FILES | AACHEN_SPLIT_FILES | TASK_SPLIT_FILES, ["Rain , then U S A", "no", "is n't"]),
    "IAM XML": (IAM_FILES | TASK_SPLIT_FILES | IAM_FORM_FILES, ['Rain, then "hail"', "café", "isn't"]),
    "RIMES lines": (
        build_split_files(["r-1_01", "r-2_01", "r-3_01"], "Images/{}.jpg", "Sets/{}Lines.txt", LONG_SPLIT_NAMES)
        | {
            f"Transcriptions/r-{index}_01.txt": text
            for index, text in enumerate(["n° ¤5¤", "¤{cœur/coeur}¤", "3 ¤{€|E"], 1)
        },
        ["n° 5", "cœur", "3 €"],
    ),
    "Bentham": (
        build_split_files(BENTHAM_IDS, "Images/Lines/{}.png", "Partitions/{}Lines.lst", LONG_SPLIT_NAMES)
        | {
            f"Transcriptions/{index}.txt": text
            for index, text in zip(BENTHAM_IDS, ["a <gap/> b &amp; c\n", "d ,", "e"], strict=True)
        }
        | {"PAGE/7_1_1.xml": "<PcGts/>", "Images/Pages/7_1_1.jpg": render_page_image()},
        ["a b & c", "d ,", "e"],
    ),
    "LAM": (
        {f"lines/img/5_0{index}_00.jpg": LINE_IMAGE for index in range(3)}
        | {
            f"lines/split/basic/{split}.json": json.dumps([{"img": f"5_0{index}_00.jpg", "text": f"così {index}"}])
            for index, split in enumerate(["train", "val", "test"])
        },
        ["così 0", "così 1", "così 2"],
    ),
    "Rodrigo": (
        build_split_files(
            ["R_1_00", "R_2_00", "R_3_00"], "images/{}.png", "partitions/{}.txt", ("train", "validation", "test")
        )
        | {"text/transcriptions.txt": "R_1_00 ¶ la | torre\nR_2_00 a\\b\nR_3_00 çima\n"},
        ["¶ la | torre", "a\\b", "çima"],
    ),
    "Washington": (
        build_split_files(["901-01", "902-01", "903-01"], HISTDB_IMAGE_TEMPLATE, "sets/cv1/{}.txt", SHORT_SPLIT_NAMES)
        | build_split_files(["903-01", "902-01", "901-01"], HISTDB_IMAGE_TEMPLATE, "sets/cv2/{}.txt", SHORT_SPLIT_NAMES)
        | {
            "ground_truth/transcription.txt": "901-01 s_3-s_1st-s_pt|k-e-p-t\n902-01 m-i-s_s-s-s_cm\n903-01 s_et|s_GW\n"
        },
        ["31st. kept", "miſs,", "& G.W."],
    ),
    "Saint Gall": (
        build_split_files(
            [f"csg562-90{index}-01" for index in range(3)],
            HISTDB_IMAGE_TEMPLATE,
            "sets/{}.txt",
            SHORT_SPLIT_NAMES,
            [f"csg562-90{index}" for index in range(3)],
        )
        | {
            "ground_truth/transcription.txt": "csg562-900-01 a-p-t-e|et-pt apte|et\n"
            "csg562-901-01 u v\ncsg562-902-01 x y"
        },
        ["apte &", "u", "x"],
    ),
    "Parzival": (
        build_split_files(
            [f"d-90{index}a-001" for index in range(3)], HISTDB_IMAGE_TEMPLATE, "sets1/{}.txt", SHORT_SPLIT_NAMES
        )
        | {"sets2/train.txt": "d-902a-001_01"}
        | {"ground_truth/transcription.txt": "d-900a-001 w-ha115|a-eq\nd-901a-001 ha115-pt\nd-902a-001 hc097\n"},
        None,
    ),
}


def import_corpus(tmp_path, files):
    write_files(tmp_path / "download/any name", files)
    return htrkit.Dataset(htrkit.import_lines(tmp_path / "download", output=tmp_path / "data").path)


@pytest.mark.parametrize("name", CORPORA)
def test_corpus_is_imported_with_its_texts_and_standard_splits(tmp_path, name):
    files, expected_texts = CORPORA[name]
    dataset = import_corpus(tmp_path, files)
    assert [line.split for line in dataset] == ["train", "val", "test"]
    assert len({line.page for line in dataset} - {""}) == 3
    assert not dataset.skipped
    if expected_texts:
        assert [line.text for line in dataset] == expected_texts
    else:
        first, second, third = (line.text for line in dataset)
        assert (first, second[1:], len(third)) == (f"w{second[0]} a-", ".", 1)
        assert third != second[0]


def test_rimes_paragraphs_are_cropped_into_lines_and_the_last_are_used_for_validation(tmp_path):
    files = {f"images_gray/r-{index}.png": render_page_image() for index in range(11)} | {
        "training_2011.xml": f"<All>{''.join(build_paragraph_xml(index, index) for index in range(10))}</All>",
        "eval_2011_annotated.xml": f"<All>{build_paragraph_xml(10, 'l&amp;apos;eau')}</All>",
    }
    lines = list(import_corpus(tmp_path, files))
    assert [(line.text, line.split) for line in lines[-3:]] == [("8", "train"), ("9", "val"), ("l'eau", "test")]
    assert (lines[0].image[:, 30:] == render_test_line("abcdé")).all()

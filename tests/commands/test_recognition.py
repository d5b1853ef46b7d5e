"""End-to-end tests of finetune, transcribe and evaluate."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lxml import etree
from PIL import Image

import htrkit
from htrkit.models.ctc_head import CtcHead
from htrkit.models.serialization import read_weights
from htrkit.training.checkpointing import CheckpointManager
from tests.factories import SMALL_CRNN_SETTINGS, render_test_line, write_line_source
from tests.page_factories import LINE_TEXTS, build_page_xml, render_page_image, save_image_variant, write_files


def test_crnn_converges_and_its_scores_match_evaluate(crnn_result, dataset_directory, run_cli):
    (score,) = crnn_result.results
    assert score.cer < 5
    for split, cer in {"test": score.cer, "val": score.val_cer}.items():
        (row,) = run_cli("evaluate", crnn_result.path, dataset_directory, "--split", split, "--json").json()["results"]
        assert (row["cer"], row["labels"], row["split"]) == (cer, 48, split)
    assert "Recognisers" in run_cli("report", crnn_result.path).stdout


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_prediction_is_independent_of_batch_composition(recipe, dataset_directory, tmp_path):
    settings = {"batch": 2, "checks": 1, "canvas": False, "hidden": 8, "blocks": 2}
    model = htrkit.load(
        htrkit.finetune(
            "crnn", dataset_directory, steps=3, recipe=recipe, settings=settings, output=tmp_path / "r"
        ).path
    )
    images = [np.random.default_rng(width).integers(0, 256, (64, width), np.uint8) for width in (3, 41, 4000, 90, 17)]
    for image, features, prediction in zip(images, model.features(images), model.read(images), strict=True):
        assert np.allclose(model.features([image])[0], features, atol=1e-5)
        (unbatched,) = model.read(image)
        assert (unbatched.text, unbatched.confidence) == (
            prediction.text,
            pytest.approx(prediction.confidence, rel=1e-3),
        )


def test_finetuning_updates_the_encoder_and_respects_the_label_budget(
    encoder_run, dataset_directory, tmp_path, monkeypatch
):
    read_indices, read_images = set(), htrkit.Dataset.read_images

    def record_indices(self, indices):
        read_indices.update(indices.tolist())
        return read_images(self, indices)

    monkeypatch.setattr(htrkit.Dataset, "read_images", record_indices)
    result = htrkit.finetune(encoder_run, dataset_directory, labels=10, split="val", steps=8, output=tmp_path / "run")
    assert (len(read_indices & set(range(48))), max(read_indices), result.results[0].labels) == (10, 55, 10)
    before, after = (read_weights(run).load_encoder().state_dict() for run in (encoder_run, result.path))
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_new_characters_extend_the_charset_and_preserve_existing_weights(crnn_result, dataset_directory, tmp_path):
    source = write_line_source(tmp_path / "s", 6, 2, 2)
    with (source / "train.tsv").open("a", encoding="utf-8") as table:
        table.write(f"new.png\tAſ\nlong.png\t{'ab' * 40}\n")
    write_files(source, {name: Image.fromarray(render_test_line("abc")) for name in ("new.png", "long.png")})
    data = htrkit.import_lines(source, output=tmp_path / "data").path
    result = htrkit.finetune(crnn_result.path, data, steps=1, settings={"lr": 0}, output=tmp_path / "run")
    old, new = (read_weights(run).load_ctc_head() for run in (crnn_result.path, result.path))
    assert new.charset == old.charset + "Aſ"
    assert torch.equal(new.output.weight[[*range(5), -1]], old.output.weight)
    assert [item.source for item in result.skipped] == ["long"]


def test_resumed_training_matches_uninterrupted_training(dataset_directory, tmp_path, monkeypatch):
    options = {"steps": 25, "settings": SMALL_CRNN_SETTINGS | {"plain_epochs": 0}}
    htrkit.finetune("crnn", dataset_directory, **options, output=tmp_path / "uninterrupted")
    save = CheckpointManager.save_checkpoint

    def save_and_interrupt(self, tensors, training_state):
        save(self, tensors, training_state)
        if training_state.step > 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointManager, "save_checkpoint", save_and_interrupt)
        htrkit.finetune("crnn", dataset_directory, **options, output=tmp_path / "resumed")
    assert htrkit.load(tmp_path / "resumed").head
    htrkit.finetune("crnn", dataset_directory, **options, output=tmp_path / "resumed")
    assert read_weights(tmp_path / "resumed").fingerprint == read_weights(tmp_path / "uninterrupted").fingerprint


def test_image_variants_yield_the_same_prediction_and_a_blank_image_is_empty(crnn_result, run_cli, tmp_path):
    noise = np.random.default_rng(0).normal(200, 6, (64, 700)).astype(np.uint8)
    write_files(tmp_path / "in", {"blank.png": Image.fromarray(noise), "empty.png": b""})
    for variant in ("16-bit", "transparent", "rotated", "L"):
        save_image_variant(render_test_line("abcde"), variant, tmp_path / f"in/{variant}.png")
    process = run_cli("transcribe", crnn_result.path, "in")
    rows = {name: cells for name, *cells in (row.split("\t") for row in process.stdout.splitlines())}
    assert rows.pop("blank")[0] == ""
    assert list(rows.values()) == [rows["L"]] * 4
    assert rows["L"][0].startswith("abcd")
    assert "Skipped 1" in process.stderr


@pytest.mark.parametrize("xml_format", ["alto", "page"])
def test_page_output_adds_text_and_preserves_other_markup(crnn_result, run_cli, tmp_path, xml_format):
    original = build_page_xml(xml_format, "p.png", ["existing <text>", None, None])
    other_format = "page" if xml_format == "alto" else "alto"
    write_files(
        tmp_path / "in",
        {
            f"{xml_format}/p.xml": original,
            f"{other_format}/p.xml": build_page_xml(other_format, "p.png"),
            "p.png": render_page_image(),
        },
    )
    result = run_cli("transcribe", crnn_result.path, "in", "--format", xml_format, "--json").json()
    assert (result["lines"], result["kept"], result["path"]) == (2, 1, "transcribed")
    output_tree = etree.parse("transcribed/p.xml")
    assert len(output_tree.xpath("//@WC | //@conf")) == 2
    for line in output_tree.iterfind(".//{*}TextLine") if xml_format == "page" else []:
        assert [etree.QName(child).localname for child in line] == ["Coords", "Baseline", "TextEquiv", "TextStyle"]

    def strip_text(tree):
        etree.strip_elements(tree, "{*}String", "{*}TextEquiv", "{*}Processing")
        etree.strip_attributes(tree, "custom")
        return etree.tostring(tree, method="c14n")

    assert strip_text(output_tree) == strip_text(etree.parse(f"in/{xml_format}/p.xml"))
    before = htrkit.Dataset(htrkit.import_lines(f"in/{xml_format}").path)
    after = htrkit.Dataset(htrkit.import_lines("transcribed", images="in", checked="p").path)
    assert [line.text for line in after] == ["existing <text>", *LINE_TEXTS[1:]]
    assert all(np.array_equal(old.image, new.image) for old, new in zip(before, after, strict=True))

    assert run_cli("transcribe", crnn_result.path, f"in/{xml_format}", "--format=txt").stdout.split("\n")[:2] == [
        "existing <text>",
        LINE_TEXTS[1],
    ]
    assert run_cli(
        "transcribe", crnn_result.path, f"in/{xml_format}", "--format=txt", "--overwrite"
    ).stdout.split() == list(LINE_TEXTS)
    for flags, expected_message in {
        ("--format", xml_format, "--overwrite"): "exists",
        ("--format", xml_format, "-o", f"in/{xml_format}", "--force"): "never overwritten",
        ("-o", "in/p.png", "--force"): "never overwritten",
    }.items():
        process = run_cli("transcribe", crnn_result.path, f"in/{xml_format}", *flags)
        assert (process.exit_code, expected_message in process.stderr) == (2, True)
    assert Path(f"in/{xml_format}/p.xml").read_text(encoding="utf-8") == original


def test_pages_with_the_same_name_get_separate_outputs_and_text_is_escaped(crnn_result, run_cli, tmp_path, monkeypatch):
    for name in ("one", "two"):
        write_files(
            tmp_path / "in" / name, {"1.xml": build_page_xml("page", "1.png", [None] * 3), "1.png": render_page_image()}
        )
    monkeypatch.setattr(CtcHead, "decode_symbols", lambda *_: "<b>&\x1b[2J")
    assert run_cli("transcribe", crnn_result.path, "in", "--format=page", "-o", "out").exit_code == 0
    assert [etree.parse(f"out/{name}/1.xml").findtext(".//{*}Unicode") for name in ("one", "two")] == [
        "<b>&\ufffd[2J"
    ] * 2
    assert run_cli("transcribe", crnn_result.path, "in").stdout.startswith("one_1_l0\t<b>&\\x1b[2J\t")


def test_predictions_never_become_labels_or_replace_existing_text(crnn_result, run_cli, tmp_path):
    page = build_page_xml("page", "p.png", ["a", None, None]).replace("<Unicode/>", "<Unicode>existing text</Unicode>")
    write_files(tmp_path, {"p.xml": page, "p.png": render_page_image(), "labels.csv": "p.png,a"})
    for _ in range(2):
        assert run_cli("transcribe", crnn_result.path, ".", "--format=page", "--force").exit_code == 0
    assert "existing text" in Path("transcribed/p.xml").read_text(encoding="utf-8")
    assert run_cli("import", ".", "-o", "d", "--json").json()["labelled"] == 1
    assert "never overwritten" in run_cli("transcribe", crnn_result.path, ".", "-o", "labels.csv", "--force").stderr


def test_evaluate_falls_back_to_the_validation_split(crnn_result, run_cli, tmp_path):
    run_cli("import", write_line_source(tmp_path / "s", 4, 2, 0))
    assert run_cli("evaluate", crnn_result.path, "data/s", "--json").json()["results"][0]["split"] == "val"
    assert run_cli("evaluate", crnn_result.path, "data/s", "--split=test").exit_code == 2


def test_transcribe_output_evaluates_like_the_run(crnn_result, dataset_directory, run_cli):
    run_cli("transcribe", crnn_result.path, dataset_directory, "-o", "read.tsv")
    run_result, table_result = (
        htrkit.evaluate(source, dataset_directory, split="all") for source in (crnn_result.path, "read.tsv")
    )
    assert (run_result.results[0].cer, run_result.results[0].lines, run_result.worst) == (
        table_result.results[0].cer,
        72,
        table_result.worst,
    )


@pytest.mark.parametrize(
    "content",
    [
        'a\tthe cot\t0.9\nb\t"hi\t0.2\nd\tthé\t1\n',
        '\ufeffid\ttext\tconfidence\r\nim\\a.png\tthe  cot\t0,9\r\n\r\nb.JPG\t"hi\t0,2\r\nd\tthe\u0301\t1\r\n',
        'confidence\ttext\tid\n0.9\tthe cot\ta\n0.2\t"hi\tb\n1\tthé\td\n',
        ',id,text,pred,conf\n0,a,x,the cot,0.9\n1,b,x,"""hi",0.2\n2,d,x,thé,1\n',
        '"a","the cot",0.9\n"b","""hi",0.2\n"d",thé,1\n',
    ],
)
def test_external_predictions_are_scored_and_missing_lines_count_as_errors(run_cli, tmp_path, content):
    files = {f"{name}.png": Image.fromarray(render_test_line("ab")) for name in "abcd"}
    write_files(tmp_path / "s", files | {"test.tsv": 'a.png\tthe cat\nb.png\t"hat"\nc.png\tno\nd.png\tthé\n'})
    write_files(tmp_path, {"predictions.tsv": content})
    run_cli("import", "s")
    result = run_cli("evaluate", "predictions.tsv", "data/s", "--sheet", "worst.png", "--json").json()
    assert (result["results"][0]["cer"], result["results"][0]["wer"]) == (pytest.approx(100 * 6 / 17), 60)
    assert [(line["id"], line["edits"]) for line in result["worst"]] == [("b", 3), ("c", 2), ("a", 1)]
    assert {"reference": "a", "text": "o", "count": 1} in result["confusions"]
    assert result["confidence"]["rho"] == pytest.approx(-1)
    assert Image.open("worst.png").height > 3 * 64
    assert "No prediction for 1 line," in run_cli("evaluate", "predictions.tsv", "data/s").stdout


def test_invalid_arguments_produce_error_messages(crnn_result, encoder_run, dataset_directory, run_cli, tmp_path):
    write_files(
        tmp_path,
        {
            "truth.tsv": "test0_0\tabc\tabd\n",
            "other.tsv": "x\ty\n",
            "duplicates.tsv": "test0_0\ta\ntest0_0\tb\n",
            "empty/notes.md": "",
        },
    )
    run_cli("import", write_line_source(tmp_path / "unlabeled", labeled=False))
    for arguments, expected_message in {
        ("transcribe", encoder_run, dataset_directory): "no head",
        ("transcribe", crnn_result.path, "empty"): "contains no",
        ("transcribe", crnn_result.path, dataset_directory, "--format=alto"): "standalone lines",
        ("evaluate", "other.tsv", dataset_directory): "matches none",
        ("evaluate", "duplicates.tsv", dataset_directory): "different texts",
        ("evaluate", crnn_result.path, "data/unlabeled"): "no transcribed line",
        ("finetune", "crnn", "data/unlabeled"): "too few",
        ("finetune", crnn_result.path, dataset_directory, "--set=hidden=300"): "stored architecture",
        ("evaluate", "truth.tsv", dataset_directory): "in the confidence column",
        ("pretrain", "mae", dataset_directory, "--init", crnn_result.path): "crnn",
    }.items():
        process = run_cli(*arguments)
        assert (process.exit_code, expected_message in process.stderr) == (2, True), arguments

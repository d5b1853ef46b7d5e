import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import htrkit
from htrkit.data.charset_folding import fold_text, select_folding_charset
from htrkit.data.sampling import DatasetSubset
from htrkit.evaluation.predictions import Predictions
from htrkit.tasks.vlm_settings import get_crnn_overrides
from tests.factories import write_line_source

SMALL_CRNN = {"channels": 8, "width": 320, "hidden": 4, "layers": 1, "batch": 2, "checks": 1}


def read_settings(run_directory):
    return json.loads((run_directory / "run.json").read_text())["settings"]


def remove_commonest_setting(run_directory, section):
    """Make the run an unfinished one from before the setting existed."""
    record = json.loads((run_directory / "run.json").read_text())
    del record["settings"][section]["commonest"]
    (run_directory / "run.json").write_text(json.dumps(record))
    (run_directory / "result.json").unlink()


def test_charset_is_the_94_commonest_symbols_of_the_training_text(tmp_path):
    common_symbols = "".join(map(chr, range(0x4E00, 0x4E00 + 93))) + "ü"
    source = write_line_source(tmp_path / "source", train=2, val=1, test=1)
    (source / "train.tsv").write_text(
        f"images/train0_0.png\t{common_symbols}\nimages/train0_1.png\t{common_symbols}abc\n", encoding="utf-8"
    )
    dataset = htrkit.Dataset(htrkit.import_lines(source, output=tmp_path / "data").path)
    subsets = [DatasetSubset(dataset, dataset.get_split_indices("train"))]
    assert set(select_folding_charset(subsets, ascii=True, commonest=True)) == set(common_symbols)
    assert select_folding_charset(subsets, ascii=False, commonest=True) == ""


def test_folding_keeps_accents_in_the_charset_and_replaces_or_drops_other_symbols():
    assert fold_text("für ά Maß é § ã", " Mafrsüeα\u0303") == "für α Mass e a"


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text("aeéßſ§ \u0303", min_size=1), st.text("aesé \u0303", min_size=1))
def test_folded_text_is_in_the_charset_and_no_better_than_the_floor(text, charset):
    folded = fold_text(text, charset)
    assert set(folded) <= set(charset)
    predictions = Predictions(["id"], [""], [text], [folded])
    assert predictions.count_errors().rate >= predictions.compute_floor(set(text) - set(charset))


def test_paper_recipe_keeps_accents_and_a_stored_ascii_run_resumes_with_its_floor(dataset_directory, tmp_path):
    def run_probe(name, **overrides):
        options = {"heads": "linear", "labels": 8, "recipe": "paper", "steps": 1, "size": "tiny"}
        overrides |= {"batch": 2}
        return htrkit.probe("random", dataset_directory, **options, settings=overrides, output=tmp_path / name).results[
            0
        ]

    score = run_probe("new")
    assert (score.unknown_characters, score.folded, score.cer_floor) == ("", 0, 0)
    stored_score = run_probe("stored", commonest=False)
    remove_commonest_setting(tmp_path / "stored", "probe")
    assert run_probe("stored") == stored_score
    references = "".join(line.text for line in htrkit.Dataset(dataset_directory) if line.split == "test")
    assert stored_score.cer_floor == pytest.approx(100 * references.count("é") / len(references))
    assert len(htrkit.load(tmp_path / "stored").head.charset) == 94


def test_paper_crnn_baseline_has_the_baselines_rates_and_a_stored_run_keeps_its_own(dataset_directory, tmp_path):
    options = {"recipe": "paper", "steps": 1, "labels": 4, "split": "val"}
    htrkit.vlm_baseline("crnn", dataset_directory, **options, settings=SMALL_CRNN, output=tmp_path / "new")
    optimizer_settings = read_settings(tmp_path / "new")["finetune"]["optimiser"]
    assert (optimizer_settings["lr"], optimizer_settings["batch"]) == (5e-5, 2)
    synthetic_overrides = get_crnn_overrides("paper", "synthetic")
    assert (synthetic_overrides["optimiser"]["lr"], synthetic_overrides["least_steps"]) == (1e-4, 250_000)

    stored_directory = tmp_path / "stored"
    htrkit.finetune(
        "crnn", dataset_directory, **options, settings=SMALL_CRNN | {"commonest": False}, output=stored_directory
    )
    remove_commonest_setting(stored_directory, "finetune")
    assert htrkit.vlm_baseline(
        "crnn", dataset_directory, **options, settings=SMALL_CRNN, output=stored_directory
    ).finished
    assert read_settings(stored_directory)["finetune"]["optimiser"]["lr"] == 3e-4

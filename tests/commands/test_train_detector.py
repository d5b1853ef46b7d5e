import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import htrkit
from htrkit.core.errors import SignalInterruptError
from htrkit.models.detector_weights import read_detector
from htrkit.tasks.segmentation_sampler import CropSampler
from htrkit.tasks.segmentation_targets import AnnotatedLine, LabelChannel, build_training_page
from tests.page_factories import write_files
from tests.scan_factories import build_scan_xml, create_line_polygon, render_scan, write_annotated_scans

SMALL_SETTINGS = {"batch": 2, "crop_blocks": 2, "checks": 1}


def test_labels_follow_the_augmented_image():
    image, baselines = render_scan()
    image[:] = 215
    for (left, y), (right, _) in (baseline.astype(int) for baseline in baselines):
        image[y - 3 : y + 4, left:right] = 0
    lines = [AnnotatedLine(baseline, create_line_polygon(baseline), 0) for baseline in baselines]
    sampler = CropSampler([build_training_page(image, lines, 27)], 64)
    images, labels = sampler(sampler.draw_parameters(np.random.default_rng(0), 32))
    distances, pixels = labels[:, LabelChannel.BASELINE_DISTANCE], images[:, 0, ::2, ::2]
    assert pixels[distances < 5].median() < 0.4 * pixels[(distances > 30) & (distances < 50)].median()
    assert labels[:, LabelChannel.ASCENT][distances < 5].median() == pytest.approx(100 * 19 / 27, abs=2)


def test_interrupted_training_resumes_to_the_same_weights(tmp_path, monkeypatch):
    pages = write_annotated_scans(tmp_path / "pages", 2)
    options = {"init": "random", "size": "tiny", "steps": 30, "settings": SMALL_SETTINGS | {"lr": 0.02}}
    unbroken = htrkit.train_detector(pages, output=tmp_path / "unbroken", **options)
    assert unbroken.loss_last < 0.8 * unbroken.loss_first
    draw_parameters, calls = CropSampler.draw_parameters, []

    def interrupt_tenth_call(*arguments):
        calls.append(None)
        if len(calls) == 10:
            signal.raise_signal(signal.SIGINT)
        return draw_parameters(*arguments)

    monkeypatch.setattr(CropSampler, "draw_parameters", interrupt_tenth_call)
    with pytest.raises(SignalInterruptError):
        htrkit.train_detector(pages, output=tmp_path / "resumed", **options)
    resumed = htrkit.train_detector(pages, output=tmp_path / "resumed", **options)
    assert resumed.resumed_from > 0
    assert read_detector(resumed.path).fingerprint == read_detector(unbroken.path).fingerprint


def test_harmful_finetuning_keeps_the_initial_weights(run_cli):
    pages = write_annotated_scans(Path("pages"), 4)
    result = htrkit.train_detector(pages, steps=2, settings=SMALL_SETTINGS | {"lr": 0.05}, output="run")
    assert (result.train_pages, result.val_pages, result.kept_step, result.val_f1) == (3, 1, 0, 100)
    for stored, builtin in zip(*(read_detector(model).detector.parameters() for model in ("run", None)), strict=True):
        assert torch.equal(stored, builtin)
    assert "Validation F1 100.0" in run_cli("inspect", "run").stdout
    assert run_cli("segment", "pages/p0.png", "--model", "run", "--json").json()["lines"] == 6
    write_files(pages, {"splits.tsv": "p0.xml\ttest\n"})
    assert run_cli("evaluate", "run", "pages", "--json").json()["results"][0]["matched_lines"] == 6


def test_evaluate_scores_another_tools_files(run_cli):
    write_annotated_scans(Path("pages"), 2)
    image, baselines = render_scan()
    predicted = build_scan_xml("alto", "p0.png", image.repeat(2, 0).repeat(2, 1), [2 * b for b in baselines[:4]])
    write_files(Path("predicted"), {"p0.xml": predicted})
    result = run_cli("evaluate", "predicted", "pages", "--json").json()
    score = result["results"][0]
    assert (score["reference_lines"], score["detected_lines"], score["f1"]) == (12, 4, 50)
    assert [item["source"] for item in result["missing"]] == ["p1"]
    assert "F1 50.0" in run_cli("evaluate", "predicted", "pages").stdout


def test_recognizer_is_refused_as_a_detector(encoder_run, tmp_path):
    with pytest.raises(htrkit.UserError, match="is not a line detector"):
        htrkit.train_detector(tmp_path, init=encoder_run)

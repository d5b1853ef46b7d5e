import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import htrkit
from htrkit.analysis import sweep
from htrkit.analysis.pca_inputs import select_pca_splits
from tests.factories import write_line_source

SHORT_RUN_OPTIONS = {"steps": 4, "variance": [0.3, 0.7], "settings": {"hidden": 8}}


def create_bar_dataset(directory, high_variance_signal):
    """Import lines of three letters, each drawn as a bar, and return the dataset path.

    The noise is in many low-variance directions if `high_variance_signal`, and otherwise in four high-variance ones.
    """
    rng = np.random.default_rng(0)
    noise_patterns = rng.standard_normal((4, 64, 48))
    source_directory = directory / "source"
    source_directory.mkdir()
    for split, line_count in {"train": 240, "val": 20, "test": 40}.items():
        rows = []
        for line_index in range(line_count):
            text, image = "".join(rng.choice(list("abc"), 3)), np.full((64, 48), 150.0)
            for letter_index, letter in enumerate(text):
                top, left = 4 + 20 * "abc".find(letter), 16 * letter_index + 4
                image[top : top + 16, left : left + 8] -= 60 if high_variance_signal else 40
            if high_variance_signal:
                image += 22 * rng.standard_normal(image.shape)
            else:
                image += np.tensordot(12 * rng.standard_normal(4), noise_patterns, 1)
            Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(source_directory / f"{split}{line_index}.png")
            rows.append(f"{split}{line_index}.png\t{text}\n")
        (source_directory / f"{split}.tsv").write_text("".join(rows))
    return htrkit.import_lines(source_directory, output=directory / "data").path


@pytest.mark.parametrize(
    ("high_variance_signal", "options", "expected_phrase"),
    [
        (True, {"basis": "strip", "variance": 0.16}, "in the high-variance"),
        (False, {"variance": 0.2}, "in the low-variance"),
    ],
)
def test_conclusion_identifies_the_subspace_of_a_known_signal(high_variance_signal, options, expected_phrase, tmp_path):
    dataset_path = create_bar_dataset(tmp_path, high_variance_signal)
    result = htrkit.pca(dataset_path, **options, steps=200, settings={"hidden": 32}, output=tmp_path / "run")
    assert expected_phrase in result.verdict


def test_cli_writes_scores_and_images_and_the_report_correlates_them(run_cli, dataset_directory, encoder_run):
    flags = ["--variance=0.7", "--steps=4", "--set=hidden=8", "--json"]
    result = run_cli("pca", dataset_directory, *flags).json()
    assert [(point["mode"], point["variance"]) for point in result["results"]] == [
        ("full", 1),
        ("top", 0.7),
        ("bot", 0.7),
        ("bot+null", 0.7),
    ]
    _, top, bottom, bottom_with_null = result["results"]
    assert top["overlap"] == top["components"] + bottom["components"] - result["rank"] > 0
    assert bottom_with_null["components"] == bottom["components"] + 65_536 - result["rank"]
    assert bottom_with_null["variance_kept"]["test"] > bottom["variance_kept"]["test"]
    assert "inconclusive" in result["verdict"]
    assert len(result["pictures"]) == 4
    for name in result["pictures"]:
        with Image.open(f"{result['path']}/{name}") as image:
            assert np.ptp(np.asarray(image)) > 100

    result_with_encoder = run_cli("pca", dataset_directory, *flags, "--encoder", encoder_run).json()
    assert result_with_encoder["results"] == result["results"]
    (alignment,) = result_with_encoder["alignment"]
    assert alignment["r2_gap"] == pytest.approx(np.mean(alignment["r2_top"]) - np.mean(alignment["r2_bot"]))
    assert alignment["r2_gap"] != alignment["control_r2_gap"]
    assert run_cli("report", "--figure", "gap.png").exit_code == 2
    probe_result = run_cli("probe", encoder_run, dataset_directory, "--head=bilstm", "--steps=4", "--json").json()
    (correlation,) = run_cli("report", "--figure", "gap.png", "--json").json()["correlations"]
    assert correlation["gaps"] == [alignment["r2_gap"]]
    assert correlation["cers"] == [probe_result["results"][0]["cer"]]
    assert correlation["rho"] is None
    assert Path("gap.png").stat().st_size
    assert "R²-gap against" in run_cli("report").stdout


@pytest.mark.parametrize("use_disjoint_halves", [True, False])
def test_basis_uses_only_training_lines_and_halves_are_disjoint(dataset_directory, use_disjoint_halves):
    dataset = htrkit.Dataset(dataset_directory)
    splits = select_pca_splits(dataset, "test", use_disjoint_halves, 1000, seed=0)
    assert set(splits.basis) | set(splits.train) == set(dataset.get_split_indices("train"))
    assert len(set(splits.basis) & set(splits.train)) == (0 if use_disjoint_halves else 48)
    assert len(select_pca_splits(dataset, "test", use_disjoint_halves, 10, seed=0).basis) == 10


def test_full_rank_strip_basis_has_no_null_space(tmp_path, encoder_run):
    dataset_path = create_bar_dataset(tmp_path, high_variance_signal=True)
    result = htrkit.pca(dataset_path, basis="strip", encoders=encoder_run, output=tmp_path / "run", **SHORT_RUN_OPTIONS)
    bottom, bottom_with_null = result.results[2:4]
    assert result.rank == 256
    assert bottom_with_null.mode == "bot+null"
    assert (bottom.cer, bottom.components) == (bottom_with_null.cer, bottom_with_null.components)
    assert bottom.variance_kept["test"] == pytest.approx(0.3, abs=0.06)


def test_interrupted_sweep_resumes_with_the_cached_basis_to_the_same_result(dataset_directory, tmp_path, monkeypatch):
    expected = htrkit.pca(dataset_directory, output=tmp_path / "uninterrupted", **SHORT_RUN_OPTIONS)
    monkeypatch.setattr("htrkit.analysis.basis_cache.fit_basis", None)
    calls, train_probe_heads = [], sweep.train_probe_heads

    def interrupt_third_call(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return train_probe_heads(*arguments)

    monkeypatch.setattr(sweep, "train_probe_heads", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        htrkit.pca(dataset_directory, output=tmp_path / "resumed", **SHORT_RUN_OPTIONS)
    assert htrkit.pca(dataset_directory, output=tmp_path / "resumed", **SHORT_RUN_OPTIONS).results == expected.results
    assert 7 < len(calls) <= 7 + 2  # the next probe may have started before the interrupt


def test_concurrent_probes_equal_sequential_ones(dataset_directory, tmp_path, monkeypatch):
    options = {**SHORT_RUN_OPTIONS, "basis": "strip"}
    expected = htrkit.pca(dataset_directory, output=tmp_path / "sequential", **options)
    job_counts, train_probe_heads = [], sweep.train_probe_heads

    def count_jobs(jobs, context):
        job_counts.append(len(jobs))
        return train_probe_heads(jobs, context)

    monkeypatch.setattr(sweep, "train_probe_heads", count_jobs)
    monkeypatch.setattr(sweep, "count_concurrent_probes", lambda *_, **__: 3)
    result = htrkit.pca(dataset_directory, output=tmp_path / "concurrent", **options)
    assert max(job_counts) == 3
    assert result.results == expected.results
    assert len({point.cer for point in result.results}) > 2
    for path in (expected.path / "predictions").glob("*.jsonl"):
        assert (result.path / "predictions" / path.name).read_bytes() == path.read_bytes()


def test_step_count_doubles_until_the_target_cer_is_reached(dataset_directory, tmp_path):
    def collect_step_counts(target_cer):
        settings = {"hidden": 16, "least_steps": 3, "lr": 1e-2 if target_cer else 0, "aim": target_cer}
        output_directory = tmp_path / str(target_cer)
        result = htrkit.pca(dataset_directory, variance=0.5, basis="strip", settings=settings, output=output_directory)
        return {point.steps for point in result.results}

    assert (collect_step_counts(100), collect_step_counts(0)) == ({3}, {12})


def test_unlabeled_dataset_produces_images_and_no_sweep(run_cli, tmp_path):
    run_cli("import", write_line_source(tmp_path / "source", 8, 0, 0, labeled=False))
    result = run_cli("pca", "data/source", "--recipe=paper", "--json").json()
    assert (result["results"], len(result["pictures"]), result["lines"]) == ([], 3, 8)
    assert "needs transcribed" in run_cli("inspect", result["path"]).stdout


@pytest.mark.parametrize(
    ("line_count", "identical_images", "flags", "expected_message"),
    [
        (3, False, [], "too few"),
        (12, True, [], "no variance"),
        (12, False, ["--variance=1"], "between 0 and 1"),
        (12, False, ["--variance=nan"], "between 0 and 1"),
    ],
)
def test_invalid_input_fails_without_creating_a_run(
    run_cli, tmp_path, line_count, identical_images, flags, expected_message
):
    source_directory = write_line_source(tmp_path / "source", line_count, 0, 0)
    if identical_images:
        for image_path in (source_directory / "images").glob("*.png"):
            Image.new("L", (120, 64), 200).save(image_path)
    run_cli("import", "source")
    result = run_cli("pca", "data/source", *flags)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert not (tmp_path / "runs").exists()


def test_straightening_changes_the_basis_and_runs_without_the_setting_still_resume(dataset_directory, tmp_path):
    def run_pca(name, **settings):
        settings = {"hidden": 8, **settings}
        return htrkit.pca(
            dataset_directory, steps=2, variance=0.9, basis="strip", settings=settings, output=tmp_path / name
        )

    default_result, straightened_result = run_pca("default"), run_pca("straightened", straighten=True)
    assert default_result.results[1].variance_kept != straightened_result.results[1].variance_kept

    record_path = tmp_path / "default/run.json"
    record = json.loads(record_path.read_text())
    del record["settings"]["straighten"]  # as written by version 0.1
    record_path.write_text(json.dumps(record))
    assert run_pca("default") == default_result


def test_conclusion_ignores_a_bottom_subspace_that_contains_every_component(tmp_path):
    dataset_path = create_bar_dataset(tmp_path, high_variance_signal=False)
    result = htrkit.pca(dataset_path, variance=0.99, steps=200, settings={"hidden": 32}, output=tmp_path / "run")
    assert result.results[2].components == result.rank
    assert "needs every component" in result.verdict

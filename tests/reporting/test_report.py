import csv
import shutil
import subprocess

import pytest
from lxml import html

import htrkit
from htrkit.reporting.correlation import compute_spearman
from htrkit.reporting.run_summary import format_run_summary
from htrkit.reporting.terminal import format_report
from htrkit.storage.results import read_result
from htrkit.storage.run_directory import RunDirectory
from tests.factories import SMALL_SETTINGS
from tests.reporting.run_factories import write_encoder_run, write_pca_run, write_scored_run

NAME_WITH_METACHARACTERS = "=1+<script>x</script> %&_$\\input{x} [bold]Ж\x1b"
BILSTM = ("bilstm", 100)


@pytest.fixture(scope="module")
def report_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    for method, regime, cer in (("mae", "real", 4), ("mae", "synthetic", 6), ("moco", "real", 9)):
        encoder = write_encoder_run(directory / f"{method}-{regime}", method, regime=regime)
        for dataset in (NAME_WITH_METACHARACTERS, "b"):
            write_scored_run(encoder, dataset, {BILSTM: cer, ("bilstm", 10): 18})
    cells = {(mode, 0.5): (0.5, 30) for mode in ("top", "bot")}
    write_pca_run(directory / "pca", cells, "b", gaps={encoder: -0.25})
    suffixes = {"html": "html", "latex": "tex", "csv": "csv"}
    paths = {file_format: directory / "output" / f"my report.{suffix}" for file_format, suffix in suffixes.items()}
    htrkit.report(directory, **paths)
    return paths


def get_table(report, title):
    (table,) = (table for table in report.tables if title in table.title)
    return table


def get_cers(report, title="a: test CER"):
    return {row[0]: row[1] for row in get_table(report, title).rows}


def write_probed_encoder(directory, cer, dataset="a", **encoder_options):
    return write_scored_run(write_encoder_run(directory, **encoder_options), dataset, {BILSTM: cer})


def test_tables_contain_rescue_gaps_means_regime_shifts_and_label_budgets(tmp_path):
    encoder = write_encoder_run(tmp_path / "mae")
    write_scored_run(encoder, "a", {BILSTM: 4, ("linear", 100): 10, ("bilstm", 10): 40})
    write_scored_run(encoder, "b", {BILSTM: 8, ("linear", 100): 22})
    write_probed_encoder(tmp_path / "synthetic", 14, regime="synthetic")
    write_probed_encoder(tmp_path / "moco", 4, method="moco")
    report = htrkit.report(tmp_path)
    assert get_table(report, "by dataset").rows[0] == ["mae real", "4.0* (+6.0)", "8.0 (+14.0)", "6.0 (+10.0)"]
    assert get_table(report, "synthetic to real").rows == [["mae", "bilstm", "1", "14.0", "4.0", "-10.0"]]
    assert get_table(report, "by label budget").rows[0] == ["mae real", "40.0", "4.0"]
    is_tied_with_best = {name: cell.endswith("*") for name, cell in get_cers(report).items()}
    assert is_tied_with_best == {"mae real": True, "moco real": True, "mae synthetic": False}
    assert not report.warnings


def test_unequal_budgets_produce_a_warning_and_a_corrupt_run_is_skipped(tmp_path):
    write_probed_encoder(tmp_path / ("[bold]\x1b" + "long" * 30), 4)
    write_probed_encoder(tmp_path / "moco", 6, method="moco", steps=99)
    (write_probed_encoder(tmp_path / "siglip", 6, method="siglip") / "result.json").write_text("{")
    report = htrkit.report(tmp_path)
    assert "99 steps of 8 lines (moco)" in report.warnings[0]
    assert ["siglip" in problem.source for problem in report.problems] == [True]
    assert len(report.results) == 2
    lines = format_report(report)
    assert max(map(len, lines)) <= 80
    assert any("[bold]\\x1b" in line for line in lines)


def test_runs_are_pooled_by_their_settings_and_not_by_their_directory_names(tmp_path):
    write_probed_encoder(tmp_path / "mae/encoder", 4, mask_ratio=0.75)
    write_probed_encoder(tmp_path / "mae_s1", 6, seed=1, mask_ratio=0.75)
    write_probed_encoder(tmp_path / "half/encoder", 20, seed=2, mask_ratio=0.5)
    write_probed_encoder(tmp_path / "simmim/encoder", 30, seed=3, method="simmim", mask_ratio=0.75)
    assert get_cers(htrkit.report(tmp_path)) == {
        "mae mask_ratio=0.75": "5.0 (0.0–17.7) ±1.4*",
        "mae mask_ratio=0.5": "20.0 (20.0–20.0)*",
        "simmim": "30.0 (30.0–30.0)",
    }


def test_probes_of_one_encoder_do_not_count_as_seeds_beside_other_encoders(tmp_path):
    first, second = (write_encoder_run(tmp_path / f"mae{seed}", seed=seed) for seed in (0, 1))
    for encoder, seed, cer in ((first, 0, 3), (first, 1, 4), (first, 2, 5), (second, 0, 6)):
        write_scored_run(encoder, "a", {BILSTM: cer}, seed=seed)
    assert get_cers(htrkit.report(tmp_path)) == {"mae": "5.0 (0.0–17.7) ±1.4"}


def test_stored_probes_whose_encoders_were_replaced_are_not_pooled(tmp_path):
    for seed in (0, 1):
        write_probed_encoder(tmp_path / f"mae{seed}", 4 + seed, seed=seed, mask_ratio=0.5 + seed / 4)
    shutil.rmtree(tmp_path / "mae1")
    shutil.copytree(tmp_path / "mae0", tmp_path / "mae1")
    assert len(get_cers(htrkit.report(tmp_path))) == 2


def test_new_runs_are_pooled_and_named_after_their_encoders_are_deleted(dataset_directory, tmp_path):
    for index, (seed, mask_ratio) in enumerate([(0, 0.5), (1, 0.5), (2, 0.75)]):
        options = {"size": "tiny", "steps": 1, "seed": seed, "settings": SMALL_SETTINGS | {"mask_ratio": mask_ratio}}
        encoder = htrkit.pretrain("mae", dataset_directory, **options, output=tmp_path / "encoder").path
        htrkit.probe(encoder, dataset_directory, heads="linear", steps=1, output=tmp_path / str(index))
        shutil.rmtree(encoder)
    report = htrkit.report(tmp_path)
    assert list(report.row_names.values()) == ["mae mask_ratio=0.5", "mae mask_ratio=0.5", "mae mask_ratio=0.75"]
    assert "Seeds: " in " ".join(get_table(report, "test CER").notes)
    assert get_table(report, "Datasets").rows == [["lines", "–", "48", "8", "16", "72", "evaluation"]]


def test_significance_marks_and_ranks_respect_the_variance_of_seeds(tmp_path):
    cers_by_method = {"mae": (5.5, 6), "simmim": (4, 11), "ijepa": (13.5, 15.5)}
    for method, cers in cers_by_method.items():
        for seed, cer in enumerate(cers):
            write_probed_encoder(tmp_path / f"{method}{seed}", cer, method=method, seed=seed)
    report = htrkit.report(tmp_path)
    assert [cell.endswith("*") for cell in get_cers(report).values()] == [True, True, False]
    assert [ranks[1] for ranks in get_table(report, "a: test CER").ranks] == [1, 2, 0]


def test_regime_shift_does_not_average_ablations(tmp_path):
    write_probed_encoder(tmp_path / "synthetic", 10, regime="synthetic", mask_ratio=0.75)
    write_probed_encoder(tmp_path / "real", 6, mask_ratio=0.75)
    write_probed_encoder(tmp_path / "ablation", 40, mask_ratio=0.95)
    rows = get_table(htrkit.report(tmp_path), "synthetic to real").rows
    assert rows == [["mae mask_ratio=0.75", "bilstm", "1", "10.0", "6.0", "-4.0"]]


def test_recognizers_are_grouped_by_family_with_their_stage_three_gains(tmp_path):
    for method, encoder_rate, cer in (("mae", 0, 5), ("random", 1, 8)):
        encoder = write_encoder_run(tmp_path / method, method)
        for dataset, gain in (("a", 1), ("b", 2)):
            options = {"command": "vlm", "encoder_rate": encoder_rate}
            tuned = write_scored_run(encoder, dataset, {("vlm", 9): cer}, stage="tune", **options)
            write_scored_run(tuned, dataset, {("vlm", 9): cer - gain}, command="vlm", stage="unfreeze")
    table = get_table(htrkit.report(tmp_path), "VLMs and baselines")
    assert table.rows == [
        ["random VLM", "7.0 (-1.0)", "6.0 (-2.0)", "6.5 (-1.5)"],
        ["random VLM, stage 2", "8.0", "8.0", "8.0"],
        ["mae VLM", "4.0* (-1.0)", "3.0* (-2.0)", "3.5 (-1.5)"],
        ["mae VLM, frozen", "5.0", "5.0", "5.0"],
    ]
    assert table.groups == ["No pretraining"] * 2 + ["Pixel reconstruction"] * 2
    assert [ranks[-1] for ranks in table.ranks] == [0, 0, 1, 2]


def test_charset_floor_is_shown_and_the_mean_over_lines_leads(tmp_path):
    run = write_scored_run(write_encoder_run(tmp_path / "mae"), "a", {BILSTM: 20}, unknown_count=30, line_mean=True)
    table = get_table(htrkit.report(tmp_path), "a: test CER")
    assert (table.header[-1], table.rows[0][-1]) == ("floor", "15.0")
    summary = " ".join(format_run_summary(read_result(RunDirectory(run))))
    assert summary.index("CER by line") < summary.index("corpus CER")
    assert "cannot be below 15.0" in summary


def test_pretrained_test_lines_are_left_out_for_all_rows_or_else_the_row_is_not_ranked(tmp_path):
    write_probed_encoder(tmp_path / "mae", 4)
    for method, cer, line_count in (("simmim", 6, 5), ("moco", 1, 20)):
        line_ids = [f"line{index}" for index in range(line_count)]
        write_scored_run(write_encoder_run(tmp_path / method, method), "a", {BILSTM: cer}, pretrained_on=line_ids)
    report = htrkit.report(tmp_path)
    starred = {name: cell.endswith("*") for name, cell in get_cers(report, "a: test CER (%) on 15 lines").items()}
    assert starred == {"moco": False, "mae": True, "simmim": False}
    assert "simmim was pretrained on 5 test lines of a" in report.warnings


def test_sweeps_and_correlations_are_pooled_over_seeds(tmp_path):
    for seed in (0, 1):
        encoder = write_encoder_run(tmp_path / f"mae_s{seed}", seed=seed)
        for index, dataset in enumerate("abc"):
            write_scored_run(encoder, dataset, {BILSTM: 10 * (index + 1) + seed})
            cells = {("top", 0.5): (0.5, 20 + seed), ("bot", 0.5): (0.5, 40 - seed)}
            write_pca_run(tmp_path / f"pca-{dataset}{seed}", cells, dataset, seed, {encoder: 0.5 - index / 10 + seed})
    report = htrkit.report(tmp_path)
    assert get_table(report, "a, default recipe: 256 components").rows[1][-1] == "20.5 (14.1–26.9) ±0.7"
    verdict = get_table(report, "a, default recipe: CER").notes[-1]
    assert "high-variance directions" in verdict
    assert "over 2 seeds" in verdict
    (correlation,) = report.correlations
    assert (correlation.cers, correlation.seeds, correlation.rho) == ([10.5, 20.5, 30.5], [2] * 3, pytest.approx(-1))
    assert correlation.gaps == pytest.approx([1.0, 0.9, 0.8])


@pytest.mark.parametrize(
    ("bottom_cells_by_seed", "expected_phrase"),
    [
        ([{0.05: (0.05, 79), 0.2: (0.2, 42), 0.3: (0.3, 38)}], "low-variance directions"),
        ([{0.05: (0.05, 79), 0.2: (0.2, 60), 0.3: (0.3, 55)}], "provisional, from one seed"),
        ([{0.05: (0.05, 79)}], "top keeps 29% of the variance and bot 5%, which cannot be compared"),
        ([{0.3: (0.3, 50)}, {0.3: (0.3, 58)}], "Neither end"),
        ([{0.3: (0.3, 55)}, {0.3: (0.3, 56)}], "high-variance directions"),
        ([{0.3: (1, 15)}], "needs every component"),
    ],
)
def test_verdict_compares_at_the_variance_really_kept(tmp_path, bottom_cells_by_seed, expected_phrase):
    for seed, bottom_cells in enumerate(bottom_cells_by_seed):
        cells = {("top", threshold): (0.29, 44) for threshold in bottom_cells}
        cells |= {("bot", threshold): value for threshold, value in bottom_cells.items()}
        write_pca_run(tmp_path / str(seed), cells, seed=seed)
    assert expected_phrase in htrkit.report(tmp_path).tables[-1].notes[-1]


def test_each_end_is_interpolated_at_the_variance_of_the_other(tmp_path):
    cells = {("top", 0.2): (0.3, 40), ("top", 0.5): (0.5, 20), ("bot", 0.2): (0.2, 50), ("bot", 0.5): (0.4, 40)}
    write_pca_run(tmp_path / "pca", cells)
    rows = get_table(htrkit.report(tmp_path), "at equal variance").rows
    assert [row[1:4] for row in rows] == [["30/30", "40.0", "45.0†"], ["40/40", "30.0†", "40.0"]]


def test_names_are_escaped_in_every_format_and_existing_files_are_not_overwritten(report_paths):
    expected_name, document = NAME_WITH_METACHARACTERS.replace("\x1b", "\\x1b"), html.parse(report_paths["html"])
    assert not document.xpath("//script")
    assert expected_name in document.xpath("//th/text()")
    assert all(source.startswith("data:") for source in document.xpath("//@src"))
    assert len(document.xpath("//figure")) == 5
    assert "6.0" in document.xpath("//td/u/text()")
    assert "Contrastive" in document.xpath("//tr[@class='group']/th/text()")
    assert {row["dataset"] for row in read_csv_rows(report_paths)} == {f"'{expected_name}", "b"}
    assert "\\input" not in report_paths["latex"].read_text(encoding="utf-8")
    with pytest.raises(htrkit.UserError, match="exists"):
        htrkit.report(report_paths["html"].parents[1], html=report_paths["html"])


def read_csv_rows(report_paths):
    return list(csv.DictReader(report_paths["csv"].read_text(encoding="utf-8-sig").splitlines()))


def test_csv_contains_scores_sweeps_and_gaps(report_paths):
    rows = read_csv_rows(report_paths)
    assert ("score", "mae real", "4.0") in [(row["kind"], row["system"], row["cer"]) for row in rows]
    sweep_rows = [(row["mode"], row["variance_kept"], row["cer"]) for row in rows if row["kind"] == "sweep"]
    assert sweep_rows == [("full", "1.0", "15.0"), ("top", "0.5", "30.0"), ("bot", "0.5", "30.0")]
    assert [row["r2_gap"] for row in rows if row["kind"] == "gap"] == ["-0.25"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
def test_latex_output_compiles(report_paths):
    path = report_paths["latex"]
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", path.name], cwd=path.parent, check=True)
    assert path.with_suffix(".pdf").stat().st_size


def test_spearman_p_value_is_one_third_for_three_perfectly_ordered_pairs():
    assert compute_spearman([0.1, 0.2, 0.3], [9, 5, 2]) == pytest.approx((-1, 1 / 3))
    assert compute_spearman([0.1, 0.2], [9, 5]) == compute_spearman([1, 1, 1], [9, 5, 2]) == (None, None)

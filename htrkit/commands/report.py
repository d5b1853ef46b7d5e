"""`htrkit report`: compare runs using only their stored results."""

from pathlib import Path

from htrkit.core.errors import SkippedItem, UserError, require_choice
from htrkit.core.filesystem import StrPath, require_new_path
from htrkit.core.paths import RUNS_ROOT, Paths, to_paths
from htrkit.reporting.csv_export import write_csv
from htrkit.reporting.records import Record, read_records
from htrkit.reporting.report_builder import Report, build_report
from htrkit.storage.run_directory import RECORD_FILE, RunDirectory

_MAX_SEARCH_DEPTH = 3


def report(
    runs: Paths = None,
    *,
    html: StrPath | None = None,
    latex: StrPath | None = None,
    csv: StrPath | None = None,
    figure: StrPath | None = None,
    force: bool = False,
) -> Report:
    """Build comparison tables for `runs`: run directories or their parent directories, by default `runs/`.

    Corrupt and unfinished runs are listed in `problems`. `html`, `latex` and `csv` are output files.
    `figure` is a .png, .pdf or .svg output file for the plot of CER against R²-gap.
    """
    for flag, output_file, suffixes in (
        ("--html", html, (".html", ".htm")),
        ("--latex", latex, (".tex",)),
        ("--csv", csv, (".csv",)),
        ("--figure", figure, (".png", ".pdf", ".svg")),
    ):
        if output_file is not None:
            require_choice(f"{flag} file suffix", Path(output_file).suffix.lower(), suffixes)
            require_new_path(Path(output_file), force)
    records: list[Record] = []
    problems = []
    for directory in _find_run_directories(to_paths(runs) or [RUNS_ROOT]):
        try:
            is_finished, run_records = read_records(RunDirectory(directory))
        except UserError as error:
            problems.append(SkippedItem(str(directory), str(error).removeprefix(f"{directory}/")))
            continue
        records += run_records
        if not is_finished:
            problems.append(SkippedItem(str(directory), "unfinished; run its command again to resume it"))
    result = build_report(records, problems)
    if figure is not None:
        if not result.correlations:
            raise UserError(
                f"--figure {figure}: no R²-gap has a matching probe; "
                "run `htrkit probe` and `htrkit pca --encoder` with the same encoder and dataset"
            )
        from htrkit.reporting.figures import write_correlation_plot  # importing matplotlib is slow

        write_correlation_plot(Path(figure), result.correlations)
    if csv is not None:
        write_csv(Path(csv), result)
    if html is not None:
        from htrkit.reporting.html import write_html

        write_html(Path(html), result)
    if latex is not None:
        from htrkit.reporting.latex import write_latex

        write_latex(Path(latex), result, force)
    return result


def _find_run_directories(paths: list[Path]) -> list[Path]:
    """Return the run directories at or under `paths`, without duplicates."""
    directories = []
    for path in paths:
        if not (matching_runs := _search_directory(path, _MAX_SEARCH_DEPTH)):
            raise UserError(f"{path}: no run there; specify a run directory, or create one with `htrkit pretrain mae`")
        directories += matching_runs
    return list({directory.resolve(): directory for directory in directories}.values())


def _search_directory(path: Path, max_depth: int) -> list[Path]:
    """The stages inside a run are not searched."""
    if any(path.glob(RECORD_FILE)):  # unlike `Path.exists`, this does not raise for an unreadable directory
        return [path]
    children = sorted(path.glob("[!.]*/")) if max_depth else []
    return [directory for child in children for directory in _search_directory(child, max_depth - 1)]

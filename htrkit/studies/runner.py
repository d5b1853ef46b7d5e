"""`htrkit study`: run all jobs of a study file and write its report."""

import shlex
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from htrkit.analysis.pca_settings import PIXELS_PER_SAMPLE
from htrkit.commands.report import report
from htrkit.core.console import log_message
from htrkit.core.errors import SkippedItem, UserError, require_choice
from htrkit.core.filesystem import StrPath, lock_directory
from htrkit.core.output_ledger import OutputState, get_output_state, record_output
from htrkit.core.paths import RUNS_ROOT, make_file_name
from htrkit.core.serialization import read_json, write_json
from htrkit.models.encoder import SIZES
from htrkit.runtime.context import create_execution_context
from htrkit.studies.config import StudyConfig, read_study_config
from htrkit.studies.cost_model import CostEstimate, count_training_lines, estimate_cost
from htrkit.studies.inputs import resolve_external_encoders, resolve_inputs, write_starter_text
from htrkit.studies.job_status import find_pending_jobs, set_aside_stale_outputs
from htrkit.studies.jobs import Job, expand_jobs
from htrkit.studies.local_executor import LocalExecutor
from htrkit.studies.scheduler import run_jobs
from htrkit.studies.throughput import measure_throughput
from htrkit.tasks.options import RECIPES
from htrkit.tasks.vlm_settings import BASELINES

_REPORTED_RUNS_FILE = "reported.json"


@dataclass(frozen=True)
class JobSummary:
    name: str
    command: str
    done: bool
    seconds: float | None = None  # estimated duration; dry run only
    bytes: float | None = None  # estimated disk usage; dry run only


@dataclass(frozen=True)
class StudyResult:
    path: Path  # directory of the reports and logs
    jobs: list[JobSummary]
    at_once: int  # number of concurrent jobs
    failed: list[SkippedItem] = field(default_factory=list)
    missing: list[SkippedItem] = field(default_factory=list)  # inputs that do not exist; dry run only
    reports: list[Path] = field(default_factory=list)


def study(file: StrPath, *, dry_run: bool = False, slurm: bool = False, jobs: int | None = None) -> StudyResult:
    """Run the unfinished jobs of the study `file`, up to `jobs` concurrently, and write the reports.

    A failed job and its dependents are listed in `failed`; all other jobs still run.
    """
    if jobs is not None and not 1 <= jobs <= 256:
        raise UserError(f"--jobs {jobs}: expected an integer from 1 to 256")
    config = read_study_config(Path(file))
    try:
        _validate_config_values(config)
        dataset_inputs, file_inputs, missing_inputs = resolve_inputs(config)
        line_counts = count_training_lines(config, dataset_inputs)
        all_jobs = expand_jobs(config, dataset_inputs, file_inputs, resolve_external_encoders(config))
        costs = _estimate_costs(all_jobs, config, line_counts)
        if missing_inputs and not dry_run:
            raise UserError("missing inputs:" + "".join(f"\n  {item.source}: {item.reason}" for item in missing_inputs))
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    output_directory = RUNS_ROOT / make_file_name("study", Path(file).stem)
    log_directory = output_directory / "logs"
    local_executor = LocalExecutor(log_directory, config.size, jobs)
    if dry_run:
        summaries = _summarize_with_estimates(all_jobs, costs, config.size, local_executor.threads_per_slot)
        return StudyResult(output_directory, summaries, local_executor.slot_count, missing=missing_inputs)

    if slurm:
        from htrkit.studies.slurm_executor import SlurmExecutor  # submitit is an optional dependency
    executor = SlurmExecutor(log_directory, config.slurm, jobs) if slurm else local_executor

    def run_job(job: Job, slot_index: int) -> str:
        set_aside_stale_outputs(job)
        return executor.run_job(job, slot_index)

    with lock_directory(output_directory):
        pending_jobs = find_pending_jobs(all_jobs)
        log_message(
            f"{file}: {len(pending_jobs)} of {len(all_jobs)} jobs are pending; "
            f"running {executor.slot_count} at a time; logs in {log_directory}"
        )
        log_directory.mkdir(exist_ok=True)
        if config.vlm and not config.vlm.lm.text:
            write_starter_text()
        with closing(local_executor):
            failures = run_jobs(pending_jobs, run_job, executor.slot_count, executor.cancel_jobs)
        report_paths = _write_reports(all_jobs, output_directory, force=bool(pending_jobs))
    return StudyResult(output_directory, _summarize_jobs(all_jobs), executor.slot_count, failures, reports=report_paths)


def _validate_config_values(config: StudyConfig) -> None:
    require_choice("size", config.size, SIZES)
    require_choice("recipe", config.recipe, RECIPES)
    for kind, names, choices in (
        ("regime", config.regimes or [""], ("synthetic", "real")),
        ("baseline", config.baselines, BASELINES),
        ("basis", config.pca.bases if config.pca else [], PIXELS_PER_SAMPLE),
    ):
        for name in names:
            require_choice(kind, name, choices)
    if repeated_names := config.datasets.keys() & config.pretraining_datasets.keys():
        raise UserError(f"{min(repeated_names)} is in both datasets and pretraining_datasets; remove one of them")
    if config.pretraining_datasets and "real" not in config.regimes:
        raise UserError('pretraining_datasets are used only by the real regime; add "real" to regimes')
    if "synthetic" in config.datasets | config.pretraining_datasets:
        raise UserError("datasets.synthetic: the name is reserved; rename the dataset")
    if not config.seeds or not all(0 <= seed < 2**32 for seed in config.seeds):
        raise UserError(f"seeds is {config.seeds}; expected one or more integers from 0 to {2**32 - 1}")
    if config.pca and not all(0 < fraction < 1 for fraction in config.pca.variance):
        raise UserError(f"pca.variance is {config.pca.variance}; expected fractions between 0 and 1")


def _estimate_costs(jobs: list[Job], config: StudyConfig, line_counts: dict[str, int]) -> list[CostEstimate]:
    """Estimate the cost of each job. An error in a job's settings is prefixed with its stage and variant."""
    costs = []
    for job in jobs:
        try:
            costs.append(estimate_cost(job, config, line_counts[job.dataset_name]))
        except UserError as error:
            raise UserError(f"in {job.stage} {job.variant}".strip() + f": {error}") from None
    return costs


def _summarize_jobs(jobs: list[Job]) -> list[JobSummary]:
    pending_jobs = set(find_pending_jobs(jobs))
    return [JobSummary(job.name, shlex.join(["htrkit", *job.build_command()]), job not in pending_jobs) for job in jobs]


def _summarize_with_estimates(
    jobs: list[Job], costs: list[CostEstimate], model_size: str, thread_count: int
) -> list[JobSummary]:
    context, original_thread_count = create_execution_context(), torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        log_message(f"Measuring throughput with {context}")
        throughput = measure_throughput(model_size, context)
    finally:
        torch.set_num_threads(original_thread_count)
    return [
        replace(summary, seconds=throughput.estimate_seconds(cost), bytes=cost.disk_bytes)
        for summary, cost in zip(_summarize_jobs(jobs), costs, strict=True)
    ]


def _write_reports(jobs: list[Job], output_directory: Path, force: bool) -> list[Path]:
    """Write the reports and return their paths. Without `force`, reports that cover the same runs are reused."""
    pending_jobs = set(find_pending_jobs(jobs))
    # A finished run is still pending if retraining its initial weights failed, and is then not reported.
    reported_jobs = [job for job in jobs if job.is_training and pending_jobs.isdisjoint(job.dependencies)]
    run_directories = list(
        dict.fromkeys(job.output_directory for job in reported_jobs if job.output_directory.exists())
    )
    if not run_directories:
        return []
    report_paths = [output_directory / f"report.{suffix}" for suffix in ("html", "tex", "csv")]
    manifest_path, manifest = output_directory / _REPORTED_RUNS_FILE, {"runs": list(map(str, run_directories))}
    if force or not all(map(Path.exists, [*report_paths, manifest_path])) or read_json(manifest_path) != manifest:
        _record_legacy_reports(manifest_path, report_paths)
        manifest_path.unlink(missing_ok=True)
        log_message("Writing the reports")
        html_path, latex_path, csv_path = report_paths
        report(run_directories, html=html_path, latex=latex_path, csv=csv_path, force=True)
        write_json(manifest_path, manifest)
    return report_paths


def _record_legacy_reports(manifest_path: Path, report_paths: list[Path]) -> None:
    """Make the reports of a release without output ledgers replaceable, unless they changed after its manifest."""
    if get_output_state(manifest_path) is OutputState.UNRECORDED:
        for path in [*report_paths, *manifest_path.parent.glob("report-figures/*.pdf")]:
            if path.exists() and path.stat().st_mtime <= manifest_path.stat().st_mtime:
                record_output(path)

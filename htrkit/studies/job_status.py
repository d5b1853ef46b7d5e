"""Decide which jobs are done. A run is stale if the weights that it started from have since been replaced."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count

from htrkit.core.console import log_message
from htrkit.core.errors import UserError
from htrkit.data.dataset import Dataset
from htrkit.storage.run_directory import WEIGHTS_FILE, RunDirectory
from htrkit.storage.tensor_file import read_checksum
from htrkit.studies.jobs import Job, ModelInput

STALE_RUNS_DIRECTORY = ".stale"  # beside the runs; hidden, so that `htrkit report` omits it


def find_pending_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Return the jobs that are unfinished or stale, or that use the weights of such a job. `jobs` is in order."""
    pending_jobs: dict[Job, None] = {}
    for job in jobs:
        sources = [other for other in (*job.dependencies, *job.encoder_jobs) if other.is_training]
        if any(source in pending_jobs for source in sources) or not _is_done(job):
            pending_jobs[job] = None
    return list(pending_jobs)


def set_aside_stale_outputs(job: Job) -> None:
    """Move the stale run of `job`, or drop its stale R²-gaps. Call it after the job's dependencies have finished."""
    run = RunDirectory(job.output_directory)
    with suppress(UserError):  # a missing or corrupt run is left to the job's command
        if job.stage == "gaps" and (result := run.read_result_json()):
            fingerprints = {other.output_directory.name: _read_fingerprint(other) for other in job.encoder_jobs}
            alignments = [
                alignment
                for alignment in result["alignment"]
                if fingerprints.get(alignment["encoder"]) in (None, alignment["fingerprint"])
            ]
            if alignments != result["alignment"]:
                run.write_result(result | {"alignment": alignments})
        elif _is_stale(job):
            stale_directory = run.path.parent / STALE_RUNS_DIRECTORY
            stale_directory.mkdir(exist_ok=True)
            target = next(path for index in count(1) if not (path := stale_directory / f"{job.name}-{index}").exists())
            run.path.rename(target)
            log_message(f"{job.name}: its initial weights were retrained; moved the previous run to {target}")


def _is_done(job: Job) -> bool:
    try:
        if job.stage in ("render", "import"):
            return bool(Dataset(job.output_directory))
        if job.stage == "export":
            return len(list(job.output_directory.glob("*.tsv"))) == 3  # one per split
        result = RunDirectory(job.output_directory).read_result_json() or {}
        if not result.get("finished") or _is_stale(job):
            return False
        measured_fingerprints = {alignment["fingerprint"] for alignment in result.get("alignment", [])}
        encoders: list[Job | ModelInput] = [*job.encoder_jobs, *job.external_encoders]
        return set(map(_read_fingerprint, encoders)) - {None} <= measured_fingerprints
    except UserError:
        return False


def _is_stale(job: Job) -> bool:
    fingerprints = {_read_fingerprint(other) for other in job.dependencies if other.is_training}
    if not fingerprints:
        return False
    stored_fingerprints = RunDirectory(job.output_directory).read_record()["settings"]["encoder"].split("+")
    return not fingerprints - {None} <= set(stored_fingerprints)


def _read_fingerprint(source: Job | ModelInput) -> str | None:
    """Return None for a run whose weights file is missing."""
    if isinstance(source, ModelInput):
        return source.key
    weights_path = source.output_directory / WEIGHTS_FILE
    return f"{read_checksum(weights_path):08x}" if weights_path.exists() else None

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import htrkit
from htrkit.cli.output import JsonOption, format_command, print_result

if TYPE_CHECKING:
    from htrkit.studies.runner import StudyResult

_SECONDS_PER_UNIT = {"days": 86_400, "h": 3600, "min": 60}


def study(
    file: Annotated[Path, typer.Argument(help="A study file, such as studies/smoke.toml.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the jobs with their estimated time and disk usage.")
    ] = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the jobs to a SLURM cluster.")] = False,
    jobs: Annotated[int | None, typer.Option(help="Number of concurrent jobs. [default: one per GPU]")] = None,
    as_json: JsonOption = False,
) -> None:
    """Run all jobs of a study and write its report. Run it again to resume."""
    result = htrkit.study(file, dry_run=dry_run, slurm=slurm, jobs=jobs)
    if dry_run:
        print_result(result, as_json, _format_plan(result), format_command("study", file))
        return
    lines = [f"{sum(job.done for job in result.jobs)} of {len(result.jobs)} jobs are done"]
    lines += [f"Wrote {path}" for path in result.reports]
    lines += [f"Failed: {item.source}: {item.reason}" for item in result.failed]
    print_result(result, as_json, lines, format_command("study", file) if result.failed else "")
    raise typer.Exit(1 if result.failed else 0)


def _format_plan(result: "StudyResult") -> list[str]:
    lines = []
    for job in result.jobs:
        estimate = f"{_format_time_estimate(job.seconds or 0):>12} {_format_byte_count(job.bytes or 0):>10}"
        lines.append(f"{job.name:56} {'done' if job.done else estimate}")
    pending_jobs = [job for job in result.jobs if not job.done]
    total_seconds = sum(job.seconds or 0 for job in pending_jobs)
    total_bytes = sum(job.bytes or 0 for job in pending_jobs)
    return [
        *lines,
        f"{len(pending_jobs)} of {len(result.jobs)} jobs are pending: "
        f"roughly {_format_time_estimate(total_seconds)} of compute and {_format_byte_count(total_bytes)}.",
        f"That is {_format_time_estimate(total_seconds / result.at_once)} with --jobs {result.at_once}. "
        "--json lists their commands.",
        *(f"{item.source}: {item.reason}" for item in result.missing),
    ]


def _format_time_estimate(seconds: float) -> str:
    """Round `seconds` to the largest unit in which it is at least 2."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:,.0f} s"


def _format_byte_count(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.0f} MB"

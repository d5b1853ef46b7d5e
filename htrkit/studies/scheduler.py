"""Start each job once its dependencies have finished. A failure skips only the jobs that depend on it."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace

from htrkit.core.console import format_duration, log_message
from htrkit.core.errors import SkippedItem
from htrkit.studies.jobs import Job

JobRunner = Callable[[Job, int], str]  # (job, slot index) -> failure reason, or "" on success


def run_jobs(
    jobs: Sequence[Job], run_job: JobRunner, slot_count: int, cancel_jobs: Callable[[], None]
) -> list[SkippedItem]:
    """Run `jobs`, which must be in dependency order. Return the failed jobs and their dependents."""
    pending_jobs, free_slots = list(jobs), list(range(slot_count))
    failure_reasons: dict[str, str] = {}
    running_jobs: dict[Future[str], tuple[Job, int, float]] = {}
    with ThreadPoolExecutor(slot_count) as thread_pool:
        try:
            while pending_jobs or running_jobs:
                incomplete_outputs = {job.output_directory for job, _, _ in running_jobs.values()}
                for job in list(pending_jobs):
                    if failed_names := [other.name for other in job.dependencies if other.name in failure_reasons]:
                        failure_reasons[job.name] = f"needs {failed_names[0]}"
                        pending_jobs.remove(job)
                        continue
                    # The job's own directory counts too: the "pca" and "gaps" stages write to the same one.
                    accessed_outputs = (other.output_directory for other in (job, *job.dependencies, *job.encoder_jobs))
                    if free_slots and incomplete_outputs.isdisjoint(accessed_outputs):
                        pending_jobs.remove(job)
                        encoder_jobs = [other for other in job.encoder_jobs if other.name not in failure_reasons]
                        slot_index = free_slots.pop()
                        future = thread_pool.submit(run_job, replace(job, encoder_jobs=encoder_jobs), slot_index)
                        running_jobs[future] = job, slot_index, time.monotonic()
                    incomplete_outputs.add(job.output_directory)
                for future in wait(running_jobs, return_when=FIRST_COMPLETED).done:
                    job, slot_index, start_time = running_jobs.pop(future)
                    free_slots.append(slot_index)
                    if failure_reason := future.result():
                        failure_reasons[job.name] = failure_reason
                    status = "failed" if failure_reason else f"done in {format_duration(time.monotonic() - start_time)}"
                    completed_count = len(jobs) - len(pending_jobs) - len(running_jobs)
                    log_message(f"[{completed_count}/{len(jobs)}] {job.name}: {status}")
        except BaseException:
            cancel_jobs()
            raise
    return [SkippedItem(name, reason) for name, reason in failure_reasons.items()]

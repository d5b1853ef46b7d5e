"""Time to open a dataset, and shuffled batch throughput on one core: python -m benchmarks.loading [DATA]"""

import os
import sys
import tempfile
import time
from pathlib import Path

import htrkit
from htrkit.data.dataset import Dataset
from htrkit.data.sampling import DatasetSubset, Sampler

BATCH_SIZE, STEP_COUNT = 32, 500


def evict_from_page_cache(dataset):
    """Simulate a corpus that is much larger than memory."""
    for shard_path in dataset.shards:
        with shard_path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_benchmark(dataset_path):
    start_time = time.perf_counter()
    dataset = Dataset(dataset_path)
    subset = DatasetSubset(dataset, dataset.get_split_indices("train"))
    sampler = Sampler([subset], BATCH_SIZE, seed=0, buckets_per_octave=8)
    sampler(0)
    print(f"{len(dataset):,} lines: first batch after {time.perf_counter() - start_time:.2f} s")
    if hasattr(os, "posix_fadvise"):
        evict_from_page_cache(dataset)
    line_count = BATCH_SIZE * STEP_COUNT
    for cache_state in ("from disk", "cached"):
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        for step in range(STEP_COUNT):
            sampler(step)
        wall_seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        wall_rate, cpu_rate = line_count / wall_seconds, line_count / cpu_seconds
        print(f"{cache_state}: {wall_rate:,.0f} lines/s, {cpu_rate:,.0f} per CPU-second")


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory, "lines")
        run_benchmark(sys.argv[1] if sys.argv[1:] else htrkit.render("fr", lines=40_000, output=output).path)


if __name__ == "__main__":
    main()

"""CER after labeling suggested lines, against as many random lines: python -m benchmarks.suggest DATA"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import htrkit
from htrkit.data.manifest import Manifest
from htrkit.data.shard import GRAY_CODEC, write_shard


def finetune_on_subset(dataset, labeled_ids, output_directory, steps, seed, initial_model="crnn"):
    """Fine-tune on a copy of `dataset` in which only the training lines in `labeled_ids` have text."""
    lines = (line if line.split != "train" or line.id in labeled_ids else replace(line, text=None) for line in dataset)
    dataset_path, run_directory = output_directory / "data", output_directory / "run"
    write_shard(dataset_path / "lines.h5", lines, GRAY_CODEC)
    Manifest({}, ["lines.h5"]).write(dataset_path)
    options = {"steps": steps, "seed": seed, "settings": {"checks": 1}}
    return htrkit.finetune(initial_model, dataset_path, output=run_directory, **options)


def run_benchmark(dataset, line_count, steps, seed, output_directory):
    line_ids = dataset.read_strings("id", np.random.default_rng(seed).permutation(dataset.get_split_indices("train")))
    initial_ids = set(line_ids[:line_count])
    initial = finetune_on_subset(dataset, initial_ids, output_directory / "initial", steps, seed)
    suggestions = htrkit.suggest(initial.path, output_directory / "initial" / "data", lines=line_count).results
    print(f"seed {seed}: {line_count} labels, CER {initial.results[0].cer:.2f}", flush=True)
    selections = {"random": line_ids[line_count : 2 * line_count], "suggested": [line.id for line in suggestions]}
    for name, added_ids in selections.items():
        labeled_ids = initial_ids | set(added_ids)
        cer = (
            finetune_on_subset(dataset, labeled_ids, output_directory / name, steps, seed, initial.path).results[0].cer
        )
        character_count = sum(len(line.text) for line in dataset if line.id in added_ids)
        print(f"  {len(added_ids)} {name} lines, {character_count:,} characters: CER {cer:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suggest", description=__doc__)
    parser.add_argument("data", help="a dataset in which every line is labeled")
    parser.add_argument("--lines", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    dataset = htrkit.Dataset(options.data)
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_benchmark(dataset, options.lines, options.steps, seed, Path(temporary_directory))


if __name__ == "__main__":
    main()

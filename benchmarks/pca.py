"""Fit the pixel PCA with htrkit and with scikit-learn, each in its own process: python -m benchmarks.pca --help"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import htrkit
from benchmarks.measure import get_peak_rss
from htrkit.analysis.pca import fit_basis
from htrkit.analysis.pca_inputs import read_strips
from htrkit.data.line_transform import LineTransform
from htrkit.runtime.allocator import configure_allocator
from htrkit.runtime.context import create_execution_context

IMPLEMENTATIONS = ("htrkit", "scikit-learn")


def run_benchmark(implementation, dataset_path, line_count):
    """Time and memory include reading the lines. scikit-learn receives fp32 input and may overwrite it."""
    dataset = htrkit.Dataset(dataset_path)
    if implementation == "htrkit":
        configure_allocator()  # as the CLI does
        context = create_execution_context("cpu")
    start_time = time.perf_counter()
    indices = dataset.get_split_indices("train")[:line_count]
    transform = LineTransform(canvas=True)
    rows = read_strips(dataset, indices, transform, padding=True, contrast=False).pixels.view(len(indices), -1)
    if implementation == "htrkit":
        variances = fit_basis(rows, context.device).variances.numpy()
    else:
        from sklearn.decomposition import PCA

        rows = rows.numpy().astype(np.float32)
        variances = PCA(copy=False).fit(rows).explained_variance_
    seconds = time.perf_counter() - start_time
    return {"lines": len(indices), "seconds": seconds, "peak_bytes": get_peak_rss(), "variances": variances.tolist()}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pca", description=__doc__)
    parser.add_argument("--data", help="a dataset; by default, rendered lines")
    parser.add_argument("--lines", type=int, default=4900)
    parser.add_argument("--implementations", nargs="+", default=IMPLEMENTATIONS, choices=IMPLEMENTATIONS)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(run_benchmark(options.worker, options.data, options.lines)))
        return
    spectra = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory, "lines")
        dataset_path = options.data or htrkit.render("fr", lines=options.lines * 5 // 4, output=output).path
        for name in options.implementations:
            arguments = [f"--worker={name}", f"--data={dataset_path}", f"--lines={options.lines}"]
            command = [sys.executable, "-m", "benchmarks.pca", *arguments]
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            spectra.append(np.array(result["variances"]))
            cost = f"{result['seconds']:.1f} s  {result['peak_bytes'] / 1e9:.2f} GB"
            print(f"{name:14}{result['lines']:,} lines  {cost}  {len(spectra[-1]):,} components", flush=True)
    if len(spectra) == 2:
        rank = min(map(len, spectra))
        difference = np.abs(spectra[0][:rank] / spectra[1][:rank] - 1).max()
        print(f"Maximum relative difference of the variances: {difference:.1e}")


if __name__ == "__main__":
    main()

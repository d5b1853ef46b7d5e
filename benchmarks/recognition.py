"""CER after equal training time, and inference speed, against kraken: python -m benchmarks.recognition --help"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import htrkit
from htrkit.data.preview import load_preview_images

# kraken's CLI trains by epochs. Its trainer also accepts a time limit, after which it validates and saves as usual.
KETOS_SCRIPT = """
import sys, lightning
from kraken.ketos import cli
max_time, original_init = {"seconds": float(sys.argv.pop(1))}, lightning.Trainer.__init__
lightning.Trainer.__init__ = lambda self, *args, **options: original_init(self, *args, **options, max_time=max_time)
cli()
"""


def get_child_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure_command(*command):
    """Run `command` and return its stdout, wall-clock seconds and CPU-seconds, including start-up."""
    start_time, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout[-2000:] + process.stderr[-2000:])
    return process.stdout, time.perf_counter() - start_time, get_child_cpu_seconds() - start_cpu_seconds


def write_ground_truth(dataset, output_directory):
    """Write each split's labeled lines as PNG and .gt.txt pairs, and a .lst file of the image paths."""
    for split in ("train", "val", "test"):
        (output_directory / split).mkdir()
        indices = dataset.get_split_indices(split, labeled_only=True)
        image_paths = [output_directory / split / f"{index}.png" for index in indices]
        images, texts = load_preview_images(dataset, indices), dataset.read_strings("text", indices)
        for image_path, image, text in zip(image_paths, images, texts, strict=True):
            Image.fromarray(image).save(image_path, compress_level=1)
            image_path.with_suffix(".gt.txt").write_text(text, encoding="utf-8")
        (output_directory / f"{split}.lst").write_text("".join(f"{image_path}\n" for image_path in image_paths))


def run_htrkit(dataset_path, working_directory, options):
    """Return the test CER, the training seconds, and the wall-clock seconds and CPU-seconds of inference."""
    program, run_directory = (sys.executable, "-m", "htrkit"), options.output or working_directory / "run"
    stdout, training_seconds, _ = measure_command(
        *program, "finetune", "crnn", dataset_path, f"--minutes={options.minutes}", "--json", "-o", run_directory
    )
    _, *inference_times = measure_command(*program, "transcribe", run_directory, working_directory / "test")
    return json.loads(stdout)["results"][0]["cer"], training_seconds, *inference_times


def run_kraken(_, working_directory, options):
    """Return the same values as `run_htrkit`."""
    device_arguments = "-d", "cpu", "--workers=0", f"--threads={os.cpu_count()}"
    ketos = options.kraken, "-c", KETOS_SCRIPT, 60 * options.minutes, *device_arguments
    split_arguments = "-t", working_directory / "train.lst", "-e", working_directory / "val.lst"
    _, training_seconds, _ = measure_command(
        *ketos, "train", "-f", "path", "-u", "NFC", *split_arguments, "-o", working_directory / "kraken"
    )
    model_path = next((working_directory / "kraken").glob("best_*"))
    report, *inference_times = measure_command(
        *ketos, "test", "-f", "path", "-m", model_path, "-e", working_directory / "test.lst"
    )
    character_count, error_count = (
        int(re.search(rf"(\d+)\s+{label}", report)[1]) for label in ("Characters", "Errors")
    )
    return 100 * error_count / character_count, training_seconds, *inference_times


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recognition", description=__doc__)
    parser.add_argument("--data", help="a dataset with three splits; by default, rendered lines")
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--kraken", metavar="PYTHON", help="the Python executable of an environment with kraken 7")
    parser.add_argument("--output", metavar="RUN", help="a new directory for htrkit's run; by default, it is deleted")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory)
        dataset_path = options.data or htrkit.render("fr", lines=6000, output=working_directory / "lines").path
        dataset = htrkit.Dataset(dataset_path)
        write_ground_truth(dataset, working_directory)
        line_count = len(dataset.get_split_indices("test", labeled_only=True))
        for name, run_implementation in {"kraken": run_kraken, "htrkit": run_htrkit}.items():
            if name == "kraken" and not options.kraken:
                print("kraken: not measured; install it in a separate environment and pass --kraken")
                continue
            measurements = run_implementation(dataset_path, working_directory, options)
            cer, training_seconds, wall_seconds, cpu_seconds = measurements
            print(
                f"{name}: test CER {cer:.2f} after {training_seconds:.0f} s; transcribes {line_count:,} lines at "
                f"{line_count / wall_seconds:.1f} lines/s, {line_count / cpu_seconds:.1f} per CPU-second",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Time and peak memory of every command at three input sizes: python -m benchmarks.commands --help

Training runs a fixed, small number of steps, so the table shows the cost that grows with the data. Each cell gives the
command's total seconds, the seconds inside its Python function, and the peak memory in GB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from htrkit.text.starter_text import generate_starter_paragraphs

STUDY_CONFIG = 'size = "tiny"\nmethods = ["mae"]\nregimes = ["real"]\ndatasets.real = "real"\nprobe = {}\n'
COMMANDS = {
    "render": "render --lang fr --lines {line_count} -o rendered",
    "export": "export rendered -o images",
    "import": "import images -o real",
    "inspect": "inspect real --sheet contact_sheet.png",
    "pretrain": "pretrain mae real --size tiny --steps 10 --set every=0 -o runs/mae",
    "probe": "probe runs/mae real --steps 10 --set checks=1",
    "pca": "pca real --variance 0.5 --steps 10 --set checks=1",
    "finetune": "finetune crnn real --steps 10 --set checks=1",
    "train": "train real --steps 50 -o runs/train",
    "transcribe": "transcribe {recognizer} images -o predictions.tsv",
    "evaluate": "evaluate {recognizer} real",
    "suggest": "suggest {recognizer} unlabeled",
    "vlm lm": "vlm lm --text fr.txt --size tiny --steps 10 -o runs/lm",
    "vlm align": "vlm align runs/mae rendered --lm runs/lm --steps 10 -o runs/align",
    "vlm tune": "vlm tune runs/align real --steps 10 --set checks=1",
    "vlm baseline": "vlm baseline dtrocr real --size tiny --steps 10 --set checks=1",
    "report": "report --html report.html --csv report.csv",
    "study": "study study.toml --dry-run",
    "fonts": "fonts list",
    "doctor": "doctor",
}
FUNCTION_NAMES = {"import": "import_lines", "fonts": "list_fonts"}
TIMING_SCRIPT = """
import pathlib, sys, time, htrkit, htrkit.cli
function_name = sys.argv.pop(1)
function = getattr(htrkit, function_name)
def call_with_timing(*arguments, **options):
    start_time, result = time.perf_counter(), function(*arguments, **options)
    pathlib.Path("seconds").write_text(f"{time.perf_counter() - start_time:.1f}")
    return result
setattr(htrkit, function_name, call_with_timing)
htrkit.cli.main()
"""


def measure_command(command_line, working_directory):
    """Run `htrkit <command_line>` in a new process and return its table cell."""
    arguments, start_time = command_line.split(), time.perf_counter()
    function_name = f"vlm_{arguments[1]}" if arguments[0] == "vlm" else FUNCTION_NAMES.get(arguments[0], arguments[0])
    with tempfile.TemporaryFile() as log_file:
        command = [sys.executable, "-c", TIMING_SCRIPT, function_name, *arguments]
        process = subprocess.Popen(command, cwd=working_directory, stdout=log_file, stderr=log_file)
        _, exit_status, usage = os.wait4(process.pid, 0)
        if exit_status:
            log_file.seek(0)
            sys.exit(f"htrkit {command_line}\n{log_file.read().decode()}")
    total_seconds, function_seconds = time.perf_counter() - start_time, Path(working_directory, "seconds").read_text()
    return f"{total_seconds:.1f} s ({function_seconds}), {usage.ru_maxrss / 1e6:.1f} GB"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--recognizer", type=Path, help="a trained run; by default, one is trained first")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        recognizer = (options.recognizer or Path(temporary_directory, "recognizer")).resolve()
        if not options.recognizer:
            measure_command("render --lang fr --lines 2000 -o rendered", temporary_directory)
            measure_command(f"train rendered --steps 1500 -o {recognizer}", temporary_directory)
        directories = {line_count: Path(temporary_directory, str(line_count)) for line_count in options.lines}
        for line_count, directory in directories.items():
            directory.mkdir()
            (directory / "study.toml").write_text(STUDY_CONFIG, encoding="utf-8")
            paragraphs = generate_starter_paragraphs("fr", 100 * line_count)
            (directory / "fr.txt").write_text("\n\n".join(paragraphs), encoding="utf-8")
        for name, template in COMMANDS.items():
            if name == "suggest":
                for directory in directories.values():
                    measure_command("import images/images -o unlabeled", directory)
            cells = [
                measure_command(template.format(line_count=line_count, recognizer=recognizer), directory)
                for line_count, directory in directories.items()
            ]
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

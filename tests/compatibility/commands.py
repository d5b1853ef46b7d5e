"""The command lines that wrote `tests/fixtures/format_v1`. Paths are relative to the extracted archive."""

import io
import json
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

from htrkit.cli import main


def format_settings(assignments):
    return " ".join(f"--set {assignment}" for assignment in assignments.split())


def format_pretrain_command(method, assignments=""):
    encoder = "encoder.depth=1 encoder.width=32 encoder.heads=1 encoder.mlp_ratio=1 batch=4 every=3 probe_steps=2"
    return f"pretrain {method} data/imported --size tiny {format_settings(f'{encoder} {assignments}')}"


CRNN = format_settings("channels=8 blocks=0 width=8 hidden=8 batch=4")
UNSTRAIGHTENED_CRNN = f"{CRNN} --set straighten=false"  # the test glyphs differ only in their vertical position
LANGUAGE_MODEL = format_settings("depth=1 width=32 heads=1 mlp_ratio=1 context=32 batch=4")
PROBE = format_settings("hidden=4 batch=4 checks=2")
SUPERVISED = format_settings("batch=4 checks=2")
FONT = "fonts/Delius-Regular.ttf"

DATASET_COMMANDS = {
    "imported": "import source",
    "rendered": f"render --lang en --lines 20 --characters 10 --text text/en.txt --fonts {FONT} --workers 1",
}

# name: (command line, steps of the stored run). A run comes after the runs that it reads.
RUN_COMMANDS = {
    "mae": (format_pretrain_command("mae"), 8),
    "simmim": (format_pretrain_command("simmim"), 8),
    "ijepa": (format_pretrain_command("ijepa"), 8),
    "vjepa2": (format_pretrain_command("vjepa2", "target_layers=1"), 8),
    "siglip": (format_pretrain_command("siglip", "vocabulary=260 embedding=8"), 8),
    "moco": (format_pretrain_command("moco", "head_hidden=8 embedding=8"), 8),
    "probe": (f"probe runs/mae data/imported {PROBE} --set lr=0.03", 100),
    "pca": (f"pca data/imported --variance 0.5 --encoder runs/mae {PROBE} --set doublings=0", 4),
    "finetune-crnn": (f"finetune crnn data/imported {UNSTRAIGHTENED_CRNN} --set checks=2", 300),
    "finetune-straightened": (f"finetune crnn data/imported --labels 12 {CRNN} --set checks=2", 100),
    "finetune-vit": (f"finetune runs/mae data/imported {PROBE} --set lr=0.01", 100),
    "train": (
        f"train data/imported --fonts {FONT} {UNSTRAIGHTENED_CRNN} "
        + format_settings("rendered=16 rounds=1 order=3 first_share=0.9 lr=0.02"),
        600,
    ),
    "lm": (f"vlm lm --text text --size tiny {LANGUAGE_MODEL}", 60),
    "align": (f"vlm align runs/mae data/imported --lm runs/lm {SUPERVISED} --set hidden=8 --set reach=1", 60),
    "tune": (f"vlm tune runs/align data/imported {SUPERVISED} --set lr=0.01", 150),
    "unfreeze": (f"vlm tune runs/tune data/imported --unfreeze {SUPERVISED}", 8),
    "dtrocr": (
        f"vlm baseline dtrocr data/imported --size tiny {LANGUAGE_MODEL} "
        + format_settings("context=128 hidden=8 reach=1 checks=2"),
        60,
    ),
    "trocr": (f"vlm baseline trocr data/imported --checkpoint trocr-checkpoint {SUPERVISED} --set lr=0.01", 30),
}

# name: (steps in total, step at which SIGINT stopped it). `train` and `probe` were stopped in their second stage.
UNFINISHED_RUNS = {
    "mae": (8, 5),
    "ijepa": (8, 5),
    "probe": (8, 5),
    "finetune-crnn": (8, 5),
    "finetune-straightened": (8, 5),
    "train": (300, 25),
    "lm": (8, 5),
    "tune": (8, 5),
}

OTHER_COMMANDS = {
    "evaluate": "evaluate runs/finetune-crnn data/imported",
    "export": "export data/imported -o new/exported",
    "fonts check": f"fonts check {FONT}",
    "inspect": "inspect data/imported",
    "report": "report runs --csv new/report.csv",
    "study": "study study.toml --dry-run",
    "suggest": "suggest runs/train data/imported --lines 3",
    "transcribe": "transcribe runs/train source/images/test0_0.png",
}


class CommandError(Exception):
    """The command exited with a nonzero status. The message is its stderr."""


def run_command(command_line):
    """Run `htrkit <command_line> --json` in this process and return the parsed output."""
    stdout, stderr = io.StringIO(), io.StringIO()
    arguments = ["htrkit", *shlex.split(command_line), "--json"]
    with patch.object(sys, "argv", arguments), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main()
        except SystemExit as exit_request:
            if exit_request.code:
                raise CommandError(stderr.getvalue()) from None
    return json.loads(stdout.getvalue())


def create_dataset(name, parent_directory):
    return run_command(f"{DATASET_COMMANDS[name]} -o {parent_directory}/{name}")


def run_training(name, parent_directory, steps=None):
    command_line, stored_steps = RUN_COMMANDS[name]
    options = f"--steps {steps or stored_steps} --device cpu --precision fp32 -o {parent_directory}/{name}"
    return run_command(f"{command_line} {options}")


def resume_training(name):
    return run_training(name, "unfinished", steps=UNFINISHED_RUNS[name][0])

"""The workloads. Each function trains without end, and calls `on_step` before every step."""

from functools import partial
from unittest.mock import patch

import htrkit
from benchmarks.step.worker import IMPLEMENTATIONS, run_baseline
from benchmarks.workloads import eager
from htrkit.training.optimizer import Optimizer

UNLIMITED_STEPS = 10**7
PROBE_LABELS = 1024


def call_with_step_hook(function, on_step, *arguments, output, **options):
    set_schedule = Optimizer.set_schedule

    def hooked_set_schedule(optimizer, step, values):
        on_step(optimizer.settings.batch)
        set_schedule(optimizer, step, values)

    with patch.object(Optimizer, "set_schedule", hooked_set_schedule):
        function(*arguments, steps=UNLIMITED_STEPS, output=output / "run", **options)


def run_pretraining(method, recipe, data, size, on_step, **options):
    settings = {"every": 0, "augmentation": 1}
    call_with_step_hook(htrkit.pretrain, on_step, method, data, size=size, recipe=recipe, settings=settings, **options)


def run_mae_baseline(name, data, size, on_step, **_):
    run_baseline("mae", size, IMPLEMENTATIONS[name], data, UNLIMITED_STEPS, on_step)


def run_probe(heads, budget_count, data, size, on_step, **options):
    labels = [PROBE_LABELS - index for index in range(budget_count)]
    options |= {"heads": heads, "labels": labels, "size": size, "recipe": "paper", "split": "val"}
    call_with_step_hook(htrkit.probe, on_step, "random", data, **options)


def run_crnn(recipe, data, size, on_step, **options):
    settings = {"plain_epochs": 0}  # augment from the first step
    call_with_step_hook(htrkit.finetune, on_step, "crnn", data, recipe=recipe, settings=settings, **options)


def run_vlm(recipe, settings, data, size, on_step, output, **options):
    text = "\n\n".join(line.text for line in htrkit.Dataset(data) if line.text)
    (output / "fr.txt").write_text(text, encoding="utf-8")
    language_options = {"size": size, "steps": 1, "settings": {"batch": 2}, "output": output / "lm"}
    language_run = htrkit.vlm_lm(output / "fr.txt", **language_options).path
    options |= {"lm": language_run, "recipe": recipe, "settings": settings, "output": output}
    call_with_step_hook(htrkit.vlm_align, on_step, "random", data, **options)


_STAGE_2 = {"encoder_rate": 0, "decoder_rate": 1, "augmentation": 1}

# Name → function(data, size, on_step, output=…, **options). After a colon comes the baseline of that workload.
WORKLOADS = {
    "mae": partial(run_pretraining, "mae", "default"),
    "mae:eager": partial(run_mae_baseline, "eager"),
    "probe": partial(run_probe, "bilstm", 1),
    "probe:eager": eager.run_probe,
    "crnn": partial(run_crnn, "paper"),
    "crnn:eager": eager.run_crnn,
    "vlm": partial(run_vlm, "paper", _STAGE_2),
    "vlm:eager": eager.run_vlm,
    "mae-canvas": partial(run_pretraining, "mae", "paper"),
    "probe-linear": partial(run_probe, "linear", 1),
    "probe-concurrent": partial(run_probe, "bilstm", 5),
    "crnn-default": partial(run_crnn, "default"),
    "vlm-default": partial(run_vlm, "default", {"encoder_rate": 0, "decoder_rate": 1}),
    **{
        f"{method}-canvas": partial(run_pretraining, method, "paper")
        for method in ("simmim", "ijepa", "vjepa2", "siglip", "moco")
    },
    "mae:compile": partial(run_mae_baseline, "compile"),
    "mae:max-autotune": partial(run_mae_baseline, "max-autotune"),
}

"""Train each model briefly, and compare Triton kernels with reference implementations: python -m benchmarks.models"""

import math
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch

import htrkit
from htrkit.objectives import OBJECTIVES

STEP_COUNT = 20
LOSS_TOLERANCE = 0.05  # relative; bf16 rounding errors accumulate over the steps


def check_pretraining(name, dataset_path, output_directory):
    method, _, recipe = name.partition(" ")
    options = {"size": "tiny", "steps": STEP_COUNT, "recipe": recipe or "default", "settings": {"augmentation": 1}}
    actual, reference = (
        htrkit.pretrain(method, dataset_path, **options, kernels=kernels, output=output_directory / f"{name} {kernels}")
        for kernels in ("auto", "torch")
    )
    print(f"{name}: loss {actual.loss_last:.5f} on {actual.kernels} kernels, {reference.loss_last:.5f} for reference")
    print(f"{name}: {'' if actual.replayed else 'not '}replayed as CUDA graphs")
    used_fast_path = (actual.kernels == "triton" and actual.replayed) or not torch.cuda.is_available()
    return used_fast_path and math.isclose(actual.loss_last, reference.loss_last, rel_tol=LOSS_TOLERANCE)


def check_probes(_, dataset_path, output_directory):
    result = htrkit.probe("random", dataset_path, size="tiny", steps=STEP_COUNT * 5, output=output_directory / "probe")
    return result.finished


def check_recognizers(_, dataset_path, output_directory):
    options, text_path = {"steps": STEP_COUNT, "settings": {"checks": 1}}, output_directory / "fr.txt"
    text_path.write_text("\n\n".join(line.text for line in htrkit.Dataset(dataset_path)), encoding="utf-8")
    language_model = htrkit.vlm_lm(text_path, size="tiny", steps=STEP_COUNT, output=output_directory / "lm").path
    aligned = htrkit.vlm_align("random", dataset_path, lm=language_model, **options, output=output_directory / "align")
    tuned = htrkit.vlm_tune(aligned.path, dataset_path, **options, output=output_directory / "tune")
    crnn = htrkit.finetune("crnn", dataset_path, **options, output=output_directory / "crnn")
    return tuned.finished and crnn.finished


def main():
    checks = {
        **dict.fromkeys([*OBJECTIVES, "mae paper"], check_pretraining),
        "probe": check_probes,
        "recognizers": check_recognizers,
    }
    failed_names = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory, "lines")
        dataset_path = os.environ.get("DATA") or htrkit.render("fr", lines=400, output=output).path
        for name, run_check in checks.items():
            try:
                passed = run_check(name, dataset_path, Path(temporary_directory))
            except Exception:
                traceback.print_exc()
                passed = False
            if not passed:
                failed_names.append(name)
    return f"failed: {', '.join(failed_names)}" if failed_names else 0


if __name__ == "__main__":
    sys.exit(main())

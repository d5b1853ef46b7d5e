"""Write the run directories that a report reads, without training."""

import zlib
from dataclasses import asdict
from pathlib import Path

import torch

from htrkit.evaluation.predictions import Predictions
from htrkit.storage.results import Alignment, PcaResult, Point, PretrainResult, Score, ScoredResult
from htrkit.storage.run_directory import RunDirectory, open_run
from htrkit.storage.tensor_file import load_tensors, save_tensors

LINE_COUNT, LINE_LENGTH = 20, 200  # so one error per line is a CER of 0.5


def write_weights(directory, origin):
    tensors = {"value": torch.tensor([zlib.crc32(str(directory).encode(errors="replace"))])}
    save_tensors(directory / "weights.safetensors", tensors, {"origin": origin})


def read_source(directory):
    """Return the fingerprint and the origin of a run's weights."""
    metadata = load_tensors(directory / "weights.safetensors")[1]
    return f"{metadata['crc32']:08x}", metadata["origin"]


def write_encoder_run(directory, method="mae", seed=0, regime="real", steps=9, **objective):
    identity = {"method": method, "size": "tiny", "recipe": "default", "seed": seed}
    origin = identity | {"datasets": [regime], "regime": regime, "batch": 8, "budget": f"{steps} steps"}
    settings = {"command": "pretrain", **identity, "data": [regime], "budget": {"steps": steps}, "objective": objective}
    with open_run(directory, settings | {"augmentation": float(regime == "real")}, {}, False, origin) as run:
        write_weights(directory, origin)
        run.write_result(asdict(PretrainResult(directory, True)))
    return directory


def save_predictions(run, name, cer, omitted_ids=(), unknown_count=0):
    """Save lines with `cer`, of which `unknown_count` errors per line are outside the charset. Return the metrics."""
    reference = "é" * unknown_count + "a" * (LINE_LENGTH - unknown_count)
    text = "a" * round(LINE_LENGTH * (1 - cer / 100))
    ids = [f"line{index}" for index in range(LINE_COUNT)]
    predictions = Predictions(ids, *([value] * LINE_COUNT for value in ("", reference, text)))
    return predictions.exclude_lines(omitted_ids).save(run, name).compute_metrics("a")


def write_scored_run(
    encoder, dataset, cers, seed=0, command="probe", stage="", pretrained_on=(), unknown_count=0, **run_settings
):
    """`cers` is keyed by (head, label count). The run is a sibling of `encoder`."""
    fingerprint, origin = read_source(encoder)
    origin |= {"stage": stage} if stage else {}
    directory = encoder.with_name(f"{encoder.name}-{command}-{dataset}-{seed}".replace("/", ""))
    settings = {
        "command": command,
        "encoder": fingerprint,
        "data": dataset,
        "recipe": "default",
        "seed": seed,
        "budget": {"steps": None if command == "probe" else zlib.crc32(dataset.encode()) % 1000},
        command: {"line_mean": False, **run_settings},
    }
    metadata = {"encoder": origin | {"name": encoder.name}, "dataset": dataset}
    with open_run(directory, settings, {"encoder": [encoder]}, False, metadata) as run:
        scores = [
            Score(
                head,
                label_count,
                "test",
                **save_predictions(run, f"{head}-{label_count}", cer, pretrained_on, unknown_count),
                val_cer=cer,
                steps=1,
                folded=0,
            )
            for (head, label_count), cer in cers.items()
        ]
        write_weights(directory, origin | {"labels": 1})
        run.write_result(asdict(ScoredResult(directory, True, scores, pretrained_on=list(pretrained_on))))
    return directory


def write_pca_run(directory: Path, cells, dataset="a", seed=0, gaps=None):
    """Write a sweep in a full-rank basis. `cells` maps (mode, threshold) to (kept variance, CER)."""
    settings = {"command": "pca", "data": dataset, "recipe": "default", "seed": seed, "basis_key": str(seed)}
    with open_run(directory, settings, {}, False, {"dataset": dataset}) as run:
        points = [
            Point(
                "bilstm",
                100,
                "test",
                **save_predictions(RunDirectory(directory), f"{mode}-{threshold:g}", cer),
                val_cer=cer,
                steps=1,
                folded=0,
                mode=mode,
                variance=threshold,
                components=256 if kept == 1 else 10,
                overlap=0,
                variance_kept={"test": kept},
            )
            for (mode, threshold), (kept, cer) in ({("full", 1.0): (1, 15)} | cells).items()
        ]
        alignments = [
            Alignment(encoder.name, read_source(encoder)[0], gap, 0.0, [], []) for encoder, gap in (gaps or {}).items()
        ]
        result = PcaResult(directory, True, "strip", 100, 256, results=points, alignment=alignments)
        run.write_result(asdict(result))
    return result

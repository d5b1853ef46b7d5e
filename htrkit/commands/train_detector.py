"""`htrkit train-detector`: fine-tune the line detector on corrected pages, or train one from random weights."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

from htrkit.core.console import log_message
from htrkit.core.errors import UserError, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.core.formatting import format_count
from htrkit.core.paths import Paths, to_paths
from htrkit.models.detector_weights import read_detector
from htrkit.models.line_detector import DETECTOR_SIZES, LineDetector
from htrkit.readers.annotated_pages import SPLITS_FILE, AnnotatedPage, find_annotated_pages
from htrkit.readers.records import ScanResult
from htrkit.runtime.seeding import seed_torch
from htrkit.settings import apply_overrides
from htrkit.storage.results import DetectorResult
from htrkit.storage.run_directory import RunDirectory
from htrkit.tasks.options import TrainingKeywords, TrainingOptions
from htrkit.tasks.run_lifecycle import RunSpec, create_context, execute_run
from htrkit.tasks.segmentation import DetectorTask, fit_detector, resolve_detector_settings

MAX_TRAINING_PAGES = 3000  # each takes about 5 MB on the training device
_MIN_PAGES_FOR_VALIDATION, _MAX_HELD_OUT_PAGES = 4, 30


def train_detector(
    pages: Paths,
    *,
    init: StrPath | None = None,
    size: str | None = None,
    images: StrPath | None = None,
    **training: Unpack[TrainingKeywords],
) -> DetectorResult:
    """Train on ALTO or PAGE files with baselines. Calling it again resumes.

    `init` is a detector's run, "random", or None for the built-in detector. `size` applies only to "random".
    """
    options, sources = TrainingOptions(**training), to_paths(pages)
    if not sources:
        raise UserError("no pages to train on; specify a directory of ALTO or PAGE files")
    if options.recipe != "default":
        raise UserError(f"--recipe {options.recipe}: the detector has only the default recipe; omit the option")
    context = create_context(options).require_single_process("a line detector")
    is_finetuning = init != "random"
    if is_finetuning:
        if size:
            raise UserError(f"--size {size}: the initial detector determines the size; omit it, or add --init random")
        stored = read_detector(init)
        detector, initial_weights = stored.detector, stored.fingerprint
    else:
        default_size = "base" if context.device.type == "cuda" else "small"
        require_choice("size", size or default_size, DETECTOR_SIZES)
        with seed_torch(options.seed):
            detector, initial_weights = LineDetector(DETECTOR_SIZES[size or default_size]), "random"
    default_settings = resolve_detector_settings(is_finetuning, context.device.type == "cuda")
    settings = apply_overrides(default_settings, *options.read_overrides())
    budget = options.resolve_budget(settings.default_steps)

    scan = ScanResult()
    annotated_pages = find_annotated_pages(sources, Path(images) if images else None, scan)
    train_pages, validation_pages = _split_pages(annotated_pages)
    if not train_pages:
        raise UserError(f"{sources[0] / SPLITS_FILE}: assigns no usable page to train; correct it")
    if len(train_pages) > MAX_TRAINING_PAGES:
        raise UserError(
            f"{len(train_pages):,} training pages exceed the limit of {MAX_TRAINING_PAGES:,}; specify fewer"
        )
    origin = {"init": initial_weights, "pages": len(train_pages), "seed": options.seed}
    fingerprints = {"train": _compute_fingerprint(train_pages), "val": _compute_fingerprint(validation_pages)}
    run_spec = RunSpec(
        options.resolve_run_directory("detector", sources[0].resolve().stem, fingerprints["train"][:6]),
        settings={"command": "detector", **origin, **fingerprints, "size": size, "budget": asdict(budget)}
        | asdict(settings),
        inputs={"pages": sources},
        metadata=origin,
        force=options.force,
    )

    def train(run: RunDirectory, _: DetectorResult) -> DetectorResult:
        log_message(
            f"{'Fine-tuning' if is_finetuning else 'Training'} a line detector on "
            f"{format_count(len(train_pages), 'page')}, with {len(validation_pages):,} for validation, for {budget}"
        )
        context.log_summary()
        task = DetectorTask(detector, is_finetuning, train_pages, validation_pages, settings, options.seed, origin)
        result = fit_detector(task, budget, context, run)
        return replace(result, skipped=scan.skipped + result.skipped)

    return execute_run(run_spec, DetectorResult, train)


def _split_pages(pages: Sequence[AnnotatedPage]) -> tuple[list[AnnotatedPage], list[AnnotatedPage]]:
    """Return the training and validation pages. Without a val split, a fifth of the training pages is held out."""
    train_pages = [page for page in pages if page.split in ("train", "")]
    validation_pages = [page for page in pages if page.split == "val"]
    if validation_pages or len(train_pages) < _MIN_PAGES_FOR_VALIDATION:
        return train_pages, validation_pages
    shuffled = sorted(train_pages, key=lambda page: _compute_fingerprint([page]))
    held_out_count = min(_MAX_HELD_OUT_PAGES, round(len(shuffled) / 5))
    return shuffled[held_out_count:], shuffled[:held_out_count]


def _compute_fingerprint(pages: Sequence[AnnotatedPage]) -> str:
    digest = hashlib.sha256()
    for page in pages:
        for line in page.lines:
            digest.update(line.baseline.tobytes() + line.polygon.tobytes())
    return digest.hexdigest()[:16]

"""`htrkit pca`: test whether a dataset's signal is in its high-variance pixel directions."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Unpack

import numpy as np
from torch import nn

from htrkit.analysis.alignment import measure_alignments
from htrkit.analysis.basis_cache import load_or_fit_basis
from htrkit.analysis.pca_images import RECONSTRUCTION_LINE_COUNT, write_eigen_images, write_reconstructions
from htrkit.analysis.pca_inputs import LineStrips, read_strips, select_pca_splits
from htrkit.analysis.pca_settings import (
    DEFAULT_VARIANCE_FRACTIONS,
    PIXELS_PER_SAMPLE,
    PcaSettings,
    resolve_pca_settings,
)
from htrkit.analysis.sweep import ProjectedLines, Sweep
from htrkit.core.array_types import Indices
from htrkit.core.console import log_message
from htrkit.core.errors import UserError, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.core.formatting import format_count
from htrkit.core.migrations import encode_basis_key
from htrkit.core.paths import to_unique_list
from htrkit.data.charset_folding import select_folding_charset
from htrkit.data.ctc_targets import build_ctc_targets
from htrkit.data.dataset import Dataset
from htrkit.data.line_transform import LineTransform
from htrkit.data.sampling import DatasetSubset
from htrkit.evaluation.sweep_comparison import load_pooled_sweep
from htrkit.reporting.figures import write_spectrum_plot, write_sweep_plot
from htrkit.runtime.context import ExecutionContext
from htrkit.storage.results import PcaResult
from htrkit.storage.run_directory import (
    EIGEN_IMAGES_FILE,
    RECONSTRUCTIONS_FILE,
    SPECTRUM_FILE,
    SWEEP_FILE,
    RunDirectory,
)
from htrkit.tasks.frozen_encoders import EncoderSource, FrozenModel, load_frozen_model
from htrkit.tasks.options import TrainingKeywords, TrainingOptions
from htrkit.tasks.run_lifecycle import RunSpec, create_context, execute_run
from htrkit.tasks.stored_recipe import apply_recipe_revision
from htrkit.training.loop import translate_out_of_memory_error
from htrkit.training.schedule import Budget


def pca(
    data: StrPath,
    *,
    variance: float | Iterable[float] | None = None,
    basis: str = "line",
    encoders: EncoderSource | Iterable[EncoderSource] | None = None,
    split: str = "test",
    **training: Unpack[TrainingKeywords],
) -> PcaResult:
    """Probe lines reconstructed from their top and bottom pixel components, and measure the R²-gaps of `encoders`.

    `steps` and `minutes` apply to each probe. A repeated call resumes the run and measures any new encoders.
    """
    fractions = sorted(to_unique_list(variance)) or list(DEFAULT_VARIANCE_FRACTIONS)
    for fraction in fractions:
        if not 0 < fraction < 1:
            raise UserError(f"--variance {fraction:g}: expected a fraction between 0 and 1, such as 0.8")
    require_choice("basis", basis, PIXELS_PER_SAMPLE)
    options = TrainingOptions(**training)
    recipe, seed = options.recipe, options.seed
    settings = resolve_pca_settings(recipe, *options.read_overrides())
    dataset = Dataset(data)
    splits = select_pca_splits(dataset, split, settings.halves, settings.most_lines, seed)
    context = create_context(options).require_single_process("a PCA")
    sources = [encoders] if isinstance(encoders, nn.Module) else to_unique_list(encoders)
    models = [load_frozen_model(source, None, recipe, seed, context) for source in sources]
    if models and len(splits.validation) < 2:
        raise UserError(
            f"{dataset.path}: --encoder requires at least 2 validation lines to evaluate the R²-gap, "
            f"found {len(splits.validation)}; import more"
        )
    transform = LineTransform(canvas=basis == "line" or settings.padding, straighten=settings.straighten)

    def load_strips(*index_arrays: Indices) -> LineStrips:
        return read_strips(dataset, np.concatenate(index_arrays), transform, settings.padding, settings.contrast)

    basis_samples = load_strips(splits.basis).pixels.view(-1, PIXELS_PER_SAMPLE[basis])
    if all(sample.equal(basis_samples[0]) for sample in basis_samples):
        raise UserError(f"{dataset.path}: all training line images are identical, so they have no variance")
    name_parts = ["" if basis == "line" else basis, "+".join(f"{value:g}" for value in fractions) if variance else ""]
    directory = options.resolve_run_directory("pca", dataset.name, *name_parts)
    settings = apply_recipe_revision(settings, directory, options)
    run_spec = RunSpec(
        directory=directory,
        settings={
            "command": "pca",
            "data": dataset.fingerprint,
            "basis": basis,
            "basis_key": encode_basis_key(
                dataset.fingerprint,
                basis,
                transform.canvas,
                settings.contrast,
                splits.basis.tolist(),
                transform.straighten,
            ),
            "variance": fractions,
            "split": splits.evaluation_split,
            "recipe": recipe,
            "seed": seed,
            "budget": {"steps": options.steps, "minutes": options.minutes},
            **asdict(settings),
        },
        inputs={"data": [dataset.path], "encoders": [path for model in models for path in model.input_paths]},
        metadata={"dataset": dataset.name},
        force=options.force,
    )

    def find_unmeasured_models(result: PcaResult) -> list[FrozenModel]:
        measured_fingerprints = {alignment.fingerprint for alignment in result.alignment}
        return [model for model in models if model.fingerprint not in measured_fingerprints]

    def run_analysis(run: RunDirectory, result: PcaResult) -> PcaResult:
        log_message(
            f"Pixel PCA of {format_count(len(splits.basis), 'training line')} of {dataset.name}, by "
            f"{basis}, {recipe} recipe"
        )
        context.log_summary()
        pca_basis = load_or_fit_basis(run, basis_samples, context.device)
        unmeasured_models = find_unmeasured_models(result)
        if splits.evaluation_split == "test":
            strips = load_strips(splits.train, splits.validation, splits.evaluation)
        elif splits.evaluation_split or unmeasured_models:
            strips = load_strips(splits.train, splits.validation)
        else:  # no sweep and no R²-gap, so the projection is never computed
            strips = load_strips(splits.train[:1])
        lines = ProjectedLines(dataset, splits, pca_basis, strips)
        result = replace(
            result, basis=basis, lines=len(splits.basis), rank=pca_basis.rank, line_mean=settings.probe.line_mean
        )
        if unmeasured_models:
            alignments = measure_alignments(unmeasured_models, lines, context, seed)
            result = replace(result, alignment=[*result.alignment, *alignments])
        if result.finished:
            return result
        run.write_result(asdict(result))

        write_spectrum_plot(run.path / SPECTRUM_FILE, pca_basis.variances.tolist(), dataset.name)
        write_eigen_images(run.path / EIGEN_IMAGES_FILE, pca_basis)
        held_out_indices = np.random.default_rng(seed).permutation(splits.validation)
        preview_indices = np.concatenate([held_out_indices, splits.train])[:RECONSTRUCTION_LINE_COUNT]
        write_reconstructions(run.path / RECONSTRUCTIONS_FILE, pca_basis, load_strips(preview_indices))
        image_files = [SPECTRUM_FILE, EIGEN_IMAGES_FILE, RECONSTRUCTIONS_FILE]
        if not splits.evaluation_split:
            conclusion = "There is no verdict: the sweep needs transcribed training lines."
            return replace(result, verdict=conclusion, pictures=image_files)
        result = _run_sweep(run, result, lines, fractions, settings, options, context)
        write_sweep_plot(run.path / SWEEP_FILE, [(dataset.name, load_pooled_sweep([result]))])
        return replace(result, pictures=[*image_files, SWEEP_FILE])

    with translate_out_of_memory_error():
        return execute_run(
            run_spec,
            PcaResult,
            run_analysis,
            is_complete=lambda result: result.finished and not find_unmeasured_models(result),
        )


def _run_sweep(
    run: RunDirectory,
    result: PcaResult,
    lines: ProjectedLines,
    variance_fractions: list[float],
    settings: PcaSettings,
    options: TrainingOptions,
    context: ExecutionContext,
) -> PcaResult:
    """Run the sweep with the explicit budget of `options`, or else with a step count that doubles as needed."""
    dataset, splits = lines.dataset, lines.splits
    subset = DatasetSubset(dataset, splits.train)
    folding_charset = select_folding_charset([subset], settings.probe.ascii, settings.probe.commonest)
    targets = build_ctc_targets(dataset, splits.train, lines.split_strips()[0].lengths, folding_charset)
    base_steps = settings.probe.count_steps(len(splits.train))
    if options.steps or options.minutes:
        budgets = [options.resolve_budget(base_steps)]
    else:
        budgets = [Budget(base_steps << doubling_count) for doubling_count in range(settings.doublings + 1)]
    sweep = Sweep(run, lines, targets, settings.probe, context, options.seed)
    result = sweep.run_probes(result, variance_fractions, budgets, settings.aim)
    labels_used = {f"validation on {dataset.name}": len(splits.validation)}
    return replace(result, labels_used=labels_used, skipped=targets.skipped)

"""`htrkit probe`: evaluate a frozen encoder by training small CTC heads on its features."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

from htrkit.core.array_types import Indices
from htrkit.core.console import log_message
from htrkit.core.errors import require_choice
from htrkit.core.filesystem import StrPath
from htrkit.core.formatting import format_count
from htrkit.core.paths import to_unique_list
from htrkit.data.charset_folding import select_folding_charset
from htrkit.data.ctc_targets import build_ctc_targets
from htrkit.data.dataset import Dataset
from htrkit.data.label_selection import parse_label_budget, select_evaluation_indices, select_labeled_indices
from htrkit.data.sampling import DatasetSubset
from htrkit.evaluation.feature_statistics import compute_feature_statistics
from htrkit.evaluation.predictions import build_predictions
from htrkit.inference.feature_cache import FeatureCache, precompute_features
from htrkit.inference.training_overlap import log_training_overlap
from htrkit.models.ctc_head import HEAD_KINDS, CtcHead
from htrkit.models.external_encoder import ExternalEncoder
from htrkit.models.serialization import read_head, save_external_probe, save_head, save_recognizer
from htrkit.storage.results import Score, ScoredResult
from htrkit.storage.run_directory import HEADS_DIRECTORY, WEIGHTS_FILE, RunDirectory
from htrkit.tasks.frozen_encoders import EncoderSource, load_frozen_model
from htrkit.tasks.options import TrainingKeywords, TrainingOptions
from htrkit.tasks.pretraining_overlap import find_pretrained_test_ids, omit_signatures
from htrkit.tasks.probing import (
    LabeledFeatures,
    count_concurrent_probes,
    create_probe_job,
    resolve_probe_settings,
    train_probe_heads,
    transcribe_features,
)
from htrkit.tasks.run_lifecycle import RunSpec, create_context, execute_run
from htrkit.tasks.stored_recipe import apply_recipe_revision
from htrkit.training.checkpointing import CheckpointManager, TrainingState
from htrkit.training.loop import translate_out_of_memory_error

_MAX_SYNTHETIC_LABELS = 20_000  # a synthetic dataset can be far larger than a probe requires


def probe(
    encoder: EncoderSource,
    data: StrPath,
    *,
    heads: str | Iterable[str] | None = None,
    labels: int | str | Iterable[int | str] | None = None,
    size: str | None = None,
    split: str = "test",
    **training: Unpack[TrainingKeywords],
) -> ScoredResult:
    """Train each head at each label budget on `encoder`, and evaluate it on `split`.

    `encoder` is a run, "random", a `torch.nn.Module`, `module:factory`, or a Hugging Face or timm model name.
    `steps` and `minutes` apply to each head. Calling it again resumes.
    """
    head_kinds = to_unique_list(heads) or list(HEAD_KINDS)
    for head_kind in head_kinds:
        require_choice("head", head_kind, HEAD_KINDS)
    options = TrainingOptions(**training)
    recipe, seed = options.recipe, options.seed
    settings = resolve_probe_settings(recipe, *options.read_overrides())
    dataset = Dataset(data)
    train_indices, validation_indices = select_labeled_indices(dataset, seed)
    default_count = min(len(train_indices), _MAX_SYNTHETIC_LABELS) if dataset.synthetic else len(train_indices)
    requested_counts = {parse_label_budget(budget, len(train_indices)) for budget in to_unique_list(labels)}
    label_counts = sorted(requested_counts or {default_count})
    train_indices = train_indices[: label_counts[-1]]
    split, evaluation_indices = select_evaluation_indices(dataset, split, validation_indices)
    context = create_context(options).require_single_process("a probe")
    initial_model = load_frozen_model(encoder, size, recipe, seed, context)
    frozen_encoder, encoder_name, origin = initial_model.encoder, initial_model.name, initial_model.origin
    log_training_overlap(origin, dataset)
    frame_counts = frozen_encoder.settings.line_transform.count_frames(dataset, train_indices)
    labels_suffix = "+".join(map(str, label_counts)) if labels else ""
    head_suffix = "" if len(head_kinds) == len(HEAD_KINDS) else head_kinds[0]
    directory = options.resolve_run_directory("probe", encoder_name, "on", dataset.name, labels_suffix, head_suffix)
    settings = apply_recipe_revision(settings, directory, options)
    targets_by_count = {}
    for count in label_counts:
        subset = DatasetSubset(dataset, train_indices[:count])
        folding_charset = select_folding_charset([subset], settings.ascii, settings.commonest)
        targets_by_count[count] = build_ctc_targets(dataset, subset.indices, frame_counts[:count], folding_charset)

    run_spec = RunSpec(
        directory,
        settings={
            "command": "probe",
            "encoder": initial_model.fingerprint,
            "data": dataset.fingerprint,
            "heads": head_kinds,
            "labels": label_counts,
            "split": split,
            "recipe": recipe,
            "seed": seed,
            "budget": {"steps": options.steps, "minutes": options.minutes},
            "probe": asdict(settings),
        },
        inputs={"data": [dataset.path], "encoder": initial_model.input_paths},
        metadata={"encoder": omit_signatures(origin) | {"name": encoder_name}, "dataset": dataset.name},
        force=options.force,
    )

    def compute_features(indices: Indices, use_fp32: bool) -> FeatureCache:
        with translate_out_of_memory_error():
            device_encoder = frozen_encoder.to(context.device)
            return precompute_features(device_encoder, dataset, indices, context, run_spec.directory, use_fp32)

    def train_heads(run: RunDirectory, result: ScoredResult) -> ScoredResult:
        log_message(f"Probing {encoder_name} on {dataset.name} with up to {format_count(label_counts[-1], 'label')}")
        context.log_summary()
        pretrained_ids = find_pretrained_test_ids(initial_model, split, [DatasetSubset(dataset, evaluation_indices)])
        train_features = compute_features(train_indices, use_fp32=False)
        validation = LabeledFeatures(
            compute_features(validation_indices, use_fp32=True), dataset.read_strings("text", validation_indices)
        )
        evaluation_features = (
            validation.features if split == "val" else compute_features(evaluation_indices, use_fp32=True)
        )
        inherited_labels = origin.get("labels_used", {})
        result = replace(
            result,
            labels_used=inherited_labels | {f"validation on {dataset.name}": len(validation_indices)},
            skipped=targets_by_count[label_counts[-1]].skipped,
            pretrained_on=result.pretrained_on if result.results else pretrained_ids,
            effective_rank=compute_feature_statistics(validation.features.sample_frames())[1],
        )
        stages = [(kind, count) for count in label_counts for kind in head_kinds][len(result.results) :]

        def train_stages() -> Iterator[tuple[CtcHead, TrainingState]]:
            group_size = count_concurrent_probes(context, has_step_budget=options.minutes is None)
            for start in range(0, len(stages), group_size):
                jobs = [
                    create_probe_job(
                        kind,
                        train_features,
                        targets_by_count[count],
                        validation,
                        settings,
                        options.resolve_budget(settings.count_steps(count)),
                        context,
                        seed,
                        CheckpointManager(run, f"{kind}-{count}", concurrent=group_size > 1),
                    )
                    for kind, count in stages[start : start + group_size]
                ]
                yield from train_probe_heads(jobs, context)

        for (head_kind, label_count), (head, state) in zip(stages, train_stages(), strict=True):
            stage_name, targets = f"{head_kind}-{label_count}", targets_by_count[label_count]
            save_head(_get_head_path(run, stage_name), head)
            predictions = build_predictions(dataset, evaluation_indices, transcribe_features(head, evaluation_features))
            score = Score(
                head=head_kind,
                labels=label_count,
                split=split,
                **predictions.exclude_lines(result.pretrained_on).save(run, stage_name).compute_metrics(head.charset),
                val_cer=state.notes["val_cer"],
                steps=state.step,
                folded=targets.folded_percentage,
            )
            result = replace(result, results=[*result.results, score])
            run.write_result(asdict(result))
        best_score = min(result.results, key=lambda score: score.val_cer)
        labels_used = inherited_labels | {f"probe on {dataset.name}": best_score.labels + len(validation_indices)}
        best_head = read_head(_get_head_path(run, best_score.name))
        probe_origin = origin | {"labels": best_score.labels, "labels_used": labels_used}
        if isinstance(frozen_encoder, ExternalEncoder):
            save_external_probe(run.path / WEIGHTS_FILE, encoder_name, best_head, probe_origin)
        else:
            save_recognizer(run.path / WEIGHTS_FILE, frozen_encoder, best_head, probe_origin)
        return result

    return execute_run(run_spec, ScoredResult, train_heads)


def _get_head_path(run: RunDirectory, stage_name: str) -> Path:
    return run.path / HEADS_DIRECTORY / f"{stage_name}.safetensors"

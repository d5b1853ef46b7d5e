"""A probe's epoch time with and without the feature cache, for a base encoder: python -m benchmarks.probe [DATA]"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import htrkit
from htrkit.data.ctc_targets import build_ctc_targets
from htrkit.inference import feature_cache
from htrkit.models.ctc_head import HEAD_KINDS
from htrkit.models.encoder import Encoder
from htrkit.objectives.mae import MAE
from htrkit.runtime.context import create_execution_context
from htrkit.tasks.pretraining_settings import resolve_pretraining_settings
from htrkit.tasks.probing import LabeledFeatures, create_probe_job, resolve_probe_settings, train_probe_heads
from htrkit.training.schedule import Budget

LINE_COUNT = 96
UNTIMED_STEPS = 3  # the training loop excludes these from `steps_per_second`


def run_benchmark(dataset_path, temporary_directory):
    context, dataset = create_execution_context(), htrkit.Dataset(dataset_path)
    encoder = Encoder(resolve_pretraining_settings(MAE, "default", "base", False).encoder).to(context.device)
    indices = dataset.get_split_indices("train", labeled_only=True)[:LINE_COUNT]
    settings = resolve_probe_settings("default", {"checks": 1})
    steps_per_epoch = len(indices) // settings.optimiser.batch

    def compute_features(indices):
        return feature_cache.precompute_features(encoder, dataset, indices, context, temporary_directory)

    cached_features = compute_features(indices)
    validation = LabeledFeatures(compute_features(indices[:1]), dataset.read_strings("text", indices[:1]))
    with patch.object(feature_cache, "allocate_cache", lambda *_: None):
        uncached_features = compute_features(indices)
    targets = build_ctc_targets(dataset, indices, cached_features.lengths)

    def measure_epoch_seconds(head_kind, features, epoch_count):
        budget = Budget(UNTIMED_STEPS + steps_per_epoch * epoch_count)
        job = create_probe_job(head_kind, features, targets, validation, settings, budget, context, seed=0)
        ((_, state),) = train_probe_heads([job], context)
        return steps_per_epoch / state.steps_per_second

    print(f"{context}; seconds per epoch of {len(indices)} lines")
    for head_kind in HEAD_KINDS:
        cached_seconds = measure_epoch_seconds(head_kind, cached_features, 10)
        uncached_seconds = measure_epoch_seconds(head_kind, uncached_features, 1)
        speedup = uncached_seconds / cached_seconds
        print(f"{head_kind:8} cached features {cached_seconds:.3f}   uncached {uncached_seconds:.3f}   {speedup:.1f}×")


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory, "lines")
        dataset_path = sys.argv[1] if sys.argv[1:] else htrkit.render("fr", lines=200, output=output).path
        run_benchmark(dataset_path, Path(temporary_directory))


if __name__ == "__main__":
    main()

"""One phase of the built-in recognizer's training."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from htrkit.models.crnn import ConvolutionSettings, CrnnEncoder
from htrkit.models.ctc_head import CtcHead
from htrkit.models.serialization import read_weights, save_recognizer
from htrkit.runtime.context import create_execution_context
from htrkit.runtime.seeding import seed_torch
from htrkit.storage.run_directory import WEIGHTS_FILE, RunDirectory
from htrkit.tasks.ctc import CtcRecognizer, get_recipe_settings
from htrkit.training.checkpointing import CheckpointManager, TrainingState
from htrkit.training.loop import TrainingSpec, run_training
from htrkit.training.muon import MuonOptimizer
from htrkit.training.schedule import Budget, OptimizerSettings
from recipes.builtin.batches import MixtureSampler
from recipes.builtin.corpus import compute_probabilities, load_sources

_ENCODER_SETTINGS = ConvolutionSettings(convnet=True, blocks=0, squeeze=2.1, straighten=True)
_OPTIMIZER_SETTINGS = OptimizerSettings(lr=3e-3, warmup=0.015, beta2=0.98, weight_decay=0.1, clip=1.0)
_CONTINUED_LEARNING_RATE = 1e-3
_INITIAL_BLANK_BIAS = 3.0
# Present-day hands, English and Kurrent are rare in the corpus and common among users' documents.
_MULTIPLIERS = {"cremma-wikipedia": 2.0, "en-stanford": 1.5, "fr-copiste": 2.5, "tuebingen": 3.0}


class _EncoderMuon(MuonOptimizer):
    name_prefix = "encoder."


def train_phase(
    data_directory: Path,
    output_directory: Path,
    budget: Budget,
    excluded_names: Collection[str],
    initial_weights_path: Path | None,
    batch_size: int,
) -> None:
    """Train from random weights, or from `initial_weights_path`. An interrupted phase resumes."""
    context = create_execution_context()
    sources, charset = load_sources(data_directory, excluded_names)
    optimizer_settings = replace(_OPTIMIZER_SETTINGS, batch=batch_size)
    if initial_weights_path:
        weights = read_weights(initial_weights_path)
        encoder, initial_head, initial_steps = weights.load_encoder(), weights.load_ctc_head(), weights.origin["steps"]
        assert initial_head
        head = initial_head.extend_charset(charset)
        optimizer_settings = replace(optimizer_settings, lr=_CONTINUED_LEARNING_RATE)
    else:
        with seed_torch(0):
            encoder, head, initial_steps = (
                CrnnEncoder(_ENCODER_SETTINGS),
                CtcHead(_ENCODER_SETTINGS.width, 0, charset),
                0,
            )
        head.output.bias.data[-1] = _INITIAL_BLANK_BIAS
    model = CtcRecognizer(encoder, head, replace(get_recipe_settings("default", "crnn", False), dropout=0.0))
    probabilities = compute_probabilities(sources, _MULTIPLIERS)
    sampler = MixtureSampler(
        sources,
        probabilities,
        head.charset,
        batch_size,
        _ENCODER_SETTINGS.squeeze,
        initial_steps,
        8,
        bool(initial_steps),
    )
    real_sources = [source for source in sources if not source.subset.dataset.synthetic]
    origin = {"method": "crnn", "size": "crnn", "recipe": "default", "seed": 0, "datasets": [], "regime": "none"}
    origin["labels"] = sum(len(source.texts) for source in real_sources)

    def save_weights(state: TrainingState) -> None:
        save_recognizer(output_directory / WEIGHTS_FILE, encoder, head, origin | {"steps": initial_steps + state.step})

    output_directory.mkdir(parents=True, exist_ok=True)
    spec = TrainingSpec(
        "builtin", model, sampler, on_checkpoint=save_weights, graph_key=model.graph_key, optimizer_type=_EncoderMuon
    )
    checkpoint_manager = CheckpointManager(RunDirectory(output_directory), "builtin")
    save_weights(run_training(spec, optimizer_settings, budget, context, checkpoint_manager))

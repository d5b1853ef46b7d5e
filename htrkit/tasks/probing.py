"""Training of a CTC head on cached encoder features, with checkpoint selection by validation CER."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from htrkit.data.batch import TokenBatch, count_padded_frames, make_packing, unpad_lines
from htrkit.data.ctc_targets import CtcTargets
from htrkit.data.sampling import CTC_LENGTH_MULTIPLE, EpochShuffler
from htrkit.data.tokenization import pack_ctc_targets
from htrkit.evaluation.error_rates import count_character_errors
from htrkit.inference.feature_cache import FeatureCache, bucket_by_length, convert_features
from htrkit.models.ctc_head import CtcHead, compute_ctc_loss, decode_best_paths
from htrkit.models.loss import Loss
from htrkit.runtime.context import ExecutionContext
from htrkit.runtime.seeding import seed_torch
from htrkit.settings import Overrides, apply_overrides, setting
from htrkit.training.checkpointing import CheckpointManager, TrainingState
from htrkit.training.loop import MAX_CONCURRENT_JOBS, TrainingJob, TrainingSpec, run_concurrent_training
from htrkit.training.schedule import Budget, OptimizerSettings
from htrkit.training.validation import SupervisedSettings, is_validation_due, update_best_cer
from htrkit_kernels import Packing

_BATCHES_PER_SORT_GROUP = 4  # lines are sorted by length within a group, to reduce padding


@dataclass(frozen=True)
class ProbeSettings(SupervisedSettings):
    hidden: int = setting(256, 1, 4096)  # hidden size of the BiLSTM
    linear_lr_factor: float = setting(1.0)
    dropout: float = setting(0.0, 0, 0.9)  # applied to the BiLSTM's input channels and to frames
    whiten: bool = False


PAPER_PROBE_SETTINGS = ProbeSettings(commonest=True)
DEFAULT_PROBE_SETTINGS = ProbeSettings(
    OptimizerSettings(batch=8, lr=1e-2, warmup=0.05, beta2=0.98, weight_decay=0.1, clip=1.0),
    epochs=20,
    least_steps=1000,
    most_steps=6000,
    checks=6,
    hidden=128,
    linear_lr_factor=10.0,
    dropout=0.1,
    whiten=True,
    ascii=False,
    line_mean=False,
)


def resolve_probe_settings(recipe: str, *overrides: Overrides) -> ProbeSettings:
    return apply_overrides(PAPER_PROBE_SETTINGS if recipe == "paper" else DEFAULT_PROBE_SETTINGS, *overrides)


@dataclass(frozen=True)
class LabeledFeatures:
    features: FeatureCache
    texts: Sequence[str]  # one transcription per line of `features`


@dataclass(frozen=True)
class _ProbeBatch:
    features: Tensor  # [rows, width], as the cache stores them
    packing: Packing
    targets: TokenBatch
    channel_mask: Tensor | None = None  # [lines, width], for dropout
    frame_mask: Tensor | None = None  # [rows, 1]


class _ProbeModel(nn.Module):
    def __init__(self, head: CtcHead) -> None:
        super().__init__()
        self.head = head
        # The best parameters are buffers, so that training checkpoints include them.
        for index, parameter in enumerate(head.parameters()):
            self.register_buffer(f"best_{index}", parameter.detach().clone())

    def forward(self, batch: _ProbeBatch, warmup: Tensor) -> Loss:
        dropout_mask = None
        if batch.channel_mask is not None and batch.frame_mask is not None:
            dropout_mask = batch.channel_mask.index_select(0, batch.packing.line).mul_(batch.frame_mask)
        logits = self.head(convert_features(batch.features), batch.packing, dropout_mask)
        return compute_ctc_loss(logits, batch.packing, batch.targets)

    def store_best_parameters(self) -> None:
        for parameter, best in zip(self.head.parameters(), self.buffers(recurse=False), strict=True):
            best.copy_(parameter.data)

    def restore_best_parameters(self) -> None:
        for parameter, best in zip(self.head.parameters(), self.buffers(recurse=False), strict=True):
            parameter.data.copy_(best)


def create_probe_job(
    head_kind: str,
    features: FeatureCache,
    targets: CtcTargets,
    validation: LabeledFeatures,
    settings: ProbeSettings,
    budget: Budget,
    context: ExecutionContext,
    seed: int,
    checkpoint_manager: CheckpointManager | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> TrainingJob:
    """Build a head and its training job, for `train_probe_heads`."""
    sample_frames = features.sample_frames(min(64, len(targets.indices)))
    hidden_size = settings.hidden if head_kind == "bilstm" else 0
    with seed_torch(seed):
        head = CtcHead(sample_frames.shape[1], hidden_size, targets.character_encoder.charset).to(context.device)
    if settings.whiten:
        head.fit_whitening(sample_frames)
    model = _ProbeModel(head)

    def run_validation(state: TrainingState) -> dict[str, float]:
        if not is_validation_due(state, settings.checks):
            return {}
        predicted_texts = transcribe_features(head, validation.features)
        cer = count_character_errors(validation.texts, predicted_texts, settings.line_mean).rate
        if update_best_cer(state, cer):
            model.store_best_parameters()
        return {"val_cer": cer}

    optimizer_settings = settings.optimiser
    if head_kind == "linear":  # too few parameters to overfit, so it is not regularized
        lr = optimizer_settings.lr * settings.linear_lr_factor
        optimizer_settings = replace(optimizer_settings, lr=lr, weight_decay=0.0)
        settings = replace(settings, dropout=0.0)
    layout = None if features.cached is None else (features.cached.dtype, len(head.centre), head.hidden)
    spec = TrainingSpec(
        f"{head_kind} probe",
        model,
        _create_batch_loader(features, targets, settings, seed, len(head.centre)),
        run_validation,
        graph_key=layout and f"probe of {layout}, dropout {settings.dropout}",  # uncached features need the encoder
        on_step=on_step,
        max_loader_workers=2,
    )
    return TrainingJob(spec, optimizer_settings, budget, checkpoint_manager)


def train_probe_heads(
    jobs: Sequence[TrainingJob], context: ExecutionContext
) -> Iterator[tuple[CtcHead, TrainingState]]:
    """Train `jobs` concurrently. Yield each head at its lowest validation CER, which is `state.notes["val_cer"]`."""
    with closing(run_concurrent_training(jobs, context)) as states:
        for job, state in zip(jobs, states, strict=True):
            assert isinstance(job.spec.model, _ProbeModel)
            job.spec.model.restore_best_parameters()
            yield job.spec.model.head, state


def count_concurrent_probes(context: ExecutionContext, has_step_budget: bool) -> int:
    """A head alone leaves most of a GPU idle. Budgets in minutes stay sequential, so that each head gets its time."""
    return MAX_CONCURRENT_JOBS if context.device.type == "cuda" and has_step_budget else 1


@torch.no_grad()
def transcribe_features(head: CtcHead, features: FeatureCache) -> list[str]:
    """Decode every line of `features` greedily."""
    texts: dict[int, str] = {}
    for positions in bucket_by_length(features.lengths, features.context):
        rows, packing = features.load_lines(positions)
        paths = decode_best_paths(head(rows, packing), packing)
        texts.update(zip(positions.tolist(), map(head.decode_symbols, paths), strict=True))
    return [texts[position] for position in range(len(texts))]


def _create_batch_loader(
    features: FeatureCache, targets: CtcTargets, settings: ProbeSettings, seed: int, width: int
) -> Callable[[int], list[_ProbeBatch]]:
    usable_positions = targets.usable_positions
    batch_size = min(settings.optimiser.batch, len(usable_positions))
    batches_per_group = min(_BATCHES_PER_SORT_GROUP, len(usable_positions) // batch_size)
    group_size = batch_size * batches_per_group
    shuffler = EpochShuffler(len(usable_positions), seed)

    def load_batches(step: int) -> list[_ProbeBatch]:
        group_index, step_in_group = divmod(step, batches_per_group)
        group = usable_positions[shuffler[np.arange(group_size) + group_index * group_size]]
        batch_index = np.random.default_rng([seed, group_index]).permutation(batches_per_group)[step_in_group]
        sorted_group = group[np.argsort(features.lengths[group], kind="stable")]
        positions = sorted_group[batch_index * batch_size : (batch_index + 1) * batch_size]
        lengths = features.lengths[positions].tolist()
        packing = make_packing(lengths, features.context.buckets_per_octave, CTC_LENGTH_MULTIPLE)
        rows, symbols = features.gather_rows(positions, packing), pack_ctc_targets(targets.read_symbols(positions))
        if not settings.dropout:
            return [_ProbeBatch(rows, packing, symbols)]
        rng = np.random.default_rng([seed, step, 1])
        channel_mask, frame_mask = (
            torch.from_numpy(rng.random(shape) >= settings.dropout).float()
            for shape in ((batch_size, width), (count_padded_frames(max(lengths)), batch_size, 1))
        )
        channel_mask /= 1 - settings.dropout
        return [_ProbeBatch(rows, packing, symbols, channel_mask, unpad_lines(frame_mask, packing))]

    return load_batches

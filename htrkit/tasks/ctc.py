"""An encoder and a CTC head trained end to end, and the recipes for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from htrkit.data.line_transform import LineTransform
from htrkit.data.sampling import DatasetSubset
from htrkit.imaging.constants import STRIP_WIDTH
from htrkit.models.crnn import ConvolutionSettings
from htrkit.models.ctc_head import CtcHead, compute_ctc_loss
from htrkit.models.encoder import AnyEncoder
from htrkit.models.loss import Loss
from htrkit.settings import setting
from htrkit.tasks.batches import TrainingBatch
from htrkit.text.charset import count_required_frames
from htrkit.training.schedule import OptimizerSettings
from htrkit.training.validation import SupervisedSettings, count_parameters


@dataclass(frozen=True)
class FinetuneSettings(SupervisedSettings):
    crnn: ConvolutionSettings = ConvolutionSettings()  # noqa: RUF009 (frozen)
    hidden: int = setting(96, 0, 4096)  # LSTM hidden size of a new head; 0 selects a linear head
    layers: int = setting(1, 1, 8)
    shortcut: bool = False  # skip connection around the LSTMs
    dropout: float = setting(0.1, 0, 0.9)  # applied before each layer of the head
    augmentation: float = setting(1.0, 0, 3)
    plain_epochs: float = setting(0.0)  # epochs without augmentation or dropout; both then ramp up over as many epochs


_PAPER_SETTINGS = FinetuneSettings(
    OptimizerSettings(),
    epochs=40,
    most_steps=250_000,
    checks=40,
    commonest=True,
    crnn=ConvolutionSettings(puigcerver=True, channels=16, width=640, squeeze=1.0, canvas=True, contrast=False),
    hidden=256,
    layers=5,
    dropout=0.5,
)
_DEFAULT_SETTINGS = FinetuneSettings(
    OptimizerSettings(batch=8, lr=8e-3, warmup=0.03, beta2=0.98, weight_decay=0.1, clip=1.0),
    epochs=20,
    least_steps=4000,
    most_steps=50_000,
    checks=4,
    crnn=ConvolutionSettings(straighten=True),
    shortcut=True,
    plain_epochs=3.0,
    ascii=False,
    line_mean=False,
)
_VIT_LEARNING_RATES = {"tiny": 2e-3, "small": 5e-4, "base": 2e-4, "large": 1e-4}
_MIN_SQUEEZE, _MAX_SQUEEZE = 0.5, 2.5
_TARGET_PIXELS_PER_CHARACTER = 10


def get_recipe_settings(recipe: str, size: str, is_recognizer: bool) -> FinetuneSettings:
    """`size` is a ViT size or "crnn". The default recipe halves the learning rate for a trained recognizer."""
    settings = _PAPER_SETTINGS if recipe == "paper" else _DEFAULT_SETTINGS
    if size in _VIT_LEARNING_RATES:
        settings = replace(settings, hidden=128 if size == "tiny" else 256, layers=1, dropout=0.1)
    if recipe == "paper":
        return settings
    lr = _VIT_LEARNING_RATES.get(size, settings.optimiser.lr) / (2 if is_recognizer else 1)
    batch_size = 32 if size in ("base", "large") else settings.optimiser.batch
    return replace(settings, optimiser=replace(settings.optimiser, lr=lr, batch=batch_size))


class CtcRecognizer(nn.Module):
    lr_multipliers = None

    def __init__(self, encoder: AnyEncoder, head: CtcHead, settings: FinetuneSettings) -> None:
        super().__init__()
        self.encoder, self.head, self.settings = encoder, head, settings
        self.requires_grad_(True).train()

    @property
    def graph_key(self) -> str:
        return f"CTC recognizer, {self.encoder.settings}, {self.settings}"

    def count_parameters(self) -> dict[str, int]:
        return count_parameters(encoder=self.encoder, head=self.head)

    def forward(self, training_batch: TrainingBatch, warmup: Tensor) -> Loss:
        batch = training_batch.preprocess_and_augment(self.encoder.settings.contrast, self.settings.augmentation)
        assert batch.texts
        self.head.dropout.p = training_batch.regularization_scale * self.settings.dropout
        logits = self.head(self.encoder(batch.strips, batch.packing), batch.packing)
        return compute_ctc_loss(logits, batch.packing, batch.texts)


def estimate_squeeze(subsets: Sequence[DatasetSubset], straighten: bool) -> float:
    """Estimate the `squeeze` setting, the factor by which a CRNN downscales lines horizontally.

    Narrower lines cost less and converge sooner. The factor makes the median character about three frames wide,
    provided that 99.5% of the lines retain the number of frames that CTC requires.
    """
    upper_bounds = [_MAX_SQUEEZE]
    for subset in subsets:
        indices = subset.select_evenly_spaced(1000)
        widths = STRIP_WIDTH * LineTransform(straighten=straighten).count_frames(subset.dataset, indices)
        character_widths = widths / list(map(count_required_frames, subset.dataset.read_strings("text", indices)))
        upper_bounds.append(float(np.median(character_widths)) / _TARGET_PIXELS_PER_CHARACTER)
        upper_bounds.append(float(np.quantile(character_widths, 0.005)) / STRIP_WIDTH)
    return max(_MIN_SQUEEZE, math.floor(20 * min(upper_bounds)) / 20)

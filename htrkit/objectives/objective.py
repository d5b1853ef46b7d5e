"""The base class of the objectives: an encoder, an augmented view of the batch, and a loss."""

from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from htrkit.data.augment import augment
from htrkit.data.batch import Batch
from htrkit.data.preprocessing import preprocess_batch
from htrkit.models.encoder import Encoder, EncoderSettings
from htrkit.models.loss import Loss
from htrkit.settings import Overrides


class Objective(nn.Module):
    """Maps a batch to a loss. No tensor shape may depend on a random draw or on a tensor's values."""

    Settings: ClassVar[type]  # a frozen dataclass whose defaults are the paper's
    needs_text: ClassVar[bool] = False
    contrastive: ClassVar[bool] = False  # a line's loss depends on the other lines of its batch

    def __init__(self, encoder: Encoder, settings: Any, augmentation: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.settings = settings
        self.augmentation = augmentation
        self.teachers = nn.ModuleDict()  # the optimizer updates each as the EMA of the submodule with the same name

    @classmethod
    def recipe(cls, name: str, encoder: EncoderSettings, synthetic: bool) -> Overrides:
        """Return this objective's overrides of the shared recipe `name`."""
        return {}

    def forward(self, batch: Batch, warmup: Tensor) -> Loss:
        """`warmup` increases from 0 to 1 during learning rate warmup, and is 1 afterwards."""
        raise NotImplementedError

    def reconstruct(self, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """Return the predicted pixels [rows, 256] and the mask [rows], or None if the objective predicts no pixels."""
        return None

    def view(self, batch: Batch) -> Batch:
        """Preprocess and augment `batch`."""
        return augment(preprocess_batch(batch, self.encoder.settings.contrast), self.augmentation)

    def add_teacher(self, name: str, student: nn.Module) -> None:
        """Add an EMA copy of `student`, which must be the submodule `name`; the optimizer raises otherwise."""
        self.teachers[name] = deepcopy(student).requires_grad_(False)

    @property
    def evaluation_encoder(self) -> Encoder:
        """The encoder that probes evaluate: the EMA teacher if there is one."""
        return getattr(self.teachers, "encoder", self.encoder)

    def count_parameters(self) -> dict[str, int]:
        """Count the trainable parameters of each submodule, and the total."""
        modules = {name: module for name, module in self.named_children() if module is not self.teachers}
        return {
            name: sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
            for name, module in (modules | {"total": self}).items()
        }

    def visualize_reconstruction(self, batch: Batch) -> dict[str, Batch]:
        """Return the original, masked and reconstructed lines; empty if the objective predicts no pixels."""
        batch = preprocess_batch(batch, self.encoder.settings.contrast)
        if (result := self.reconstruct(batch)) is None:
            return {}
        pixels, masked = (result[0].float() * 255).round().clamp(0, 255).to(torch.uint8), result[1][:, None]
        return {
            "line": batch,
            "masked": replace(batch, strips=batch.strips.masked_fill(masked, 160)),
            "reconstructed": replace(batch, strips=torch.where(masked, pixels, batch.strips)),
        }

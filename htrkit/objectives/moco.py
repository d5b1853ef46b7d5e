"""MoCo-v3 on windows: the positive of each quarter of a line is the same quarter in a second augmented view."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.data.augment import augment
from htrkit.data.batch import Batch
from htrkit.data.line_transform import count_strips
from htrkit.data.preprocessing import preprocess_batch
from htrkit.models.encoder import Encoder, EncoderSettings
from htrkit.models.linear import Linear
from htrkit.models.loss import Loss
from htrkit.objectives.contrast import compute_cosine_similarities, from_all_ranks, mean_pool
from htrkit.objectives.objective import Objective
from htrkit.settings import Overrides, setting


class MoCo(Objective):
    contrastive = True

    @dataclass(frozen=True)
    class Settings:
        windows: int = setting(4, 2, 64)
        head_hidden: int = setting(4096, 1, 16_384)
        embedding: int = setting(256, 1, 4096)
        temperature: float = setting(0.2, 0.001)

    @classmethod
    def recipe(cls, name: str, encoder: EncoderSettings, synthetic: bool) -> Overrides:
        overrides = {"temperature": 1.0 if synthetic else 0.2, "augmentation": 1.0}
        return overrides | ({"momentum": 0.999} if name == "paper" else {"head_hidden": min(4096, 6 * encoder.width)})

    def __init__(self, encoder: Encoder, settings: Settings, augmentation: float) -> None:
        super().__init__(encoder, settings, augmentation)
        hidden_width = settings.head_hidden
        self.head = nn.Sequential()
        for input_width in (encoder.settings.width, hidden_width):
            norm = nn.BatchNorm1d(hidden_width, track_running_stats=False)  # the head is used only in training
            self.head.extend([Linear(input_width, hidden_width, bias=False), norm, nn.GELU()])
        self.head.append(Linear(hidden_width, settings.embedding))
        self.add_teacher("encoder", encoder)
        self.add_teacher("head", self.head)

    def project_windows(self, encoder: nn.Module, head: nn.Module, view: Batch) -> Tensor:
        """Return [global lines * windows, embedding]. Windows partition a line's unpadded strips and are non-empty."""
        windows = self.settings.windows
        boundaries = (
            count_strips(view.widths)[:, None] * torch.arange(windows + 1, device=view.widths.device) // windows
        )
        boundaries = boundaries + view.packing.offsets[:-1, None]
        starts, ends = boundaries[:, :-1], torch.maximum(boundaries[:, 1:], boundaries[:, :-1] + 1)
        return head(from_all_ranks(mean_pool(encoder(view.strips, view.packing), starts, ends), view).flatten(0, 1))

    def create_views(self, batch: Batch) -> list[Batch]:
        batch = preprocess_batch(batch, self.encoder.settings.contrast)
        return [augment(batch, self.augmentation, stream, synthetic_too=True) for stream in ("first", "second")]

    def forward(self, batch: Batch, warmup: Tensor) -> Loss:
        views = self.create_views(batch)
        with torch.no_grad():
            keys = [self.project_windows(self.teachers["encoder"], self.teachers["head"], view) for view in views]
        queries = [self.project_windows(self.encoder, self.head, view) for view in views]
        pairs = zip(queries, reversed(keys), strict=True)
        logits = torch.cat([compute_cosine_similarities(query, key) for query, key in pairs])
        labels = torch.arange(len(keys[0]), device=logits.device).repeat(2)
        return Loss(F.cross_entropy(logits / self.settings.temperature, labels, reduction="sum"), len(logits))

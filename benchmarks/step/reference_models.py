"""The six objectives in idiomatic PyTorch: padded batches, SDPA, autocast and AdamW.

They share no code with htrkit but use its parameter names, so the tests can use them as reference implementations.
"""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class PaddedBatch:
    strips: Tensor  # uint8 [lines, length, 256]
    valid: Tensor | None = None  # bool [lines, length]; None if there is no padding
    tokens: Tensor | None = None  # [lines, text length]
    last_token_index: Tensor | None = None  # [lines]


class Residual(nn.LayerNorm):
    def __init__(self, settings):
        super().__init__(settings.width, eps=1e-6)
        self.scale = nn.Parameter(torch.full((settings.width,), settings.layer_scale))

    def forward(self, stream, branch):
        stream = stream + self.scale * branch
        return stream, super().forward(stream)


class Block(nn.Module):
    def __init__(self, settings, causal):
        super().__init__()
        self.heads, self.causal, width = settings.heads, causal, settings.width
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.query_key_gains = nn.Parameter(torch.ones(2 * width // settings.heads))
        self.mix = nn.Linear(width, width, bias=False)
        self.expand = nn.Linear(width, 2 * width * settings.mlp_ratio, bias=False)
        self.contract = nn.Linear(width * settings.mlp_ratio, width, bias=False)
        self.after_attention, self.after_mlp = Residual(settings), Residual(settings)

    def forward(self, stream, normed, cos, sin, mask):
        q, k, v = self.qkv(normed).unflatten(2, (3, self.heads, -1)).unbind(2)

        def normalize_and_rotate(x, gain):
            even, odd = F.layer_norm(x, gain.shape, gain, None, 1e-6).unflatten(3, (-1, 2)).unbind(4)
            return torch.cat([even * cos - odd * sin, even * sin + odd * cos], 3).to(v.dtype)

        q, k = map(normalize_and_rotate, (q, k), self.query_key_gains.chunk(2))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)
        stream, normed = self.after_attention(stream, self.mix(attended.transpose(1, 2).flatten(2)))
        gate, value = self.expand(normed).chunk(2, 2)
        return self.after_mlp(stream, self.contract(F.silu(gate) * value))


class Transformer(nn.Module):
    def __init__(self, settings, causal=False):
        super().__init__()
        self.settings = settings
        self.norm = nn.LayerNorm(settings.width, eps=1e-6)
        self.blocks = nn.ModuleList(Block(settings, causal) for _ in range(settings.depth))

    def forward(self, tokens, valid=None, positions=None, output_layer_count=0):
        settings, device = self.settings, tokens.device
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=device)[None]
        half_head_dim = settings.width // settings.heads // 2
        angles = positions[:, :, None, None] * settings.rope_base ** (
            -torch.arange(half_head_dim, device=device) / half_head_dim
        )
        mask = None if valid is None else valid[:, None, None, :]
        if settings.window:
            in_window = (positions[:, None, :, None] - positions[:, None, None, :]).abs() <= settings.window
            mask = in_window if valid is None else in_window & mask | ~valid[:, None, :, None]
        stream, cos, sin, streams = tokens.float(), angles.cos(), angles.sin(), []
        normed = self.norm(stream)
        for block in self.blocks:
            stream, normed = block(stream, normed, cos, sin, mask)
            streams = [*streams, stream][-output_layer_count:] if output_layer_count else []
        return streams or normed


class Encoder(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.projection = nn.Linear(256, settings.width)
        self.transformer = Transformer(settings)

    def embed_strips(self, strips):
        return self.projection((255 - strips.float()) / 128)

    def forward(self, strips, *arguments, **options):
        return self.transformer(self.embed_strips(strips), *arguments, **options)


class Predictor(nn.Module):
    def __init__(self, input_width, settings, output_width):
        super().__init__()
        self.narrow, self.output = nn.Linear(input_width, settings.width), nn.Linear(settings.width, output_width)
        self.mask_token = nn.Parameter(torch.zeros(settings.width))
        self.transformer = Transformer(settings)

    def predict_from_visible(self, encoder, batch, visible, max_visible):
        """Encode the `visible` strips (at most `max_visible` per line) and return a prediction for every strip."""
        index = (~visible).int().argsort(dim=1, stable=True)[:, :max_visible]
        is_unpadded = batch.valid is None and self.output.out_features == 256  # MAE on the canvas needs no mask
        valid = visible.gather(1, index)
        features = encoder(batch.strips.take_along_dim(index[..., None], 1), None if is_unpadded else valid, index)
        visible_tokens = torch.where(valid[..., None], self.narrow(features), self.mask_token)
        tokens = self.mask_token.expand(*visible.shape, -1).scatter(
            1, index[..., None].expand_as(visible_tokens), visible_tokens
        )
        return self.output(self.transformer(tokens, batch.valid))


def get_valid_mask(batch):
    return torch.ones_like(batch.strips[..., 0], dtype=torch.bool) if batch.valid is None else batch.valid


def sample_random_mask(batch, ratio):
    valid = get_valid_mask(batch)
    rank = (torch.rand(valid.shape, device=valid.device) + ~valid).argsort(1).argsort(1)
    return rank < (valid.sum(1, keepdim=True) * ratio).long()


class MAE(nn.Module):
    def __init__(self, encoder_settings, settings):
        super().__init__()
        self.settings, self.encoder = settings, Encoder(encoder_settings)
        self.decoder = Predictor(encoder_settings.width, settings.decoder, 256)

    def forward(self, batch, masked=None):
        masked = sample_random_mask(batch, self.settings.mask_ratio) if masked is None else masked
        max_visible = math.ceil(masked.shape[1] * (1 - self.settings.mask_ratio))
        prediction = self.decoder.predict_from_visible(
            self.encoder, batch, get_valid_mask(batch) & ~masked, max_visible
        )
        return ((prediction.float() - batch.strips / 255).square().mean(2) * masked).sum() / masked.sum()


class SimMIM(nn.Module):
    def __init__(self, encoder_settings, settings):
        super().__init__()
        self.settings, self.encoder = settings, Encoder(encoder_settings)
        self.mask_token = nn.Parameter(torch.zeros(encoder_settings.width))
        self.decoder = nn.Linear(encoder_settings.width, 256)

    def forward(self, batch, masked=None):
        masked = sample_random_mask(batch, self.settings.mask_ratio) if masked is None else masked
        tokens = torch.where(masked[..., None], self.mask_token, self.encoder.embed_strips(batch.strips))
        prediction = self.decoder(self.encoder.transformer(tokens, batch.valid))
        return ((prediction.float() - batch.strips / 255).abs().mean(2) * masked).sum() / masked.sum()


def create_teachers(**students):
    return nn.ModuleDict(copy.deepcopy(students)).requires_grad_(False)


class JEPA(nn.Module):
    def __init__(self, encoder_settings, settings):
        super().__init__()
        self.settings, self.encoder = settings, Encoder(encoder_settings)
        self.predictor = Predictor(
            encoder_settings.width, settings.predictor, encoder_settings.width * settings.target_layers
        )
        self.teachers = create_teachers(encoder=self.encoder)

    def forward(self, batch, spans=None, warmup=1.0):
        settings, valid = self.settings, get_valid_mask(batch)
        positions = torch.arange(valid.shape[1], device=valid.device)
        if spans is None:
            lengths = valid.sum(1, keepdim=True)
            sizes, starts = torch.rand(2, settings.spans, len(valid), 1, device=valid.device)
            widths = lengths * (settings.shortest_span + sizes * (settings.longest_span - settings.shortest_span))
            offsets = positions - starts * (lengths - widths)
            spans = (offsets >= 0) & (offsets < widths)
        masked = spans.any(0)
        context = valid & ~masked
        with torch.no_grad():
            streams = self.teachers.encoder(batch.strips, batch.valid, output_layer_count=settings.target_layers)
            targets = torch.cat([F.layer_norm(x, x.shape[2:]) for x in streams], 2)
        # Pad to the batch's longest context, or to an upper bound where reading that would synchronize the device.
        max_visible = -(-int(context.sum(1).max()) // 16) * 16 if valid.is_cpu else len(positions) * 3 // 4
        if valid.is_meta:  # FLOP counting uses the mean context length
            max_visible = round(0.44 * len(positions))
        errors = (
            (self.predictor.predict_from_visible(self.encoder, batch, context, max_visible) - targets).abs().mean(2)
        )
        loss = ((errors * spans).sum(2) / spans.sum(2).clamp(min=1)).mean()
        if hasattr(settings, "context_weight"):
            distance = torch.where(masked[:, None], (positions[:, None] - positions).abs(), math.inf).amin(2)
            context_loss = (errors * context / distance.clamp(min=1).sqrt()).sum(1) / context.sum(1).clamp(min=1)
            loss = loss + settings.context_weight * warmup * context_loss.mean()
        return loss


class SigLIP(nn.Module):
    def __init__(self, encoder_settings, settings):
        super().__init__()
        self.encoder, self.text_tower = Encoder(encoder_settings), Transformer(settings.text, causal=True)
        self.tokens = nn.Embedding(settings.vocabulary, settings.text.width)
        self.image_projection = nn.Linear(encoder_settings.width, settings.embedding, bias=False)
        self.text_projection = nn.Linear(settings.text.width, settings.embedding, bias=False)
        self.log_scale = nn.Parameter(torch.tensor([-math.log(settings.temperature)]))
        self.bias = nn.Parameter(torch.tensor([settings.bias]))

    def forward(self, batch):
        valid = get_valid_mask(batch)[..., None]
        images = self.image_projection((self.encoder(batch.strips, batch.valid) * valid).sum(1) / valid.sum(1))
        states = self.text_tower(self.tokens(batch.tokens))
        texts = self.text_projection(states.take_along_dim(batch.last_token_index[:, None, None], 1)[:, 0])
        cosines = F.normalize(images, dim=1) @ F.normalize(texts, dim=1).T
        logits = cosines * self.log_scale.exp().clamp(max=100) + self.bias
        signs = 2 * torch.eye(len(logits), device=logits.device) - 1
        return -F.logsigmoid(signs * logits).sum() / len(logits)


class MoCo(nn.Module):
    def __init__(self, encoder_settings, settings):
        super().__init__()
        self.settings, self.encoder, hidden = settings, Encoder(encoder_settings), settings.head_hidden
        self.head = nn.Sequential(
            nn.Linear(encoder_settings.width, hidden, bias=False),
            nn.BatchNorm1d(hidden, track_running_stats=False),
            nn.GELU(),
            nn.Linear(hidden, hidden, bias=False),
            nn.BatchNorm1d(hidden, track_running_stats=False),
            nn.GELU(),
            nn.Linear(hidden, settings.embedding),
        )
        self.teachers = create_teachers(encoder=self.encoder, head=self.head)

    def forward(self, batch, views=None):
        valid, windows = get_valid_mask(batch), self.settings.windows
        positions = torch.arange(valid.shape[1], device=valid.device)
        boundaries = (valid.sum(1, keepdim=True) * torch.arange(windows + 1, device=valid.device) // windows)[..., None]
        pooling_weights = ((positions >= boundaries[:, :-1]) & (positions < boundaries[:, 1:])).float()
        pooling_weights = pooling_weights / pooling_weights.sum(2, keepdim=True).clamp(min=1)

        def project_windows(model, strips):
            return F.normalize(model.head((pooling_weights @ model.encoder(strips, batch.valid)).flatten(0, 1)), dim=1)

        views = views or (batch.strips, batch.strips)
        with torch.no_grad():
            keys = [project_windows(self.teachers, view) for view in reversed(views)]
        targets = torch.arange(len(keys[0]), device=valid.device)
        logits = (
            project_windows(self, view) @ key.T / self.settings.temperature
            for view, key in zip(views, keys, strict=True)
        )
        return sum(F.cross_entropy(direction, targets) for direction in logits) / 2


MODELS = {"mae": MAE, "simmim": SimMIM, "ijepa": JEPA, "vjepa2": JEPA, "siglip": SigLIP, "moco": MoCo}


class ReferenceOptimizer:
    """A call clips the gradients, takes an AdamW step and updates the EMA teachers."""

    def __init__(self, model, settings, fused=None):
        parameters = dict(model.named_parameters())
        self.trainable = [parameter for parameter in parameters.values() if parameter.requires_grad]
        self.teachers = [parameter for name, parameter in parameters.items() if name.startswith("teachers.")]
        self.students = [
            parameters[name.removeprefix("teachers.")] for name in parameters if name.startswith("teachers.")
        ]
        groups = [
            {"params": [p for p in self.trainable if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in self.trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), fused=fused)
        self.clip = settings.clip

    @torch.no_grad()
    def __call__(self, lr, momentum):
        nn.utils.clip_grad_norm_(self.trainable, self.clip)
        for group in self.adamw.param_groups:
            group["lr"] = lr
        self.adamw.step()
        self.adamw.zero_grad()
        if self.teachers:
            torch._foreach_lerp_(self.teachers, self.students, 1 - momentum)


def pad_batch(batch, multiple=1):
    """Convert a packed `Batch` to a `PaddedBatch` whose lengths are multiples of `multiple`."""

    def pad_rows(rows, packing, padding_value):
        lines = rows[: packing.offsets[-1]].split(packing.lengths.tolist())
        stacked = nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_value=padding_value)
        return F.pad(stacked, (0, 0) * (rows.ndim - 1) + (0, -stacked.shape[1] % multiple), value=padding_value)

    strips = pad_rows(batch.strips, batch.packing, 255)
    valid = torch.arange(strips.shape[1]) < batch.packing.lengths[:, None]
    result = PaddedBatch(strips, None if valid.all() else valid)
    if batch.texts:
        result.tokens = pad_rows(batch.texts.tokens, batch.texts.packing, 0)
        result.last_token_index = batch.texts.packing.lengths - 1
    return result

"""CTC heads: one vector of logits for each frame. The blank is the last symbol."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from htrkit.core.array_types import Indices
from htrkit.core.bidi import convert_to_logical_order, has_right_to_left
from htrkit.data.batch import Batch, TokenBatch, pad_lines, to_device, unpad_lines
from htrkit.data.tokenization import pack_tokens
from htrkit.models.beam_search import BeamSearch
from htrkit.models.loss import Loss
from htrkit.text.charset import build_charset
from htrkit.text.normalization import normalize_text
from htrkit_kernels import Packing, ctc_loss

HEAD_KINDS = ("linear", "bilstm")

_SHRINKAGE = 0.01  # fraction of the mean variance added to each eigenvalue, so that whitening does not amplify noise


class LinePrediction(NamedTuple):
    text: str
    confidence: float  # the text's probability, as a geometric mean over its characters


def build_line_prediction(text: str, log_probability: float) -> LinePrediction:
    text = normalize_text(text)
    return LinePrediction(text, min(1.0, math.exp(log_probability / max(1, len(text)))))


class CtcHead(nn.Module):
    """A linear layer, preceded by bidirectional LSTM layers if `hidden` is not 0.

    `shortcut` adds a skip connection from the LSTM input to the linear layer, so that the encoder converges sooner.
    `visual_order` means that right-to-left text was trained in visual order, which decoding then reverses.
    """

    STORAGE_KEY = "ctc"  # metadata key and tensor name prefix in a weights file
    centre: Tensor  # the feature mean
    whitening: Tensor

    def __init__(
        self, width: int, hidden: int, charset: str, layers: int = 1, shortcut: bool = False, visual_order: bool = True
    ) -> None:
        super().__init__()
        self.hidden, self.charset, self.layers = hidden, charset, layers
        self.shortcut = shortcut and bool(hidden)
        self.visual_order = visual_order
        self.beam: BeamSearch | None = None  # None selects greedy decoding
        self.dropout = nn.Dropout(0.0)  # before each layer
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.directions = nn.ModuleList(  # the forward and the backward LSTM of each layer
            nn.LSTM(width if index < 2 else 2 * hidden, hidden) for index in range(2 * layers if hidden else 0)
        )
        self.output = nn.Linear(2 * hidden + (width if self.shortcut or not hidden else 0), len(charset) + 1)

    @property
    def config(self) -> dict[str, Any]:
        """The constructor arguments, as stored in a weights file."""
        return {
            "width": len(self.centre),
            "hidden": self.hidden,
            "charset": self.charset,
            "layers": self.layers,
            "shortcut": self.shortcut,
        } | ({"visual_order": True} if self.visual_order and has_right_to_left(self.charset) else {})

    @property
    def kind(self) -> str:
        return "bilstm" if self.hidden else "linear"

    def extend_charset(self, symbols: str) -> "CtcHead":
        """Return a copy that also outputs `symbols`. New symbols start with zero weights and the minimum bias."""
        old_size = len(self.charset)
        charset = self.charset + "".join(
            symbol for symbol in build_charset([self.charset, symbols]) if symbol not in self.charset
        )
        head = CtcHead(len(self.centre), self.hidden, charset, self.layers, self.shortcut)
        state = self.state_dict()
        for name, fill_value in (("output.weight", 0.0), ("output.bias", float(self.output.bias.detach().min()))):
            new_rows = state[name].new_full((len(charset) - old_size, *state[name].shape[1:]), fill_value)
            state[name] = torch.cat([state[name][:old_size], new_rows, state[name][old_size:]])
        head.load_state_dict(state)
        return head

    def fit_whitening(self, sample: Tensor) -> None:
        """Fit ZCA whitening to `sample` [frames, width]. It speeds up convergence and adds no model capacity."""
        variances, eigenvectors = torch.linalg.eigh(sample.T.cov(correction=0).cpu().double())
        scales = (variances.clamp(min=0) + _SHRINKAGE * variances.mean() + 1e-8).rsqrt()
        self.centre.copy_(sample.mean(0))
        self.whitening.copy_(eigenvectors * scales @ eigenvectors.T)

    def forward(self, features: Tensor, packing: Packing, dropout_mask: Tensor | None = None) -> Tensor:
        """Packed features [rows, width] → logits [rows, symbols + 1]."""
        x = (features - self.centre) @ self.whitening
        if dropout_mask is not None:
            x *= dropout_mask
        if self.hidden:
            lstm_output = unpad_lines(self._run_lstm_layers(pad_lines(x, packing), packing.lengths), packing)
            x = torch.cat([lstm_output, x.to(lstm_output.dtype)], dim=1) if self.shortcut else lstm_output
        return self.output(self.dropout(x))

    def _run_lstm_layers(self, x: Tensor, lengths: Tensor) -> Tensor:
        """[frames, lines, width] → [frames, lines, 2 * hidden].

        Two unidirectional LSTMs both process a line's padding last. This equals a packed sequence, which neither the
        fused CPU kernel nor a CUDA graph supports.
        """
        frame_count, line_count, _ = x.shape
        steps = torch.arange(frame_count, device=x.device)[:, None]
        line_indices = torch.arange(line_count, device=x.device)
        reverse_index = ((lengths - 1 - steps) % frame_count * line_count + line_indices).flatten()

        def reverse_frames(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, reverse_index).view_as(values)

        for layer in range(self.layers):
            x = self.dropout(x)
            forward_output = _run_lstm(self.directions[2 * layer], x)
            backward_output = _run_lstm(self.directions[2 * layer + 1], reverse_frames(x))
            x = torch.cat([forward_output, reverse_frames(backward_output)], dim=2)
        return x

    def decode_symbols(self, symbols: Indices) -> str:
        text = "".join(self.charset[symbol] for symbol in symbols.tolist())
        return normalize_text(convert_to_logical_order(text) if self.visual_order else text)

    def predict_lines(self, features: Tensor, batch: Batch) -> list[LinePrediction]:
        packing = to_device(batch.packing, features.device)
        logits = self(features.float(), packing)
        if self.beam:
            log_probs = pad_lines(logits.float().log_softmax(1), packing)
            paths = self.beam.decode_paths(log_probs.cpu().numpy(), batch.packing.lengths.numpy())
        else:
            paths = decode_best_paths(logits, batch.packing)
        targets = to_device(pack_tokens([path.tolist() for path in paths]), logits.device)
        losses = ctc_loss(logits, packing, targets.tokens, targets.packing)
        return [
            build_line_prediction(self.decode_symbols(path), -loss)
            for path, loss in zip(paths, losses.tolist(), strict=True)
        ]


def decode_best_paths(logits: Tensor, packing: Packing) -> list[Indices]:
    """Decode packed `logits` greedily: take each frame's argmax, then remove repeats and blanks."""
    paths = np.split(logits.argmax(1).cpu().numpy(), packing.offsets[1:].tolist())[:-1]
    return [path[(np.diff(path, prepend=-1) != 0) & (path != logits.shape[1] - 1)] for path in paths]


def compute_ctc_loss(logits: Tensor, packing: Packing, targets: TokenBatch) -> Loss:
    """Sum the negative log likelihoods of the lines. Each target symbol counts as one term."""
    return Loss(ctc_loss(logits, packing, targets.tokens, targets.packing).sum(), targets.packing.offsets[-1])


def _run_lstm(lstm: nn.Module, x: Tensor) -> Tensor:
    if not x.is_cuda:
        return lstm(x)[0]
    # cuDNN would autocast to fp16, where unscaled gradients overflow, and use TF32 in evaluation. It also warns that
    # weights in the optimizer's flat buffers need compacting; that copy is negligible for one small layer.
    with (
        torch.autocast("cuda", enabled=False),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=torch.is_grad_enabled()),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        return lstm(x.float())[0]

"""The key-value cache of the language model, for decoding one token per line and step."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from htrkit.models.language_model import LanguageModel
from htrkit.models.linear import get_compute_dtype
from htrkit.runtime.graph_recorder import Computation, CudaGraphRecorder
from htrkit_kernels import Packing, attention, check_once, encode_heads, get_rope_table

_VALIDATION_STEPS = 3
_TOLERANCE = 0.02  # relative error of the logits; bf16 rounding depends on the length of the keys


class KeyValueCache:
    """Lines are left-padded, so each step writes the same column for all. Finished lines are removed."""

    def __init__(self, model: LanguageModel, inputs: Tensor, packing: Packing, max_new_tokens: int) -> None:
        """Prefill with the embeddings `inputs` [rows, width], which must have no padding rows."""
        self._model, self._length = model, int(packing.lengths.max())
        device, ends = inputs.device, packing.offsets[1:].long()
        self._columns = torch.arange(self._length + max_new_tokens, device=device)
        self._key_mask = self._columns >= self._length - packing.lengths[:, None]
        prefill_columns = torch.arange(packing.rows, device=device) - ends[packing.line] + self._length
        self._prefill_indices = packing.line, prefill_columns
        self._positions = packing.positions[ends - 1]
        self._buffers: list[Tensor] = []  # [lines, 2, heads, columns, head_dim] for each block
        self._block_count = len(model.transformer.blocks)
        states = model.transformer(inputs, packing, [self._prefill_block] * self._block_count)
        self.initial_logits = model.compute_logits(states[ends - 1])

    def append_tokens(self, tokens: Tensor) -> Tensor:
        """Append one of `tokens` to each active line, and return the next logits [lines, vocabulary]."""
        self._length += 1
        return self._compute_logits(tokens)

    def reorder_lines(self, order: Tensor) -> None:
        """Keep the active lines at `order`."""
        self._key_mask, self._positions = self._key_mask[order], self._positions[order]
        for destination, source in enumerate(order.tolist()):
            for buffer in self._buffers if destination != source else ():
                buffer[destination, :, :, : self._length] = buffer[source, :, :, : self._length]

    def _compute_logits(self, tokens: Tensor) -> Tensor:
        self._positions += 1
        offsets = torch.arange(len(tokens) + 1, device=tokens.device, dtype=torch.int32)
        attention_functions = [partial(self._attend_to_cache, index) for index in range(self._block_count)]
        embeddings, packing = self._model.tokens(tokens), Packing(offsets, self._positions, 1)
        return self._model.compute_logits(self._model.transformer(embeddings, packing, attention_functions))

    def _prefill_block(
        self, qkv: Tensor, gains: Tensor, packing: Packing, window: int, causal: bool, rope_base: float
    ) -> Tensor:
        _, _, head_count, head_dim = qkv.shape
        buffer = qkv.new_empty(packing.lines, 2, head_count, len(self._columns), head_dim)
        buffer[:, :, :, : self._length] = 0
        line, column = self._prefill_indices
        buffer[line, 0, :, column] = encode_heads(qkv[:, 1], gains[1], _get_rope_rotation(packing, head_dim, rope_base))
        buffer[line, 1, :, column] = qkv[:, 2]
        self._buffers.append(buffer)
        return attention(qkv, gains, packing, window, causal, rope_base)

    def _attend_to_cache(
        self,
        block_index: int,
        qkv: Tensor,
        gains: Tensor,
        packing: Packing,
        window: int,
        causal: bool,
        rope_base: float,
    ) -> Tensor:
        (query, key, value), rotation = qkv.unbind(1), _get_rope_rotation(packing, qkv.shape[3], rope_base)
        buffer, key_mask = self._write_column(self._buffers[block_index], encode_heads(key, gains[1], rotation), value)
        query = encode_heads(query, gains[0], rotation)[:, :, None]
        keys, values = buffer.unbind(1)
        return F.scaled_dot_product_attention(query, keys, values, key_mask[:, None, None]).flatten(1)

    def _write_column(self, buffer: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store this step's `key` and `value`. Return the part of `buffer` to attend to, and its key mask."""
        buffer = buffer[: len(key), :, :, : self._length]
        buffer[:, 0, :, -1], buffer[:, 1, :, -1] = key, value
        return buffer, self._key_mask[:, : self._length]


class GraphKeyValueCache(KeyValueCache):
    """A cache with constant shapes, whose step is one CUDA graph. Finished lines stay in the batch and are ignored."""

    def __init__(
        self, model: LanguageModel, inputs: Tensor, packing: Packing, max_new_tokens: int, recorder: CudaGraphRecorder
    ) -> None:
        super().__init__(model, inputs, packing, max_new_tokens)
        for buffer in self._buffers:
            buffer[:, :, :, self._length :] = 0  # masked, but NaN would survive a weight of zero
        self._column = self._columns[self._length - 1 : self._length].clone()
        self._active_lines = torch.arange(packing.lines, device=inputs.device)
        self._tokens = torch.zeros_like(self._active_lines)
        self._recorder = recorder
        self._replay: Computation | None = None

    def append_tokens(self, tokens: Tensor) -> Tensor:
        self._tokens.index_copy_(0, self._active_lines, tokens)
        if self._replay:
            logits = self._replay()
        else:
            logits = self._recorder.run_warmup(self._run_step)
            self._replay = self._recorder.capture_graph(self._run_step)
        return logits.index_select(0, self._active_lines)

    def reorder_lines(self, order: Tensor) -> None:
        self._active_lines = self._active_lines[order]

    def _run_step(self) -> Tensor:
        self._column += 1
        return self._compute_logits(self._tokens)

    def _write_column(self, buffer: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        buffer.index_copy_(3, self._column, torch.stack([key, value], 1)[:, :, :, None])
        return buffer, self._key_mask & (self._columns <= self._column)


def prefill_cache(model: LanguageModel, inputs: Tensor, packing: Packing, max_new_tokens: int) -> KeyValueCache:
    """Return a graph cache on a GPU that passes validation for this model, or else an eager one."""
    if inputs.is_cuda:
        stream = _get_capture_stream(inputs.device)
        name = f"CUDA graph of decoding, {model.settings}, {get_compute_dtype(inputs)}"
        if not check_once(
            name, inputs.device, lambda: validate_graph_cache(model, inputs, packing, CudaGraphRecorder(stream))
        ):
            return GraphKeyValueCache(model, inputs, packing, max_new_tokens, CudaGraphRecorder(stream))
    return KeyValueCache(model, inputs, packing, max_new_tokens)


def validate_graph_cache(
    model: LanguageModel, inputs: Tensor, packing: Packing, recorder: CudaGraphRecorder
) -> str | None:
    """Compare a few replayed decoding steps with eager ones, and return the failure reason or None."""
    eager_cache = KeyValueCache(model, inputs, packing, _VALIDATION_STEPS)
    graph_cache = GraphKeyValueCache(model, inputs, packing, _VALIDATION_STEPS, recorder)
    for step in range(_VALIDATION_STEPS):
        tokens = torch.full((packing.lines,), step + 1, device=inputs.device)
        expected, actual = eager_cache.append_tokens(tokens).float(), graph_cache.append_tokens(tokens).float()
        if not (actual - expected).norm() <= _TOLERANCE * expected.norm():
            return f"the logits of replayed step {step + 1} differ from those of an eager step"
    return None


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for every batch, because cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)


def _get_rope_rotation(packing: Packing, head_dim: int, rope_base: float) -> Tensor:
    return torch.view_as_complex(get_rope_table(packing, head_dim, rope_base, torch.float32))[:, None]

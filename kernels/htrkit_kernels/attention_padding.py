"""Convert packed rows to padded buckets of queries and keys, for the reference implementation of attention.

With a short window, the batch is split into query blocks that each attend to the surrounding keys. Otherwise each
line is padded. On a CPU, lines are bucketed by length to minimize padding. Other devices use one bucket, because
reading the lengths would require a host synchronization.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from htrkit_kernels.packing import Packing

_BUCKET_OVERHEAD = 100_000  # call overhead of one additional bucket, in units of one attention score
_LINE_POSITION_STRIDE = 1 << 32
_MASKED_SCORE = -1e4  # not -inf: all keys may be masked for a padding query


@dataclass(frozen=True)
class PaddedLayout:
    """A slot holds one head of one row, or padding. Slots are ordered by bucket, line, head and position."""

    packing: Packing
    head_count: int
    bucket_shapes: list[tuple[int, int]]  # (sequence count, padded length); a sequence is one head of a line or block
    slot_to_row: Tensor  # [slots]; a padding slot maps to an arbitrary valid row
    slot_to_head: Tensor  # [slots]
    slot_mask: Tensor  # bool [slots]; false for padding slots
    row_to_slot: Tensor  # [rows * heads], the inverse mapping; a padding row maps to an arbitrary slot
    margin: int = 0  # block layout only: the number of additional keys on each side of a query block

    def split_queries(self, slots: Tensor) -> list[Tensor]:
        """Split `slots` [slots, ...] into one tensor [sequences, length, ...] per bucket."""
        if self.margin:
            slots = slots[self.margin : -self.margin]
        bucket_sizes = [sequence_count * length for sequence_count, length in self.bucket_shapes]
        buckets = slots.split(bucket_sizes) if len(bucket_sizes) > 1 else [slots]
        return [
            bucket.view(*shape, *slots.shape[1:]) for bucket, shape in zip(buckets, self.bucket_shapes, strict=True)
        ]

    def split_keys(self, slots: Tensor) -> list[Tensor]:
        """Split `slots` like `split_queries`, but include the margins of each block."""
        return [_ConcatAdjacentBlocks.apply(slots, 2 * self.margin)] if self.margin else self.split_queries(slots)

    def pad_qkv(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Convert `qkv` [rows, 3, heads, head_dim] to q, k and v, each [slots, head_dim]."""
        row_count, _, head_count, head_dim = qkv.shape
        components = torch.arange(3, device=qkv.device)[:, None]
        index = (self.slot_to_row * 3 + components) * head_count + self.slot_to_head
        inverse_index = self.row_to_slot.view(row_count, 1, head_count) + components * len(self.slot_to_row)
        row_mask = self.packing.valid[:, None].expand(row_count, 3 * head_count)
        padded = _ReorderRows.apply(
            qkv.reshape(-1, head_dim), index.flatten(), None, inverse_index.flatten(), row_mask.flatten()
        )
        return padded.view(3, -1, head_dim).unbind()

    def unpad_outputs(self, outputs: list[Tensor]) -> Tensor:
        """Convert one tensor [queries, head_dim] per bucket to [rows * heads, head_dim]."""
        row_mask = self.packing.valid[:, None].expand(-1, self.head_count).flatten()
        query_slots = slice(self.margin, len(self.slot_to_row) - self.margin)
        inverse_index = (self.slot_to_row * self.head_count + self.slot_to_head)[query_slots]
        concatenated = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return _ReorderRows.apply(
            concatenated, self.row_to_slot - self.margin, row_mask, inverse_index, self.slot_mask[query_slots]
        )

    def build_attention_biases(self, window: int, causal: bool, dtype: torch.dtype) -> list[Tensor]:
        """Return the additive attention mask of each bucket."""
        # The stride puts strips of different lines outside every window.
        positions = (self.packing.line * _LINE_POSITION_STRIDE + self.packing.positions)[self.slot_to_row]
        repeat_count = 1 if self.margin else self.head_count  # the heads of a line are adjacent and share one mask
        biases = []
        for key_mask, query_positions, key_positions in zip(
            self.split_keys(self.slot_mask), self.split_queries(positions), self.split_keys(positions), strict=True
        ):
            is_masked = ~key_mask[::repeat_count, None, :]
            if window or causal:
                relative_positions = key_positions[::repeat_count, None, :] - query_positions[::repeat_count, :, None]
                is_masked = is_masked | (relative_positions > 0) if causal else is_masked
                is_masked = is_masked | (relative_positions.abs_() > window) if window else is_masked
            biases.append(is_masked.to(dtype).mul_(_MASKED_SCORE).repeat_interleave(repeat_count, 0))
        return biases


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def build_padded_layout(packing: Packing, head_count: int, window: int) -> PaddedLayout:
    margin = -(-window // 8) * 8
    if 0 < 4 * margin <= packing.longest:
        return _build_block_layout(packing, head_count, margin)
    return _build_line_layout(packing, head_count)


def _build_block_layout(packing: Packing, head_count: int, margin: int) -> PaddedLayout:
    """Keep each head's rows in packed order, between margins. All keys in a window are within `margin` rows."""
    device, block_size = packing.offsets.device, 2 * margin
    slots_per_head = (-(-packing.rows // block_size) + 1) * block_size
    slots = torch.arange(head_count * slots_per_head, device=device)
    slot_to_row = slots % slots_per_head - margin
    slot_mask = (slot_to_row >= 0) & (slot_to_row < packing.offsets[-1])
    head_starts = slots_per_head * torch.arange(head_count, device=device)
    row_to_slot = (torch.arange(packing.rows, device=device)[:, None] + margin + head_starts).flatten()
    bucket_shapes = [(len(slots) // block_size - 1, block_size)]
    slot_to_head = slots // slots_per_head
    return PaddedLayout(
        packing, head_count, bucket_shapes, slot_to_row * slot_mask, slot_to_head, slot_mask, row_to_slot, margin
    )


def _build_line_layout(packing: Packing, head_count: int) -> PaddedLayout:
    """Pad each line to the length of its bucket."""
    device = packing.offsets.device
    if is_cpu(device):
        sorted_lengths, line_order = packing.lengths.sort(descending=True, stable=True)
        buckets = _bucket_by_length(sorted_lengths.tolist(), head_count)
    else:
        line_order = torch.arange(packing.lines, device=device)
        buckets = [(packing.lines, max(1, packing.longest))]
    padded_lengths = torch.cat([torch.full((line_count,), length, device=device) for line_count, length in buckets])
    line_starts = (padded_lengths.cumsum(0) - padded_lengths) * head_count
    slots = torch.arange(sum(line_count * length for line_count, length in buckets) * head_count, device=device)
    sorted_index = torch.searchsorted(line_starts, slots, right=True) - 1
    slot_to_line, slot_in_line = line_order[sorted_index], slots - line_starts[sorted_index]
    slot_to_head = slot_in_line // padded_lengths[sorted_index]
    row_in_line = slot_in_line % padded_lengths[sorted_index]
    slot_mask = row_in_line < packing.lengths[slot_to_line]
    slot_to_row = torch.where(slot_mask, packing.offsets[slot_to_line] + row_in_line, 0)

    sorted_index = line_order.argsort()[packing.line]
    row_in_line = (torch.arange(packing.rows, device=device) - packing.offsets[packing.line]) * packing.valid
    head_offsets = padded_lengths[sorted_index][:, None] * torch.arange(head_count, device=device)
    row_to_slot = ((line_starts[sorted_index] + row_in_line)[:, None] + head_offsets).flatten()
    bucket_shapes = [(line_count * head_count, length) for line_count, length in buckets]
    return PaddedLayout(packing, head_count, bucket_shapes, slot_to_row, slot_to_head, slot_mask, row_to_slot)


def _bucket_by_length(descending_lengths: list[int], head_count: int) -> list[tuple[int, int]]:
    """Return (line count, padded length) per bucket. Start a new bucket when the saving exceeds its overhead."""
    buckets: list[tuple[int, int]] = []
    for index, length in enumerate(descending_lengths):
        padded_length = max(8, -(-length // 8) * 8)
        line_count, bucket_length = buckets[-1] if buckets else (0, 0)
        saved_scores = (bucket_length**2 - padded_length**2) * head_count * min(4, len(descending_lengths) - index)
        if buckets and saved_scores < _BUCKET_OVERHEAD:
            buckets[-1] = (line_count + 1, bucket_length)
        else:
            buckets.append((1, padded_length))
    return buckets


class _ConcatAdjacentBlocks(torch.autograd.Function):
    """Map [blocks * block_size, ...] to [blocks - 1, 2 * block_size, ...]. `unfold` has a slower backward pass."""

    @staticmethod
    def forward(ctx: Any, slots: Tensor, block_size: int) -> Tensor:
        blocks = slots.unflatten(0, (-1, block_size))
        return torch.cat([blocks[:-1], blocks[1:]], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        current_block_grad, next_block_grad = grad.chunk(2, 1)
        blocks_grad = F.pad(current_block_grad, (0, 0, 0, 0, 0, 1))
        blocks_grad[1:] += next_block_grad
        return blocks_grad.flatten(0, 1), None


class _ReorderRows(torch.autograd.Function):
    """Gather rows by `index`. The backward pass gathers by `inverse_index`, which is much faster than a scatter."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, index: Tensor, mask: Tensor | None, inverse_index: Tensor, inverse_mask: Tensor
    ) -> Tensor:
        ctx.inverse_index, ctx.inverse_mask = inverse_index, inverse_mask
        return _gather_rows(rows, index, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gather_rows(grad, ctx.inverse_index, ctx.inverse_mask), None, None, None, None


def _gather_rows(rows: Tensor, index: Tensor, mask: Tensor | None) -> Tensor:
    gathered = rows.index_select(0, index)
    return gathered if mask is None else gathered.mul_(mask[:, None].to(rows.dtype))

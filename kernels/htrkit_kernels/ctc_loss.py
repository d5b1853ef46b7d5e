"""CTC loss on packed frames, with fused log-softmax."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from htrkit_kernels.dispatch import should_use_kernel
from htrkit_kernels.launcher import TileConfig, ceil_div, launch_kernel, register_op, select_tile
from htrkit_kernels.packing import Packing
from htrkit_kernels.tiles import get_tile


def ctc_loss(logits: Tensor, packing: Packing, targets: Tensor, target_packing: Packing) -> Tensor:
    """Return each line's negative log likelihood as fp32 [lines], or 0 if the line has no alignment.

    `logits` [rows, classes] is packed by `packing`, and the blank is the last class. int64 `targets` is packed by
    `target_packing`. The reference implementation synchronizes the host with the device; the kernel does not.
    """
    use_kernel = should_use_kernel("ctc_loss", logits) or logits.is_meta  # the reference reads the lengths
    return (compute_fused if use_kernel else compute_reference)(logits, packing, targets, target_packing)


def compute_reference(logits: Tensor, packing: Packing, targets: Tensor, target_packing: Packing) -> Tensor:
    log_probs = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    frame_counts, symbol_counts = packing.lengths.cpu(), target_packing.lengths.cpu()
    if not frame_counts.any():
        return log_probs[:0].sum().repeat(packing.lines)
    frames = torch.arange(int(frame_counts.max()), device=logits.device)[:, None]
    # Frames past the end of a line are ignored and get zero gradient, so they can alias any row.
    rows = (packing.offsets[:-1] + frames).clamp_(max=len(logits) - 1)
    padded = log_probs.index_select(0, rows.flatten()).view(*rows.shape, -1)
    blank = logits.shape[1] - 1
    return F.ctc_loss(padded, targets[: int(symbol_counts.sum())], frame_counts, symbol_counts, blank, "none", True)


def compute_fused(logits: Tensor, packing: Packing, targets: Tensor, target_packing: Packing) -> Tensor:
    tensors = (tensor.contiguous() for tensor in (logits, packing.offsets, targets, target_packing.offsets))
    return _launch_forward(*tensors, packing.longest, logits.requires_grad and torch.is_grad_enabled())[0]


@register_op("ctc_loss")
def _launch_forward(
    logits: Tensor, offsets: Tensor, targets: Tensor, target_offsets: Tensor, max_length: int, needs_grad: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the losses, and the `logsumexp`, `lattice` and `log_likelihoods` that `ctc_loss_kernels` describes."""
    row_count, class_count = logits.shape
    line_count, target_count = offsets.shape[0] - 1, targets.shape[0]
    logsumexp = logits.new_empty(row_count, dtype=torch.float32)
    tile = select_tile(logits, TileConfig(8, 128), TileConfig(1024, 128))
    arguments = (logits, logsumexp, row_count, class_count, tile.block_m, tile.block_n)
    launch_kernel("ctc_loss_kernels.logsumexp_kernel", (ceil_div(row_count, tile.block_m),), tile, *arguments)

    direction_count = 2 if needs_grad else 1
    losses = logits.new_empty(line_count, dtype=torch.float32)
    lattice = logits.new_empty(direction_count, max_length, target_count, dtype=torch.float64)
    log_likelihoods = logits.new_empty(line_count, dtype=torch.float64)
    tile = select_tile(logits, get_tile("ctc_loss", "lattice"), TileConfig(64, 256))
    tensors = (logits, offsets, targets, target_offsets, logsumexp, lattice, log_likelihoods, losses)
    scalars = (line_count, direction_count, max_length, target_count, class_count, tile.block_m, tile.block_n)
    grid = (ceil_div(direction_count * line_count, tile.block_m),)
    launch_kernel("ctc_loss_kernels.ctc_lattice_kernel", grid, tile, *tensors, *scalars)
    return losses, logsumexp, lattice, log_likelihoods


@register_op("ctc_loss_backward")
def _launch_backward(
    logits: Tensor,
    offsets: Tensor,
    targets: Tensor,
    target_offsets: Tensor,
    logsumexp: Tensor,
    lattice: Tensor,
    log_likelihoods: Tensor,
    losses_grad: Tensor,
) -> Tensor:
    _, max_length, target_count = lattice.shape
    class_count = logits.shape[1]
    logits_grad = torch.zeros_like(logits)  # the kernel skips padding rows and lines without an alignment
    tile = select_tile(logits, TileConfig(16, 128, 16, max_registers=168), TileConfig(256, 128, 64))
    grid = offsets.shape[0] - 1, ceil_div(max_length, tile.block_m), ceil_div(class_count, tile.block_n)
    tensors = (logits, offsets, targets, target_offsets, logsumexp, lattice, log_likelihoods, losses_grad, logits_grad)
    scalars = (losses_grad.stride(0), max_length, target_count, class_count, tile.block_m, tile.block_n, tile.block_k)
    launch_kernel("ctc_loss_kernels.ctc_grad_kernel", grid, tile, *tensors, *scalars)
    return logits_grad


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output[1:])


def _backward(ctx: Any, losses_grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    return _launch_backward(*ctx.saved_tensors, losses_grad), *[None] * 5


_launch_forward.register_autograd(_backward, setup_context=_setup_context)

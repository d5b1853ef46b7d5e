"""One training step: forward, backward, gradient clipping, AdamW and EMA, without host synchronization."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from htrkit.data.batch import to_device
from htrkit.models.loss import Loss
from htrkit.runtime.context import ExecutionContext
from htrkit.runtime.torch_compat import add_tensors_in_place
from htrkit.training.optimizer import Optimizer

__all__ = ["Loss", "TrainingStep"]  # docs/new-objective.md imports Loss from this module


class TrainingStep:
    """Under torchrun, gradients are summed by one all-reduce per flat buffer, which a CUDA graph can contain."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, context: ExecutionContext) -> None:
        self.model, self.optimizer, self.context = model, optimizer, context
        self._trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer.attach_model(accumulate_in_place=context.device.type == "cuda")

    def __call__(self, batches: Sequence[Any]) -> Tensor:
        """Update the model from one batch per gradient accumulation step, and return the mean loss."""
        loss, term_count = self.accumulate_gradients(batches)
        self.optimizer.step(term_count)
        return loss

    def accumulate_gradients(self, batches: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Return the mean loss, and the divisor that turns the accumulated gradients into those of that mean."""
        sums = torch.zeros(2, device=self.context.device)
        for batch in batches:
            with self.context.autocast():
                loss = self.model(to_device(batch, self.context.device), self.optimizer.warmup)
            self._run_backward(loss.total)
            sums[0] += loss.total.detach()
            sums[1] += loss.terms
        if self.context.distributed.world_size > 1:
            for tensor in (sums, *self.optimizer.gradient_buffers):
                dist.all_reduce(tensor)
        term_count = sums[1].clamp(min=1)
        return sums[0] / term_count, term_count

    def _run_backward(self, loss: Tensor) -> None:
        """On a GPU, accumulate all gradients in one launch. On a CPU, autograd frees each one sooner."""
        if self.context.device.type == "cpu":
            loss.backward()
            return
        parameters = self._trainable_parameters
        pairs = zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True)
        sums, grads = zip(*((parameter.grad, grad) for parameter, grad in pairs if grad is not None), strict=True)
        add_tensors_in_place(sums, grads)

"""AdamW over flat buffers. The model's parameters, gradients, EMA teachers and bf16 copies are views into them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from htrkit.models.linear import MixedPrecisionModule
from htrkit.training.schedule import OptimizerSettings, ScheduleValues
from htrkit_kernels import AdamWBuffers, adamw_step

_ALIGNMENT = 1024  # elements
_TEACHER_PREFIX = "teachers."


class _ParameterGroup(NamedTuple):
    buffers: AdamWBuffers
    weight_decay: float
    lr_multiplier: float


class Optimizer:
    def __init__(
        self,
        model: nn.Module,
        settings: OptimizerSettings,
        dtype: torch.dtype,
        lr_multipliers: Mapping[str, float] | None = None,
    ) -> None:
        """Move `model`'s parameters into flat buffers. Parameter `teachers.X` becomes the EMA of parameter `X`.

        `lr_multipliers` maps a parameter name prefix to a multiple of the learning rate.
        """
        self.settings, self._model = settings, model
        self._parameters = dict(model.named_parameters())
        lr_multipliers = lr_multipliers or {}
        self._validate_names(lr_multipliers)
        names_by_group: dict[tuple[bool, bool, float], list[str]] = {}
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                multiplier = next((value for prefix, value in lr_multipliers.items() if name.startswith(prefix)), 1.0)
                has_decay, has_ema = parameter.ndim > 1, _TEACHER_PREFIX + name in self._parameters
                names_by_group.setdefault((has_decay, has_ema, multiplier), []).append(name)
        self.first_moments: dict[str, Tensor] = {}
        self._second_moments: dict[str, Tensor] = {}
        self._compute_weights: dict[Tensor, Tensor] = {}  # parameter → its copy in `dtype`
        self._groups = [
            _ParameterGroup(
                self._flatten_parameters(names, has_ema, dtype), settings.weight_decay if has_decay else 0.0, multiplier
            )
            for (has_decay, has_ema, multiplier), names in names_by_group.items()
        ]
        self._lr, self._step, self._momentum, self.warmup = (
            self._groups[0].buffers.weights.new_zeros(()) for _ in range(4)
        )
        self.attach_model()
        self.reset_buffers()

    def _validate_names(self, lr_multipliers: Mapping[str, float]) -> None:
        for prefix in lr_multipliers:
            if not any(name.startswith(prefix) for name in self._parameters):
                raise ValueError(f"lr_multipliers: no parameter name starts with {prefix!r}")
        for name in self._parameters:
            if name.removeprefix(_TEACHER_PREFIX) not in self._parameters:
                raise ValueError(f"{name}: the model has no student parameter {name.removeprefix(_TEACHER_PREFIX)}")

    def _flatten_parameters(self, names: list[str], has_ema: bool, dtype: torch.dtype) -> AdamWBuffers:
        parameters = self._parameters
        sizes = [-(-parameters[name].numel() // _ALIGNMENT) * _ALIGNMENT for name in names]

        def allocate_buffer(dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(sum(sizes), dtype=dtype, device=parameters[names[0]].device)

        def split_into_views(buffer: Tensor | None) -> Iterator[tuple[str, Tensor]]:
            for name, chunk in zip(names, () if buffer is None else buffer.split(sizes), strict=False):
                yield name, chunk[: parameters[name].numel()].view_as(parameters[name])

        is_mixed_precision = dtype != torch.float32
        buffers = AdamWBuffers(
            weights=allocate_buffer(),
            grads=allocate_buffer(),
            mean=allocate_buffer(),
            variance=allocate_buffer(),
            weights_copy=allocate_buffer(dtype) if is_mixed_precision else None,
            ema=allocate_buffer() if has_ema else None,
            ema_copy=allocate_buffer(dtype) if has_ema and is_mixed_precision else None,
        )
        for prefix, weights, compute_weights in (
            ("", buffers.weights, buffers.weights_copy),
            (_TEACHER_PREFIX, buffers.ema, buffers.ema_copy),
        ):
            for name, view in split_into_views(weights):
                parameters[prefix + name].data = view.copy_(parameters[prefix + name].detach())
            for name, view in split_into_views(compute_weights):
                self._compute_weights[parameters[prefix + name]] = view
        for name, view in split_into_views(buffers.grads):
            parameters[name].grad = view
        self.first_moments.update(split_into_views(buffers.mean))
        self._second_moments.update(split_into_views(buffers.variance))
        return buffers

    def attach_model(self, accumulate_in_place: bool = False) -> None:
        """Give each mixed-precision module its compute weight.

        With `accumulate_in_place`, those modules add their weight gradient to `weight.grad` and bypass autograd.
        """
        for module in self._find_mixed_precision_modules():
            module.compute_weight = self._compute_weights.get(module.weight)
            module.accumulates_gradient = (
                accumulate_in_place and module.compute_weight is not None and module.weight.requires_grad
            )

    def detach_model(self) -> None:
        """Remove the gradients, and the compute weights, which would become stale."""
        for parameter in self._parameters.values():
            parameter.grad = None
        for module in self._find_mixed_precision_modules():
            module.compute_weight, module.accumulates_gradient = None, False

    def _find_mixed_precision_modules(self) -> list[MixedPrecisionModule]:
        return [module for module in self._model.modules() if isinstance(module, MixedPrecisionModule)]

    @property
    def gradient_buffers(self) -> list[Tensor]:
        return [group.buffers.grads for group in self._groups]

    def set_schedule(self, step: int, values: ScheduleValues) -> None:
        """Write the values for `step` (1-based) to device scalars, which a replayed CUDA graph reads."""
        self._step.fill_(step)
        self._lr.fill_(values.lr)
        self._momentum.fill_(values.momentum)
        self.warmup.fill_(values.warmup)

    def step(self, term_count: Tensor) -> None:
        """Update the weights from the gradients of a sum of `term_count` loss terms, then zero the gradients."""
        # Reduce row by row: one fp32 sum over 10⁸ squares would lose the small ones.
        row_norms = [torch.linalg.vector_norm(grads.view(-1, _ALIGNMENT), dim=1) for grads in self.gradient_buffers]
        divisor = torch.maximum(term_count, torch.cat(row_norms).square().sum().sqrt() / self.settings.clip)
        betas = self.settings.beta1, self.settings.beta2
        for buffers, weight_decay, lr_multiplier in self._groups:
            adamw_step(buffers, self._lr * lr_multiplier, self._step, divisor, self._momentum, betas, weight_decay)

    def state_dict(self) -> dict[str, Tensor]:
        """Return every tensor that training modifies, as views. Call `reset_buffers` after writing to them."""
        sections = {"model": self._model.state_dict(), "mean": self.first_moments, "variance": self._second_moments}
        return {f"{section}/{name}": value for section, tensors in sections.items() for name, value in tensors.items()}

    def reset_buffers(self) -> None:
        """Recompute the compute weights from the parameters, and zero the gradients."""
        for parameter, compute_weight in self._compute_weights.items():
            compute_weight.copy_(parameter.detach())
        for grads in self.gradient_buffers:
            grads.zero_()

"""Muon (Jordan et al., 2024) for the weight matrices, and AdamW for the other parameters."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from htrkit.training.optimizer import Optimizer
from htrkit.training.schedule import OptimizerSettings

_MIN_FAN_IN = 128  # excludes the first convolution and the depthwise ones
_UPDATE_RMS = 0.2  # that of an AdamW update, so that both use one learning rate
# Odd quintic polynomials whose composition maps singular values near 1 (Amsel et al., 2025).
_COEFFICIENTS = (
    (8.2872, -23.5959, 17.3004),
    (4.1071, -2.9478, 0.5448),
    (3.9487, -2.9089, 0.5518),
    (3.3184, -2.4885, 0.51),
)


class MuonOptimizer(Optimizer):
    """AdamW with a learning rate of 0 maintains the matrices' momentum, which `step` orthogonalizes and applies."""

    name_prefix = ""  # of the parameters that are eligible

    def __init__(
        self,
        model: nn.Module,
        settings: OptimizerSettings,
        dtype: torch.dtype,
        lr_multipliers: Mapping[str, float] | None = None,
    ) -> None:
        self._matrices = {
            name: parameter
            for name, parameter in model.named_parameters()
            if name.startswith(self.name_prefix) and parameter[0].numel() >= _MIN_FAN_IN
        }
        super().__init__(model, settings, dtype, {**dict.fromkeys(self._matrices, 0.0), **(lr_multipliers or {})})

    @torch.no_grad()
    def step(self, term_count: Tensor) -> None:
        super().step(term_count)
        for name, parameter in self._matrices.items():
            update = orthogonalize_matrix(self.first_moments[name].flatten(1))
            parameter.mul_(1 - self._lr * self.settings.weight_decay)
            parameter.sub_(update.reshape_as(parameter) * (self._lr * _UPDATE_RMS * max(update.shape) ** 0.5))


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximate U Vᵀ of the singular value decomposition by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for linear, cubic, quintic in _COEFFICIENTS:
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix

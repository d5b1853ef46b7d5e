"""Statistics that detect representation collapse: low feature variance or low effective rank."""

import torch
from torch import Tensor

_MAX_SAMPLED_FRAMES = 8192


def compute_feature_statistics(features: Tensor) -> tuple[float, float]:
    """Return the mean variance and the effective rank of `features` [frames, width].

    The effective rank is the exponential of the entropy of the centered features' singular values, in [1, width].
    """
    sample = features[:: -(-len(features) // _MAX_SAMPLED_FRAMES)].float()
    centered = sample - sample.mean(0)
    covariance = (centered.T @ centered).cpu().double() / len(sample)
    if not covariance.isfinite().all():
        return 0.0, 0.0
    singular_values = torch.linalg.eigvalsh(covariance).clamp(min=0).sqrt()
    entropy = torch.special.entr(singular_values / singular_values.sum().clamp(min=1e-30)).sum()
    return float(covariance.diagonal().mean()), float(entropy.exp())

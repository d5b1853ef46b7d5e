import pytest
import torch

from htrkit.evaluation.feature_statistics import compute_feature_statistics


@pytest.mark.parametrize("rank", [1, 5, 16])
def test_effective_rank_matches_the_subspace_dimension(rank):
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(16, 16)).Q[:rank]
    variance, effective_rank = compute_feature_statistics(7 + 2 * torch.randn(4000, rank) @ basis)
    assert (variance, effective_rank) == pytest.approx((4 * rank / 16, rank), rel=0.06)

"""Blockwise principal component analysis of uint8 samples (lines or strips).

With fewer samples than pixels, the basis is stored in dual form, as the eigenvectors of the Gram matrix, and blocks of
its directions are computed from the samples on demand. The full sample matrix is never converted to floating point.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from htrkit.core.console import track_progress

_BLOCK_SIZE = 4096  # pixels per block; samples per block when accumulating the covariance
_MAX_CHUNK_ELEMENTS = 1 << 24  # samples times pixels
_TRIANGLE_BLOCK_SIZE = 512  # rows per update of the lower triangle
_RANK_TOLERANCE = 2e-6  # relative to the largest eigenvalue; smaller eigenvalues are fp32 rounding error


@dataclass(frozen=True)
class ComponentRange:
    """The components `start:stop` that a reconstruction retains, optionally with the null space of the basis."""

    start: int
    stop: int
    includes_null_space: bool = False


@dataclass(frozen=True)
class Basis:
    """`mean`, `variances` and `vectors` are the tensor names in the basis file."""

    samples: Tensor  # uint8 [samples, pixels]: the data that the basis was fitted on
    mean: Tensor  # [pixels]
    variances: Tensor  # [rank], descending, for pixel values from 0 to 255
    vectors: Tensor  # [rank, min(samples, pixels)]: each direction's weights on the centered samples, or on the pixels

    @property
    def rank(self) -> int:
        return len(self.variances)

    @property
    def is_full_rank(self) -> bool:
        return self.rank == len(self.mean)

    def select_components(self, mode: str, variance_fraction: float) -> ComponentRange:
        """Return the smallest range of leading ("top") or trailing components that explains `variance_fraction`."""
        variances = self.variances if mode == "top" else self.variances.flip(0)
        cumulative_variances = variances.double().cumsum(0)
        threshold = variance_fraction * cumulative_variances[-1]
        component_count = min(self.rank, int((cumulative_variances < threshold).sum()) + 1)
        if mode == "top":
            return ComponentRange(0, component_count)
        return ComponentRange(self.rank - component_count, self.rank, mode == "bot+null" and not self.is_full_rank)

    def compute_directions(self, component_indices: Sequence[int]) -> Tensor:
        """Return the unit directions of `component_indices`, [components, pixels]."""
        vectors = self.vectors[list(component_indices)]
        return torch.cat([vectors @ spanning_vectors for _, spanning_vectors in self._iterate_pixel_blocks()], dim=1)

    def project(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coefficients [samples, rank] and the squared norms of the centered samples [samples]."""
        products = self.mean.new_zeros(len(samples), self.vectors.shape[1])
        squared_norms = self.mean.new_zeros(len(samples))
        chunks = list(_iterate_slices(len(samples), _MAX_CHUNK_ELEMENTS // min(_BLOCK_SIZE, len(self.mean))))
        with track_progress("projection") as update_progress:
            for block, spanning_vectors in self._iterate_pixel_blocks():
                update_progress(block.start / len(self.mean), "")
                for chunk in chunks:
                    centered = _center_block(samples[chunk], self.mean, block)
                    products[chunk].addmm_(centered, spanning_vectors.T)
                    squared_norms[chunk] += centered.square_().sum(1)
        for chunk in chunks:
            products[chunk, : self.rank] = products[chunk] @ self.vectors.T
        return products[:, : self.rank], squared_norms

    def reconstruct(
        self, samples: Tensor, coefficients: Tensor, component_ranges: Sequence[ComponentRange], output: Tensor
    ) -> None:
        """Fill `output`, uint8 [ranges, samples, pixels]. All ranges share one prefix sum over the components."""
        starts = {components.start for components in component_ranges}
        stops = {components.stop for components in component_ranges if not components.includes_null_space}
        boundaries = sorted({0, *starts, *stops})
        # For few samples, materializing the directions costs more than multiplying by both of their factors.
        use_factored_form = len(samples) * len(boundaries) < boundaries[-1]
        with track_progress("reconstructions") as update_progress:
            for block, spanning_vectors in self._iterate_pixel_blocks():
                update_progress(block.start / len(self.mean), "")
                if use_factored_form:
                    factors = [self.vectors, spanning_vectors]
                else:
                    factors = [self.vectors[: boundaries[-1]] @ spanning_vectors]
                for chunk in _iterate_slices(len(samples), _MAX_CHUNK_ELEMENTS // 16 // spanning_vectors.shape[1]):
                    mean, weights = self.mean[block], coefficients[chunk]
                    prefix_sums = {0: mean.new_zeros(len(weights), len(mean))}
                    for start, stop in pairwise(boundaries):
                        term = torch.linalg.multi_dot([weights[:, start:stop], factors[0][start:stop], *factors[1:]])
                        prefix_sums[stop] = term.add_(prefix_sums[start])
                    for index, components in enumerate(component_ranges):
                        if components.includes_null_space:
                            pixels = samples[chunk, block].to(mean)
                        else:
                            pixels = prefix_sums[components.stop] + mean
                        pixels.sub_(prefix_sums[components.start])
                        output[index, chunk, block] = pixels.round_().clamp_(0, 255).byte()

    def _iterate_pixel_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each pixel slice with its columns of the matrix that `vectors` multiplies.

        That matrix is the centered samples in dual form, and the identity otherwise.
        """
        pixel_count = len(self.mean)
        for block in _iterate_slices(pixel_count, _BLOCK_SIZE):
            if len(self.samples) <= pixel_count:
                yield block, _center_block(self.samples, self.mean, block)
            else:
                yield block, torch.eye(pixel_count).to(self.mean)[:, block]


def fit_basis(samples: Tensor, device: torch.device) -> Basis:
    """Fit a basis on `samples`, uint8 [samples, pixels]. It has full rank if there are more samples than pixels."""
    sample_count, pixel_count = samples.shape
    chunks = samples.split(max(1, _MAX_CHUNK_ELEMENTS // pixel_count))
    pixel_sums = sum(chunk.sum(0, dtype=torch.int32).double() for chunk in chunks)
    mean = (pixel_sums / torch.tensor(sample_count)).float().to(device)
    is_dual = sample_count <= pixel_count
    matrix_size, reduction_size = sorted(samples.shape)
    gram_matrix = mean.new_zeros(matrix_size, matrix_size)  # of the samples in dual form, otherwise of the pixels
    with track_progress("pixel PCA") as update_progress:
        for block in _iterate_slices(reduction_size, _BLOCK_SIZE):
            update_progress(block.start / reduction_size, "")
            factor = (
                _center_block(samples, mean, block) if is_dual else _center_block(samples[block], mean, slice(None)).T
            )
            for rows in _iterate_slices(matrix_size, _TRIANGLE_BLOCK_SIZE):  # eigh reads only the lower triangle
                gram_matrix[rows, : rows.stop].addmm_(factor[rows], factor[: rows.stop].T)
    del factor
    eigenvalues, eigenvectors = torch.linalg.eigh(gram_matrix)
    del gram_matrix
    rank = (
        min(sample_count - 1, int((eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]).sum())) if is_dual else matrix_size
    )
    eigenvalues = eigenvalues[matrix_size - rank :].flip(0).clamp(min=0)
    eigenvectors = eigenvectors.T[matrix_size - rank :].flip(0)
    if is_dual:
        eigenvectors.div_(eigenvalues.sqrt()[:, None])
    return Basis(samples, mean, eigenvalues / (sample_count - 1), eigenvectors)


def compute_retained_variance(components: ComponentRange, coefficients: Tensor, squared_norms: Tensor) -> float:
    """Return the fraction of the projected samples' variance that `components` retains, before clipping to uint8."""
    total = float(squared_norms.double().sum())
    columns = slice(components.start) if components.includes_null_space else slice(components.start, components.stop)
    partial_sum = float(torch.linalg.vector_norm(coefficients[:, columns], dim=1).double().square().sum())
    return (total - partial_sum if components.includes_null_space else partial_sum) / total if total else 1.0


def _iterate_slices(length: int, slice_size: int) -> Iterator[slice]:
    return (slice(start, start + slice_size) for start in range(0, length, slice_size))


def _center_block(samples: Tensor, mean: Tensor, block: slice) -> Tensor:
    return samples[:, block].to(mean.device).float().sub_(mean[block])

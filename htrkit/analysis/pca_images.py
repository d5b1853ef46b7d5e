"""Contact sheets of a PCA basis: its directions, and lines reconstructed from its top and bottom components."""

from pathlib import Path

import torch

from htrkit.analysis.pca import Basis
from htrkit.analysis.pca_inputs import LineStrips
from htrkit.analysis.sweep import MODES
from htrkit.imaging.constants import HEIGHT, STRIP_PIXELS, STRIP_WIDTH
from htrkit.imaging.contact_sheet import write_contact_sheet

RECONSTRUCTION_LINE_COUNT = 3

_VARIANCE_FRACTION = 0.8
_COMPONENT_NUMBERS = (1, 2, 3, 4, 10, 30, 100, 300, 1000, 3000, 10_000)  # 1-based
_STRIPS_PER_ROW = 64


def write_eigen_images(path: Path, basis: Basis) -> None:
    """Write all directions of a strip basis, or log-spaced directions of a line basis. Zero maps to gray level 128."""
    is_strip_basis = len(basis.mean) == STRIP_PIXELS
    component_numbers = sorted({min(number, basis.rank) for number in (*_COMPONENT_NUMBERS, basis.rank)})
    component_indices = range(basis.rank) if is_strip_basis else [number - 1 for number in component_numbers]
    directions = basis.compute_directions(component_indices).cpu()
    images = (128 + 127 * directions / directions.abs().amax(1, keepdim=True)).byte().unflatten(1, (-1, HEIGHT))
    if is_strip_basis:
        padded_images = torch.nn.functional.pad(images, (0, 0, 0, 2), value=225).repeat_interleave(2, dim=1)
        rows = [
            (f"components from {_STRIPS_PER_ROW * row_index + 1}", row.reshape(-1, HEIGHT).T.numpy())
            for row_index, row in enumerate(padded_images.split(_STRIPS_PER_ROW))
        ]
    else:
        fractions = (basis.variances / basis.variances.sum()).tolist()
        rows = [
            (f"component {index + 1:,}: {fractions[index]:.3%} of the variance", image.T.numpy())
            for index, image in zip(component_indices, images, strict=True)
        ]
    write_contact_sheet(path, rows)


def write_reconstructions(path: Path, basis: Basis, strips: LineStrips) -> None:
    """Write each line of `strips`, followed by its reconstruction in each of `MODES`."""
    samples = strips.pixels.view(-1, len(basis.mean))
    component_ranges = [basis.select_components(mode, _VARIANCE_FRACTION) for mode in MODES]
    reconstructions = samples.new_empty(len(component_ranges), *samples.shape)
    basis.reconstruct(samples, basis.project(samples)[0], component_ranges, reconstructions)
    captions = ["line", *(f"{mode}, {_VARIANCE_FRACTION:.0%} of the variance" for mode in MODES)]
    rows = [
        (caption, pixels.view(-1, HEIGHT)[start : start + width].T.numpy())
        for start, width in zip(strips.starts * STRIP_WIDTH, strips.lengths * STRIP_WIDTH, strict=True)
        for caption, pixels in zip(captions, (samples, *reconstructions), strict=True)
    ]
    write_contact_sheet(path, rows)

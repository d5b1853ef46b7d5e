"""The return type of every trainable model."""

from typing import NamedTuple

from torch import Tensor


class Loss(NamedTuple):
    """A sum and its number of terms. Dividing last gives the global mean for any partition of the batch."""

    total: Tensor
    terms: Tensor | int

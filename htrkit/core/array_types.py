"""Aliases for the NumPy array types that cross package boundaries."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]

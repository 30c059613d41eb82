"""L2 clipping that holds even after float32 rounding."""

import math

import numpy as np

from fedort.core.arrays import Array

_MARGIN = 1 - 2**-20  # more than float32 can round a product up by


def norm_of(vector: Array) -> float:
    return math.sqrt(np.einsum("i,i->", vector, vector, dtype=np.float64))  # BLAS's would vary with threads


def shrinkage(vector: Array, norm: float) -> np.float32:
    """What to multiply the vector by, so that it is no longer than `norm`."""
    actual = norm_of(vector)
    return np.float32(1 if actual <= norm else _MARGIN * norm / actual)


def clipped(vector: Array, norm: float) -> Array:
    factor = shrinkage(vector, norm)
    return vector if factor == 1 else vector * factor

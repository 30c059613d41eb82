"""L2 clipping that holds even after float32 rounding."""

import math
from collections.abc import Iterable

import numpy as np

from fedort.core.arrays import Array

_MARGIN = 1 - 2**-20  # more than float32 can round a product up by


def norm_of(*vectors: Array) -> float:
    """The norm of these vectors, joined. BLAS's would vary with the number of threads."""
    return math.sqrt(sum(np.einsum("i,i->", vector, vector, dtype=np.float64) for vector in vectors))


def shrinkage(vectors: Iterable[Array], norm: float) -> np.float32:
    """What to multiply the vectors by, so that together they are no longer than `norm`."""
    return shrinkage_from(norm_of(*vectors), norm)


def shrinkage_from(actual: float, norm: float) -> np.float32:
    return np.float32(1 if actual <= norm else _MARGIN * norm / actual)


def clipped(vectors: dict[str, Array], norm: float) -> dict[str, Array]:
    factor = shrinkage(vectors.values(), norm)
    return vectors if factor == 1 else {name: vector * factor for name, vector in vectors.items()}

"""Names for the kinds of array that fedort passes around."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Weights = NDArray[np.float32]  # a whole model, flat, laid out by its manifest


def views(flat: Array, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """A view of each tensor within a vector that holds them one after another."""
    found, at = {}, 0
    for name, shape in shapes.items():
        found[name] = flat[at : (at := at + math.prod(shape))].reshape(shape)
    return found

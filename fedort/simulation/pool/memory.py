"""Places arrays in the memory that is shared with the workers."""

import math
from typing import Any

import msgspec
import numpy as np

from fedort.core.arrays import Array

_ALIGNMENT = 64


class Place(msgspec.Struct, frozen=True, array_like=True):
    """Where an array lies in the shared memory."""

    offset: int
    dtype: str
    shape: tuple[int, ...]

    def within(self, memory: Any) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, self.offset)


class Layout:
    """Reserves aligned places for arrays, before the memory is allocated."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, dtype: str, shape: tuple[int, ...]) -> Place:
        place = Place(self.size, dtype, shape)
        self.size += -(-math.prod(shape) * np.dtype(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT
        return place

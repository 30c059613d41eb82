"""Memory shared with the workers.

It is a file with no name, passed by descriptor, so not even SIGKILL can leave it behind.
"""

import math
import mmap
import os
import tempfile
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

    def allocate(self, descriptor: int) -> mmap.mmap:
        """Grow a file to hold every place, and map it."""
        os.ftruncate(descriptor, self.size + _ALIGNMENT)  # an empty file cannot be mapped
        return mmap.mmap(descriptor, 0)


def anonymous_file() -> int:
    """The descriptor of a new file without a name. Its memory is freed once it is closed and unmapped."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("fedort")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())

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


class SharedMemory:
    """A mapping of the shared file, indexed by place."""

    def __init__(self, descriptor: int) -> None:
        self._map = mmap.mmap(descriptor, 0)

    def __getitem__(self, place: Place) -> Array:
        return place.within(self._map)


class SharedFile:
    """The anonymous file behind the shared memory."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("fedort")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())

    def allocate(self, size: int) -> SharedMemory:
        os.ftruncate(self.descriptor, size + _ALIGNMENT)  # an empty file cannot be mapped
        return SharedMemory(self.descriptor)

    def close(self) -> None:
        """Close the descriptor. The memory is freed when its last array is."""
        os.close(self.descriptor)

"""Files that are mapped into memory, so that large weights stay on disk and processes share them."""

import mmap
import os
from typing import IO
from weakref import WeakValueDictionary

import numpy as np

from fedort.core.arrays import Array
from fedort.core.system import system

LARGE_MODEL = 2**27  # bytes of weights, from which its large tensors are mapped and not copied
LARGE_TENSOR = 2**16

_mappings = WeakValueDictionary[tuple[int, ...], mmap.mmap]()


def mapped(file: IO[bytes]) -> Array:
    """An open file's bytes, read-only. A process maps each file once."""
    status = os.fstat(file.fileno())
    key = status.st_dev, status.st_ino, status.st_size
    if (mapping := _mappings.get(key)) is None:
        mapping = _mappings[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(mapping, np.uint8)


def release() -> None:
    """Give up the pages that have been read. They come back when they are next needed."""
    for mapping in list(_mappings.values()):
        system.drop_pages(mapping)

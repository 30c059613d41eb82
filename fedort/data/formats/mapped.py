"""Arrays that are memory-mapped from .npy and IDX files, so that they may be larger than memory."""

import math
import struct
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data.formats.unpacking import open_unpacked
from fedort.data.lazy import Lazy

PICKLED = "it holds pickled Python objects, not numbers"
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_WINDOW_BYTES = 2**24


def read_npy(path: Path) -> Lazy:
    """Open an .npy file as a lazy array."""
    with open_unpacked(path) as file:
        try:
            major, _ = np.lib.format.read_magic(file)
            header = (
                np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            )
            shape, fortran, dtype = header(file)
        except Exception:  # the header is parsed as Python, which fails in many ways
            raise InputError(f"{path}: not an .npy array, or a damaged one; see numpy.save") from None
        if dtype.hasobject:
            raise InputError(f"{path}: {PICKLED}")
        offset = file.tell()
    return _mapped(path, dtype, shape, offset, "F" if fortran else "C")


def is_idx(start: bytes) -> bool:
    """Whether a file's first bytes are an IDX header."""
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and 0 < start[3] <= 8


def read_idx(path: Path) -> Lazy:
    """Open an IDX file, MNIST's format, as a lazy array. Its type, sizes and values are big-endian."""
    with open_unpacked(path) as file:
        start = file.read(4)
        if not is_idx(start) or len(sizes := file.read(4 * start[3])) < 4 * start[3]:
            raise InputError(f"{path}: not an IDX file, or a damaged one")
    shape = struct.unpack(f">{start[3]}I", sizes)
    return _mapped(path, np.dtype(_IDX_TYPES[start[2]]), shape, 4 + len(sizes), "C")


def _mapped(
    path: Path, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int, order: Literal["C", "F"]
) -> Lazy:
    size = math.prod(shape) * dtype.itemsize
    if not shape or min(size, *shape) <= 0:
        raise InputError(f"{path}: the array has no examples: its shape is {shape}")
    with open_unpacked(path) as file:
        if (held := file.seek(0, 2) - offset) < size:
            raise InputError(f"{path}: the file is cut short: it has {held:,} of its {size:,} bytes")
        if file.tell() != path.stat().st_size:  # gzipped, so there is nothing to map
            file.seek(offset)
            return Lazy(
                shape[0], np.frombuffer(file.read(size), dtype).reshape(shape, order=order).__getitem__
            )

    def fetch(rows: Array) -> Array:
        # Mapped afresh for a few rows at a time: no file stays open, and no pages stay resident.
        values = np.empty((len(rows), *shape[1:]), dtype)
        scattered = len(rows) > 1 and np.ptp(rows) >= 2 * len(rows)
        step = 8 if scattered and size > _WINDOW_BYTES else max(1, len(rows))
        try:
            with path.open("rb") as file:
                for at in range(0, len(rows), step):
                    values[at : at + step] = np.memmap(file, dtype, "r", offset, shape, order)[
                        rows[at : at + step]
                    ]
        except (OSError, ValueError):
            raise InputError(f"{path}: the file was changed or removed while it was in use") from None
        return values

    return Lazy(shape[0], fetch)

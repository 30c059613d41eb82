"""Float tensors that stay on their device, as ORT's values."""

from typing import Any

import numpy as np

from fedort.core.arrays import Array
from fedort.engine.runtime import load_cuda_libraries, ort

Tensor = Any  # an OrtValue


def place(values: Array, gpu: int | None) -> Tensor:
    """A tensor with these values. On the CPU it shares the array's memory, and on a GPU it is a copy."""
    if gpu is not None:
        load_cuda_libraries()
    device = ("cpu", 0) if gpu is None else ("cuda", gpu)
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(values, np.float32, order="C"), *device)


def zeros(shape: tuple[int, ...], gpu: int | None) -> Tensor:
    return place(np.zeros(shape, np.float32), gpu)


def read(tensor: Tensor) -> Array:
    """A copy of the tensor's values."""
    return np.array(tensor.numpy())


def write(tensor: Tensor, values: Array) -> None:
    tensor.update_inplace(np.ascontiguousarray(values, np.float32))

"""Float tensors that stay on their device, as ORT's values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedort.core.arrays import Array, views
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


class Bank:
    """Tensors that are written and read as one flat vector. On the CPU, they lie in one."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], gpu: int | None, values: Array | None = None
    ) -> None:
        """On the CPU, the tensors share the memory of any `values`."""
        self._shapes, self._gpu = shapes, gpu
        size = sum(map(math.prod, shapes.values()))
        flat = np.zeros(size, np.float32) if values is None else np.ascontiguousarray(values, np.float32)
        self.tensors = {name: place(part, gpu) for name, part in views(flat, shapes).items()}
        self._flat = flat if gpu is None else None

    def shares(self, values: Array) -> bool:
        """Whether the tensors are these very values."""
        return self._flat is not None and self._flat.__array_interface__ == values.__array_interface__

    def write(self, values: Array | float) -> None:
        if self._flat is not None:
            self._flat[...] = values
            return
        parts = views(values, self._shapes) if isinstance(values, np.ndarray) else {}
        for name, tensor in self.tensors.items():
            write(tensor, np.broadcast_to(parts.get(name, values), self._shapes[name]))

    def read(self) -> Array:
        if self._flat is not None:
            return self._flat.copy()
        return np.concatenate([np.empty(0, np.float32), *(t.numpy().ravel() for t in self.tensors.values())])

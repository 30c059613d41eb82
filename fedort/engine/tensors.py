"""Float tensors that stay on their device, as ORT's values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedort.core.arrays import Array, views
from fedort.engine.gpu.device import Gpu
from fedort.engine.gpu.transfers import FlatCopies
from fedort.engine.runtime import in_turn, ort

Tensor = Any  # an OrtValue


@in_turn
def place(values: Array, gpu: Gpu | None) -> Tensor:
    """A tensor with these values. On the CPU it shares the array's memory, and on a GPU it is a copy."""
    device = gpu.for_tensors() if gpu else ()
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(values, np.float32, order="C"), *device)


@in_turn
def empty(shape: tuple[int, ...], gpu: Gpu | None) -> Tensor:
    """A tensor that must be written before it is read."""
    if not gpu:
        return place(np.zeros(shape, np.float32), None)
    return ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, *gpu.for_tensors())


@in_turn
def read(tensor: Tensor) -> Array:
    """A copy of the tensor's values."""
    return np.array(tensor.numpy())


@in_turn
def write(tensor: Tensor, values: Array) -> None:
    tensor.update_inplace(np.ascontiguousarray(values, np.float32))


class Bank:
    """Tensors that are written and read as one flat vector. On the CPU, they lie in one."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], gpu: Gpu | None, values: Array | None = None
    ) -> None:
        """They start with any `values`, whose memory they share on the CPU, or else with zeros."""
        self._copies: FlatCopies | None = None
        if gpu:
            self.tensors = {name: empty(shape, gpu) for name, shape in shapes.items()}
            self._copies = FlatCopies(self.tensors, gpu)
            self.write(0.0 if values is None else values)
            return
        size = sum(map(math.prod, shapes.values()))
        self._flat = (
            np.zeros(size, np.float32) if values is None else np.ascontiguousarray(values, np.float32)
        )
        self.tensors = {name: place(part, None) for name, part in views(self._flat, shapes).items()}

    def shares(self, values: Array) -> bool:
        """Whether the tensors are these very values."""
        return not self._copies and self._flat.__array_interface__ == values.__array_interface__

    def write(self, values: Array | float) -> None:
        if self._copies:
            self._copies.write(values)
        else:
            self._flat[...] = values

    def read(self) -> Array:
        return self._copies.read() if self._copies else self._flat.copy()

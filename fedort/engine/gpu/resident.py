"""Keeps examples on the GPU from round to round, so that a step sends only its rows' numbers."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from onnx import TensorProto

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.engine import tensors
from fedort.engine.gpu.device import Gpu
from fedort.engine.gpu.transfers import LARGEST_BUFFER, gpu_session
from fedort.engine.runtime import in_turn
from fedort.graph.builder import op
from fedort.graph.proto import ProtoGraph

LIMIT = "FEDORT_GPU_DATA_MB"  # for each process's training data, and again for what it evaluates on
_SHARE = 16  # of the GPU's memory, by default: with four workers and a test set, well under a half in all


@dataclass(frozen=True)
class Rows:
    """Some rows of an array that also lies on a GPU. It is indexed like an array, and converts to one."""

    host: Array
    tensor: tensors.Tensor
    gpu: Gpu
    numbers: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Array | slice) -> "Rows":
        return replace(self, numbers=self.numbers[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.host[self.numbers], dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.host.shape[1:]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.host.itemsize

    @in_turn
    def gathered(self) -> tensors.Tensor:
        """The rows, as a tensor on the GPU."""
        binding = (session := gpu_session(self.gpu, _gather, self.host.ndim)).io_binding()
        binding.bind_ortvalue_input("all", self.tensor)
        binding.bind_cpu_input("numbers", np.ascontiguousarray(self.numbers))
        binding.bind_output("rows", *self.gpu.for_tensors())
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0]


def fed(values: Array | Rows) -> Any:
    """One of a batch's arrays, as a session's `run` takes it."""
    return values.gathered() if isinstance(values, Rows) else values


class ResidentData:
    """The float inputs that lie on a GPU, known by their content. Once it is full, it takes no more."""

    def __init__(self, gpu: Gpu, signature: Signature) -> None:
        self._gpu, self._held = gpu, dict[tuple[tuple[int, ...], int], tensors.Tensor]()
        # Labels and tokens are small, and some of the nodes that read them run on the CPU.
        self._names = {field.name for field in signature if field.dtype == "float32" and not field.target}
        memory = gpu.adapter.memory
        self._largest = memory or LARGEST_BUFFER
        if (limit := os.environ.get(LIMIT)) and not limit.isdecimal():
            raise InputError(f"{LIMIT} is {limit!r}; give a whole number of megabytes, or 0")
        self._room = int(limit) * 10**6 if limit else memory // _SHARE or 2 * LARGEST_BUFFER

    def __call__(self, data: Dataset) -> Dataset:
        """The same data, with `Rows` in place of the arrays that fit."""
        if data.schema.tokenizer:  # each batch of text is trimmed on the host
            return data
        held: dict[str, Any] = {
            name: self._rows(data.arrays[name]) for name in self._names & data.arrays.keys()
        }
        return replace(data, arrays={**data.arrays, **held})

    def _rows(self, array: Array) -> Rows | Array:
        if not 0 < array.nbytes <= self._largest or (array.nbytes > self._room and not self._held):
            return array
        key = array.shape, xxhash.xxh3_128_intdigest(np.ascontiguousarray(array).data)
        if key not in self._held and array.nbytes <= self._room:
            self._held[key], self._room = tensors.place(array, self._gpu), self._room - array.nbytes
        if key not in self._held:
            return array
        return Rows(array, self._held[key], self._gpu, np.arange(len(array), dtype=np.int32))


def _gather(target: ProtoGraph, rank: int) -> None:
    numbers = target.add_input((None,), "numbers", TensorProto.INT32)
    target.name_output(op.Gather(target.add_input((None,) * rank, "all"), numbers), "rows")

"""Moves many tensors to or from a GPU as one flat vector, which a graph there cuts up or joins."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from fedort.core.arrays import Array
from fedort.engine.gpu.device import Gpu
from fedort.engine.gpu.opset import use_oldest_opset
from fedort.engine.runtime import VERSION, in_turn, ort, session_options
from fedort.graph.builder import building_into, op
from fedort.graph.proto import ProtoGraph, empty_model

LARGEST_BUFFER = 2**27  # in bytes: what every WebGPU adapter can bind. A longer vector goes in such runs

Shapes = tuple[tuple[int, ...], ...]
_FLAT = "flat"


class FlatCopies:
    """Writes and reads these tensors, in their order."""

    def __init__(self, tensors: Mapping[str, Any], gpu: Gpu) -> None:
        self._gpu, self._runs, self._size = gpu, list[tuple[slice, list[Any]]](), 0
        for run in _runs([tensor for tensor in tensors.values() if math.prod(tensor.shape())]):
            start, self._size = self._size, self._size + sum(math.prod(tensor.shape()) for tensor in run)
            self._runs.append((slice(start, self._size), run))
        self._options = ort.RunOptions()
        if len(self._runs) > 1 and gpu.api.has_arena:  # together, they would keep several copies of the model
            self._options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{gpu.number}")

    @in_turn
    def write(self, values: Array | float) -> None:
        """Give them a flat vector's values, or all the same number, which alone is then sent."""
        flat = np.ascontiguousarray(values, np.float32)
        for span, run in self._runs:
            session = gpu_session(self._gpu, _cut if np.ndim(values) else _fill, _shapes(run))
            binding = session.io_binding()
            binding.bind_cpu_input(_FLAT, flat[span] if np.ndim(values) else flat)
            for number, tensor in enumerate(run):
                binding.bind_ortvalue_output(str(number), tensor)
            binding.synchronize_inputs()
            session.run_with_iobinding(binding, self._options)

    @in_turn
    def read(self) -> Array:
        if VERSION < (1, 32):  # whose Concat first sends the GPU eight bytes for each value
            return np.concatenate(
                [np.empty(0, np.float32), *(t.numpy().ravel() for _, run in self._runs for t in run)]
            )
        flat = np.empty(self._size, np.float32)
        for span, run in self._runs:
            session = gpu_session(self._gpu, _join, _shapes(run))
            binding = session.io_binding()
            for number, tensor in enumerate(run):
                binding.bind_ortvalue_input(str(number), tensor)
            binding.bind_ortvalue_output(_FLAT, ort.OrtValue.ortvalue_from_numpy(flat[span]))
            session.run_with_iobinding(binding, self._options)
        return flat


@lru_cache(maxsize=64)
def gpu_session(gpu: Gpu, build: Callable[..., None], *arguments: Any) -> Any:
    """A session of the graph that `build` makes. A model's vectors have the same shapes, and so share one."""
    with building_into(target := ProtoGraph((model := empty_model()).graph, "fedort/")):
        build(target, *arguments)
    use_oldest_opset(model)
    return gpu.open_session(model.SerializeToString(), session_options(1))


def _runs(tensors: list[Any]) -> Iterator[list[Any]]:
    run, size = list[Any](), 0
    for tensor in tensors:
        if (size := size + 4 * math.prod(tensor.shape())) > LARGEST_BUFFER and run:
            yield run
            run, size = [], 4 * math.prod(tensor.shape())
        run.append(tensor)
    yield from [run] * bool(run)


def _shapes(run: list[Any]) -> Shapes:
    return tuple(tuple(tensor.shape()) for tensor in run)


def _cut(target: ProtoGraph, shapes: Shapes) -> None:
    flat, end = target.add_input((None,), _FLAT), 0
    for number, shape in enumerate(shapes):
        start, end = end, end + math.prod(shape)
        target.name_output(op.Reshape(op.Slice(flat, [start], [end]), shape), str(number))


def _fill(target: ProtoGraph, shapes: Shapes) -> None:
    value = op.Reshape(target.add_input((1,), _FLAT), ())
    for number, shape in enumerate(shapes):
        target.name_output(op.Expand(value, shape), str(number))


def _join(target: ProtoGraph, shapes: Shapes) -> None:
    parts = [op.Reshape(target.add_input(shape, str(number)), [-1]) for number, shape in enumerate(shapes)]
    target.name_output(op.Concat(*parts, axis=0), _FLAT)

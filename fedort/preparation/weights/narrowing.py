"""Stores frozen weights in 16 or 8 bits. The graphs widen them again, so all arithmetic stays in float32."""

from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.graph.builder import Value, op
from fedort.graph.nodes import FLOAT, attribute, building
from fedort.graph.structure import add_initializer, prune, replace
from fedort.preparation.refusal import Refusal
from fedort.store.bundle import SCALES

_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_LARGEST_FLOAT16 = 65504


class Narrower:
    """Narrows the initializers of these `names`, each once for all the graphs that have it.

    With `just_in_time`, a weight is widened for each of its uses and not before, so it never stays wide.
    """

    def __init__(self, kind: str, names: Collection[str], just_in_time: bool) -> None:
        self.names, self._kind, self._just_in_time = names, kind, just_in_time
        self._done: dict[str, tuple[ir.TensorProtocol, Array | None]] = {}

    def store(self, value: Value) -> Value | None:
        """Narrow an initializer, and return a new one with the scale of each row, if it needs those."""
        if (name := value.name) not in self._done:
            array, scales = self._narrowed(np.asarray(value.const_value.numpy(), np.float32), name)
            self._done[name] = ir.tensor(array, name=name), scales
        value.const_value, scales = self._done[name]
        value.type = ir.TensorType(value.const_value.dtype)
        return None if scales is None else add_initializer(value.graph, name + SCALES, scales)

    def apply(self, graph: ir.Graph) -> None:
        for value in [value for name, value in graph.initializers.items() if name in self.names]:
            uses, scales, shape = value.uses(), self.store(value), list(value.shape or ())
            with building(graph):
                for node, at in uses:
                    is_outer = node.graph is graph
                    if is_outer and (node.op_type, at, attribute(node, "axis", 0)) == ("Gather", 0, 0):
                        rows = (x and op.Gather(x, node.inputs[1]) for x in (value, scales))
                        replace(node.outputs[0], _widened(*rows))
                        continue
                    others = [x for x in node.inputs if x and x.producer()] * (
                        is_outer and self._just_in_time
                    )
                    # Depending on the other operand keeps ORT from widening it early, or only once.
                    late = op.Reshape(value, op.Size(others[0]) * 0 + shape) if others else value
                    node.replace_input_with(at, _widened(late, scales))
        prune(graph)

    def _narrowed(self, array: Array, name: str) -> tuple[Array, Array | None]:
        if self._kind == "int8":
            largest = np.abs(array).max(tuple(range(1, array.ndim)), keepdims=True)
            scales = np.where(largest > 0, largest / 127, 1).astype(np.float32)
            return np.rint(array / scales).astype(np.int8), scales
        if np.abs(array).max() > _LARGEST_FLOAT16 and self._kind == "float16":
            raise Refusal(f'model.frozen_dtype: {name} has values too large for {self._kind}; use "bfloat16"')
        return array.astype(_TYPES[self._kind]), None


def _widened(narrow: Value, scales: Value | None) -> Value:
    wide = op.Cast(narrow, to=FLOAT)
    return wide if scales is None else wide * scales

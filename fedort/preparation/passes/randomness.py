"""Dropout and noise, as functions of a key that the trainer feeds in.

ORT's own generators are global or cannot be reseeded, so a client's noise would depend on who had used the
process before it. Hashing each element's position with the key gives the same noise wherever it runs.
"""

import itertools
import math

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import FLOAT, INT32, attribute, inputs_of
from fedort.graph.rewrite import Rewrite
from fedort.preparation.passes.modes import TRAINS
from fedort.preparation.refusal import READ_BEFORE, refuse
from fedort.preparation.tracing.shapes import as_float, counting, join, shape_of
from fedort.preparation.tracing.trace import RANDOM, Trace, assume, known
from fedort.store.bundle import RANDOM_KEY

_GOLDEN = 0x9E3779B9
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # with shifts of 16, 15 and 16: Chris Wellons's lowbias32 hash


class SeededRandomness:
    """The graph's source of randomness. Each use of it is an independent stream."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._key: Value = None
        self._streams = itertools.count(1)
        self.seed_operators = Rewrite("noise drawn from the run's seed", RANDOM, self._operator, nested=True)
        self.switch_on_dropout = Rewrite(
            "Dropout drawn from the run's seed", {"Dropout"}, self._dropout, nested=True
        )

    def _operator(self, node: ir.Node) -> Value:
        if node.graph is not self._graph:
            raise refuse(
                node,
                "it cannot be seeded inside a loop or a branch. "
                f"Export the model with its result as an input, or {READ_BEFORE}",
            )
        if node.op_type == "Multinomial":
            return self._classes(node)
        shape = shape_of(node.inputs[0]) if node.inputs else attribute(node, "shape")
        if node.op_type == "Bernoulli":
            return op.Cast(op.Less(self._uniform(shape), node.inputs[0]), to=attribute(node, "dtype", FLOAT))
        if "Uniform" in node.op_type:
            low, high = attribute(node, "low", 0.0), attribute(node, "high", 1.0)
            return self._uniform(shape) * (high - low) + low
        # Box and Muller's transform
        normal = op.Sqrt(-2.0 * op.Log(self._uniform(shape))) * op.Cos(self._uniform(shape) * math.tau)
        return normal * attribute(node, "scale", 1.0) + attribute(node, "mean", 0.0)

    def _classes(self, node: ir.Node) -> Value:
        """A Multinomial's draws. The largest of the scores plus Gumbel noise is a draw from their softmax."""
        scores, draws = node.inputs[0], attribute(node, "sample_size", 1)
        uniform = self._uniform(join([draws], shape_of(scores)))
        drawn = op.ArgMax(scores - op.Log(op.Neg(op.Log(uniform))), axis=2, keepdims=0)
        return op.Cast(op.Transpose(drawn), to=attribute(node, "dtype", INT32))

    def _dropout(self, node: ir.Node) -> list[Value] | None:
        x, ratio = inputs_of(node, 2)
        if not node.meta.get(TRAINS):
            return None
        if node.graph is not self._graph:
            raise refuse(
                node,
                "Dropout cannot train inside a loop or a branch. "
                f"Export the model with it switched off there, or {READ_BEFORE}",
            )
        if (share := np.float32(0.5) if ratio is None else known(ratio)) is None:
            raise refuse(
                node,
                "its ratio is computed from the data, and must be a constant to train. "
                f"Pin the input that it comes from with model.inputs, or {READ_BEFORE}",
            )
        if not share.item():
            return None
        kept = op.Greater(self._bits(shape_of(x)), np.int32(round(share.item() * (2**32 - 1)) - 2**31))
        return [x * (as_float(kept) * (1 / (1 - share.item()) if share.item() < 1 else 0.0)), kept]

    def _uniform(self, shape: Value) -> Value:
        """Uniform draws, strictly between 0 and 1."""
        top_bits = op.BitShift(
            op.Cast(self._bits(shape), to=ir.DataType.UINT32), np.uint32(9), direction="RIGHT"
        )
        return (as_float(top_bits) + 0.5) * 2.0**-23

    def _bits(self, shape: Value) -> Value:
        """Random int32 values. Multiplication wraps around."""
        if self._key is None:
            self._key = ir.val(RANDOM_KEY, INT32, [2])
            assume(self._key, Trace([np.zeros(2, np.int32)], from_data=True))
            self._graph.inputs.append(self._key)
        positions = op.Cast(counting(op.ReduceProd(shape)), to=INT32)
        bits = positions * _word(_GOLDEN) + op.Gather(self._key, 0)
        bits = _fold(bits, 16) * _word(_MULTIPLIERS[0])
        bits = bits + (op.Gather(self._key, 1) + _word(next(self._streams) * _GOLDEN))
        bits = _fold(bits, 15) * _word(_MULTIPLIERS[1])
        return op.Reshape(_fold(bits, 16) * _word(_MULTIPLIERS[0]), shape)


def _word(number: int) -> np.int32:
    return np.uint32(number % 2**32).view(np.int32)


def _fold(bits: Value, shift: int) -> Value:
    high = op.BitShift(op.Cast(bits, to=ir.DataType.UINT32), np.uint32(shift), direction="RIGHT")
    return op.BitwiseXor(bits, op.Cast(high, to=INT32))

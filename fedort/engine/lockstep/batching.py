"""Rewrites a graph's nodes to run for several clients at once, as JAX's vmap does.

A value that differs between clients gains a first axis. Axes are counted from the end, so they stay the same.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from fedort.graph.builder import KERNELS, Operand, Value, make_outputs, op
from fedort.graph.proto import attributes_of


class Unsupported(Exception):
    """A graph cannot be run for several clients, or examples, at once. The message says why."""


@dataclass(frozen=True)
class Batched:
    """A value of the cohort's graph, with the rank that it has in one client's."""

    value: Value
    rank: int
    per_client: bool = True


@dataclass(frozen=True)
class Site:
    """A node to rewrite, with what stands for its inputs."""

    node: onnx.NodeProto
    inputs: Sequence[Any]  # None for one that is absent
    rank: int  # of its first output
    clients: Value  # their number, as a vector of one element
    constants: Mapping[str, onnx.TensorProto]

    @property
    def x(self) -> Batched:
        first: Batched = self.inputs[0]
        return first

    @property
    def attributes(self) -> dict[str, Any]:
        return attributes_of(self.node)

    def __call__(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def given(self, at: int) -> bool:
        return at < len(self.inputs) and self.inputs[at] is not None

    def shared(self, at: int) -> Value:
        """An input that sets sizes, and so must be the same for all clients."""
        if self.given(at) and self.inputs[at].per_client:
            raise Unsupported(f"the sizes in {self.node.op_type} depend on the data")
        return self.inputs[at].value if self.given(at) else None

    def axes(self, at: int, rank: int) -> Operand:
        """An input that lists axes, counted from the end."""
        if not self.given(at):
            return None
        if (constant := self.constants.get(self.node.input[at])) is None:
            return op.Sub(op.Mod(op.Cast(self.shared(at), to=onnx.TensorProto.INT64), rank), rank)
        return [int(axis) % rank - rank for axis in numpy_helper.to_array(constant).flat]

    def axis(self, default: int) -> int:
        return int(self("axis", default)) % self.x.rank - self.x.rank

    def spread(self, x: Batched) -> Value:
        """The value with a first axis, even if all clients have the same."""
        if x.per_client:
            return x.value
        return op.Expand(op.Unsqueeze(x.value, [0]), op.Concat(self.clients, [1] * x.rank, axis=0))

    def again(self, *inputs: Operand, **changes: Any) -> Sequence[Value]:
        """The same operator on other inputs."""
        return make_outputs(self.node.op_type, inputs, len(self.node.output), **self.attributes | changes)


def aligned(x: Batched, rank: int) -> Value:
    """The value, ready to broadcast against others of this rank."""
    return op.Unsqueeze(x.value, range(1, 1 + rank - x.rank)) if x.per_client and x.rank < rank else x.value


def transposed(x: Batched, order: Sequence[int] | None = None) -> Batched:
    order = range(x.rank)[::-1] if order is None else order
    whole = [0, *(axis + 1 for axis in order)] if x.per_client else list(order)
    return Batched(op.Transpose(x.value, perm=whole), x.rank, x.per_client)


def _elementwise(s: Site) -> Sequence[Value]:
    return s.again(*(x and aligned(x, s.rank) for x in s.inputs))


def _matmul(s: Site) -> Sequence[Value]:
    if min(x.rank for x in s.inputs) < 2:
        raise Unsupported("MatMul has a vector")
    return _elementwise(s)


def gemm_with(s: Site, product: Value) -> Sequence[Value]:
    """What a Gemm does once it has its product."""
    y = product if s("alpha", 1) == 1 else op.Mul(product, s("alpha"))
    if not s.given(2):
        return [y]
    bias = aligned(s.inputs[2], 2)
    return [op.Add(y, bias if s("beta", 1) == 1 else op.Mul(bias, s("beta")))]


def _gemm(s: Site) -> Sequence[Value]:
    a, b = (transposed(x) if s(flag) else x for x, flag in zip(s.inputs, ("transA", "transB"), strict=False))
    return gemm_with(s, op.MatMul(a.value, b.value))


def _reduce(s: Site) -> Sequence[Value]:
    axes = s.axes(1, s.x.rank) or ([] if s("noop_with_empty_axes") else list(range(-s.x.rank, 0)))
    return s.again(s.x.value, axes) if axes else s.again(op.Unsqueeze(s.x.value, [-1]), [-1], keepdims=0)


def _along_axis(default: int) -> Callable[[Site], Sequence[Value]]:
    return lambda s: s.again(s.x.value, *map(s.shared, range(1, len(s.inputs))), axis=s.axis(default))


def _side_by_side(s: Site) -> Sequence[Value]:
    return s.again(*map(s.spread, s.inputs), axis=s.axis(0))


def _reshape(s: Site) -> Sequence[Value]:
    return s.again(s.x.value, op.Concat(s.clients, s.shared(1), axis=0))


def _flatten(s: Site) -> Sequence[Value]:
    axis = s("axis", 1) + s.x.rank * (s("axis", 1) < 0)
    rows = op.ReduceProd(op.Concat([1], op.Shape(s.x.value, start=1, end=1 + axis), axis=0))
    return [op.Reshape(s.x.value, op.Concat(s.clients, rows, [-1], axis=0))]


def _squeeze(s: Site) -> Sequence[Value]:
    if not (axes := s.axes(1, max(s.rank, s.x.rank))):
        raise Unsupported("Squeeze names no axes")
    return s.again(s.x.value, axes)


def _slice(s: Site) -> Sequence[Value]:
    starts = s.shared(1)
    axes = s.axes(3, s.x.rank) or op.Range(1, op.Add(op.Size(starts), 1), 1)
    return s.again(s.x.value, starts, s.shared(2), axes, s.shared(4))


def _pad(s: Site) -> Sequence[Value]:
    if s.given(3):
        raise Unsupported("Pad names its axes")
    pads = op.Reshape(op.Pad(op.Reshape(s.shared(1), [2, -1]), [0, 1, 0, 0]), [-1])
    return s.again(s.x.value, pads, s.shared(2))


def _gather(s: Site) -> Sequence[Value]:
    table, indices = s.inputs
    if not indices.per_client:
        return s.again(table.value, indices.value, axis=s.axis(0))
    if s.axis(0) != -table.rank:
        raise Unsupported("Gather picks by the data along a later axis")
    if not table.per_client:
        return s.again(table.value, indices.value, axis=0)
    places = op.Unsqueeze(op.Cast(indices.value, to=onnx.TensorProto.INT64), [-1])
    return [op.GatherND(table.value, places, batch_dims=1)]


def _layer_norm(s: Site) -> Sequence[Value]:
    x, axis = s.x, s.axis(-1)
    ones = op.Expand(1.0, op.Shape(x.value, start=axis))
    unit, *statistics = s.again(s.spread(x), ones, axis=axis)
    y = op.Mul(unit, aligned(s.inputs[1], x.rank))
    return [op.Add(y, aligned(s.inputs[2], x.rank)) if s.given(2) else y, *statistics]


def _batch_norm(s: Site) -> Sequence[Value]:
    pixels = s.rank - 2
    scale, bias, mean, variance = (
        aligned(
            Batched(op.Unsqueeze(v.value, range(-pixels, 0)), 1 + pixels, v.per_client) if pixels else v,
            s.rank,
        )
        for v in s.inputs[1:]
    )
    factor = op.Div(scale, op.Sqrt(op.Add(variance, s("epsilon", 1e-5))))
    return [op.Add(op.Mul(op.Sub(s.x.value, mean), factor), bias)]


def _scaler(s: Site) -> Sequence[Value]:
    offset, scale = (np.float32(s(name)) for name in ("offset", "scale"))
    return [op.Mul(op.Sub(op.Cast(s.x.value, to=onnx.TensorProto.FLOAT), offset), scale)]


def _shape(s: Site) -> Sequence[Value]:
    axes = range(s.x.rank)[s("start", 0) : s("end")]
    return [op.Shape(s.x.value, start=1 + axes.start, end=1 + axes.stop)]


_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseOr BitwiseXor Cast CastLike Ceil
    Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh
    ThresholdedRelu Trilu Where Xor
"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

SAME_FOR_ALL = {"Shape", "Size"}  # their results, whatever their inputs
# By an operator's domain, which is usually empty, and its type.
RULES: dict[str, Callable[[Site], Sequence[Value]]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys((f"Reduce{kind}" for kind in _REDUCTIONS.split()), _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopK"), _along_axis(-1)),
    **dict.fromkeys(("ArgMax", "ArgMin", "Split"), _along_axis(0)),
    **dict.fromkeys(("Concat", "GatherElements", "ScatterElements"), _side_by_side),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _squeeze),
    "BatchNormalization": _batch_norm,
    "CumSum": lambda s: s.again(s.x.value, op.Squeeze(s.axes(1, s.x.rank))),
    "Expand": lambda s: s.again(aligned(s.x, s.rank), s.shared(1)),
    "Flatten": _flatten,
    KERNELS + "PointwiseGradient": lambda s: make_outputs(
        s.node.op_type, [*map(s.spread, s.inputs)], 1, KERNELS, **s.attributes
    ),
    "Gather": _gather,
    "GatherND": lambda s: s.again(*map(s.spread, s.inputs), batch_dims=1 + s("batch_dims", 0)),
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "MatMul": _matmul,
    "Pad": _pad,
    "Reshape": _reshape,
    "ai.onnx.mlScaler": _scaler,
    "Shape": _shape,
    "Size": lambda s: [op.Div(op.Size(s.x.value), op.Squeeze(s.clients))],
    "Slice": _slice,
    "Transpose": lambda s: [transposed(s.x, s("perm")).value],
}

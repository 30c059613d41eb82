"""Keeps the channels last from one native layer to the next, so that nothing is transposed in between.

A rewritten node ends in a Transpose back to ONNX's order. The next one reads what went into that Transpose.
"""

from collections.abc import Callable

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, attributes
from fedort.graph.structure import literal
from fedort.preparation.tracing.trace import rank, seen_sizes

_MOVED = "has the channels last"

ELEMENTWISE = {
    "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu",
    "Max", "Min", "Mish", "Mul", "Neg", "Pow", "PRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Sub", "Sum",
    "Tanh",
}  # fmt: skip


def _to_last(axes: int) -> list[int]:
    return [0, *range(2, axes), 1]


def _to_first(axes: int) -> list[int]:
    return [0, axes - 1, *range(1, axes - 1)]


def channels_first(y: Value, axes: int) -> Value:
    (moved := op.Transpose(y, perm=_to_first(axes))).meta[_MOVED] = True
    return moved


def channels_last(x: Value) -> Value:
    source = x.producer()
    if source and source.op_type == "Transpose" and attribute(source, "perm") == _to_first(rank(x)):
        return source.inputs[0]
    return op.Transpose(x, perm=_to_last(rank(x)))


def is_moved(x: Value | None) -> bool:
    """Whether it comes from a native layer, and so exists with the channels last."""
    return x is not None and _MOVED in x.meta


def elementwise(node: ir.Node) -> Value | None:
    axes = rank(node.outputs[0])
    if not any(is_moved(x) and rank(x) == axes for x in node.inputs):
        return None

    def moved(x: Value | None) -> Value | None:
        if x is None or not rank(x):
            return x
        return channels_last(op.Unsqueeze(x, range(axes - rank(x))) if rank(x) < axes else x)

    return channels_first(op(node.op_type, *map(moved, node.inputs), **attributes(node)), axes)


def _transpose(node: ir.Node, x: Value, axes: int) -> Value | None:
    return channels_last(x) if attribute(node, "perm") == _to_last(axes) else None


def _shape(node: ir.Node, x: Value, axes: int) -> Value:
    wanted = _to_first(axes)[attribute(node, "start", 0) : attribute(node, "end")]
    return op.Gather(op.Shape(channels_last(x)), wanted)


def _concat(node: ir.Node, x: Value, axes: int) -> Value:
    axis = _to_first(axes)[attribute(node, "axis")]
    return channels_first(op.Concat(*map(channels_last, node.inputs), axis=axis), axes)


def _pad(node: ir.Node, x: Value, axes: int) -> Value | None:
    if (pads := literal(node.inputs[1])) is None or any(node.inputs[3:]):
        return None
    moved = pads.reshape(2, -1)[:, _to_last(axes)].ravel()
    return channels_first(op.Pad(channels_last(x), moved, *node.inputs[2:3], **attributes(node)), axes)


def _mean(node: ir.Node, x: Value, axes: int) -> Value | None:
    """The mean over all pixels."""
    if node.op_type == "ReduceMean":
        over = literal(node.inputs[1]) if node.inputs[1:] else None
        if over is None or sorted(over.ravel() % axes) != [*range(2, axes)]:
            return None
    keeps = attribute(node, "keepdims", 1)
    mean = op.ReduceMean(channels_last(x), range(1, axes - 1), keepdims=keeps)
    return channels_first(mean, axes) if keeps else mean


def channel_count(x: Value) -> int | None:
    return seen_sizes(x)[1]


# Each takes a node whose first input is moved, that input, and its rank.
Follower = Callable[[ir.Node, Value, int], Value | None]
FOLLOWERS: dict[str, Follower] = {
    "Transpose": _transpose,
    "Shape": _shape,
    "Concat": _concat,
    "Pad": _pad,
    "GlobalAveragePool": _mean,
    "ReduceMean": _mean,
}

"""Rewrites of convolutions and pools for a GPU.

cuDNN takes one padding for both ends of an axis, and ORT gives it the leading one, whatever the other is.
"""

import itertools
import math

import numpy as np
from onnx import TensorProto

from fedort.engine.gpu.node import Node
from fedort.graph.builder import Value, make_outputs, op

_TO_THE_END = 2**31 - 1


def conv(node: Node) -> Value | None:
    if not _is_lopsided(node):
        return None
    return op.Conv(_padded(node.x, node("pads")), *node.inputs[1:], **node.attributes | {"pads": None})


def conv_grad(node: Node) -> list[Value] | None:
    if not _is_lopsided(node):
        return None
    gradient, x, weight = node.inputs
    attributes, pads = node.attributes | {"pads": None}, node("pads")
    of_x, *others = make_outputs(
        "ConvGrad", [gradient, _padded(x, pads), weight], len(node.outputs), node.domain, **attributes
    )
    return [_cropped(of_x, pads), *others]


def conv_transpose(node: Node) -> Value | None:
    if not _is_lopsided(node) or node("output_shape"):
        return None
    return _cropped(op.ConvTranspose(*node.inputs, **node.attributes | {"pads": None}), node("pads"))


def max_pool(node: Node) -> Value | None:
    if not _is_lopsided(node) or any(node.outputs[1:]) or node("ceil_mode"):  # indices need no cuDNN
        return None
    return op.MaxPool(_padded(node.x, node("pads"), -math.inf), **node.attributes | {"pads": None})


def average_pool(node: Node) -> Value | None:
    if not _is_lopsided(node) or node("ceil_mode"):
        return None

    def pooled(x: Value) -> Value:
        return op.AveragePool(_padded(x, node("pads")), **node.attributes | {"pads": None})

    if node("count_include_pad"):
        return pooled(node.x)
    return op.Div(
        pooled(node.x), pooled(op.Expand(1.0, op.Concat([1, 1], op.Shape(node.x, start=2), axis=0)))
    )


def max_pool_indices(node: Node) -> list[Value] | None:
    """A MaxPool without indices, and for each window the first of its places that holds the maximum."""
    if not any(node.outputs[1:]) or node("storage_order") or node("ceil_mode"):
        return None
    kernel, count = np.array(node("kernel_shape")), len(node("kernel_shape"))
    strides, dilations = (np.array(node(name, [1] * count)) for name in ("strides", "dilations"))
    pads, axes = node("pads", [0] * 2 * count), range(2, 2 + count)
    x = _padded(node.x, pads, -math.inf) if any(pads) else node.x
    y = op.MaxPool(x, **node.attributes | {"pads": None})

    places = np.array(list(itertools.product(*map(range, kernel)))) * dilations
    first: Value = np.int32(len(places) - 1)
    for number, place in reversed(list(enumerate(places[:-1]))):
        ends = [int(end) or _TO_THE_END for end in place - places[-1]]
        first = op.Where(op.Equal(op.Slice(x, place, ends, axes, strides), y), np.int32(number), first)

    # The small vectors come from shapes, on the CPU. Only their broadcast sum is as large as y.
    sizes, step = op.Shape(node.x), np.int64(1)
    offsets, starts = np.zeros(len(places), np.int64), []
    for axis in reversed(range(2 + count)):
        windows = op.Range(0, op.Gather(op.Shape(y), axis), 1)
        if axis in axes:
            windows = op.Mul(windows, strides[axis - 2])
            offsets = op.Add(offsets, op.Mul(places[:, axis - 2] - pads[axis - 2], step))
        starts.append(op.Reshape(op.Mul(windows, step), [-1] + [1] * (1 + count - axis)))
        step = op.Mul(step, op.Gather(sizes, axis))
    indices = op.Gather(op.Cast(offsets, to=TensorProto.INT32), first)
    for start in starts:
        indices = op.Add(indices, op.Cast(start, to=TensorProto.INT32))
    return [
        y,
        indices if node.known.only_indexes(node.outputs[1]) else op.Cast(indices, to=TensorProto.INT64),
    ]


def _is_lopsided(node: Node) -> bool:
    pads = node("pads", [])
    return bool(pads[: len(pads) // 2] != pads[len(pads) // 2 :])


def _padded(x: Value, pads: list[int], fill: float = 0.0) -> Value:
    return op.Pad(x, [0, 0, *pads[: len(pads) // 2], 0, 0, *pads[len(pads) // 2 :]], fill)


def _cropped(x: Value, pads: list[int]) -> Value:
    count = len(pads) // 2
    return op.Slice(x, pads[:count], [-end or _TO_THE_END for end in pads[count:]], range(2, 2 + count))

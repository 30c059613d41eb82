"""Joins the native layers up: first in one layout, and then each with the cheap nodes that follow it."""

import math

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import KERNELS, Value, op
from fedort.graph.nodes import inputs_of, set_attributes, set_inputs
from fedort.graph.rewrite import rewrite
from fedort.preparation.native import layout, normalization, windows
from fedort.preparation.native.pointwise import bounds
from fedort.preparation.tracing.trace import rank, seen_sizes, shapes, trace

_FOLLOWERS = layout.FOLLOWERS | windows.FOLLOWERS | normalization.FOLLOWERS


@rewrite("nodes with the channels last", *layout.ELEMENTWISE, *_FOLLOWERS, "Reshape")
def follow_layout(node: ir.Node) -> Value | None:
    if node.op_type == "Reshape":
        return normalization.group_norm(node)
    if node.op_type in layout.ELEMENTWISE:
        return layout.elementwise(node)
    x = node.inputs[0]
    return _FOLLOWERS[node.op_type](node, x, rank(x)) if layout.is_moved(x) else None


@rewrite("nodes fused into a native kernel", "Add", "Mul", "Relu", "Clip")
def fuse(node: ir.Node) -> Value | None:
    if node.op_type in ("Relu", "Clip"):
        return _clip(node, _open_layer(node.inputs[0]))
    for x, other in node.inputs, node.inputs[::-1]:
        if (layer := _open_layer(x)) and (y := _scale_or_add(node.op_type, layer, other)):
            return y
    return None


def _open_layer(y: Value) -> ir.Node | None:
    """The native layer that makes y, if nothing else reads y and it has no activation yet."""
    layer: ir.Node | None = y.producer()
    if not layer or layer.domain != KERNELS or _readers(y) > 1 or y.is_graph_output() or y.index():
        return None
    is_open = layer.op_type in ("Conv", "Normalize") and not {"relu", "low"} & layer.attributes.keys()
    return layer if is_open else None


def _readers(y: Value) -> int:
    """How often the value is read, other than by nodes that have been fused."""
    return sum(any(z.uses() or z.is_graph_output() for z in use.node.outputs) for use in y.uses())


def _changed(layer: ir.Node) -> Value:
    for output in layer.outputs:
        output.meta.pop("trace", None)
    return layer.outputs[0]


def _clip(node: ir.Node, layer: ir.Node | None) -> Value | None:
    if not layer or not (limits := bounds(node)) or math.isnan(sum(limits)):
        return None
    if layer.op_type == "Normalize":
        set_attributes(layer, {"low": limits[0], "high": limits[1], "closed": int(node.op_type == "Clip")})
    elif node.op_type == "Relu":
        set_attributes(layer, {"relu": 1})
    else:
        return None
    return _changed(layer)


def _scale_or_add(op_type: str, layer: ir.Node, other: Value) -> Value | None:
    y, channels = layer.outputs[0], shapes(layer.outputs[0])[0][-1]
    is_per_channel = seen_sizes(other) == [*[1] * (rank(y) - 1), channels] and not trace(other).from_data
    if layer.op_type == "Conv":  # as Keras spells a frozen BatchNorm
        if not is_per_channel:
            return None
        layer = normalization.normalize(y, np.ones(channels, np.float32), np.zeros(channels, np.float32))[
            0
        ].producer()
    x, scale, bias, residual = inputs_of(layer, 4)
    if residual is not None:
        return None
    if is_per_channel:
        vector = op.Reshape(other, [-1])
        set_inputs(
            layer, [x, op.Mul(scale, vector) if op_type == "Mul" else scale, op(op_type, bias, vector)]
        )
    elif op_type == "Add" and shapes(other) == shapes(y):
        set_inputs(layer, [x, scale, bias, other])
    else:
        return None
    return _changed(layer)

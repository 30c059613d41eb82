"""Convolutions and pooling in one or two dimensions."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import KERNELS, Operand, Value, op
from fedort.graph.nodes import attribute, inputs_of
from fedort.graph.rewrite import rewrite
from fedort.preparation.native.layout import Follower, channel_count, channels_first, channels_last
from fedort.preparation.tracing.trace import rank, shapes


def _slide(op_type: str, node: ir.Node, *operands: Operand, **own: Any) -> Value | None:
    """The native operator on the node's first input, with its windows. A line is an image of one row."""
    x = node.inputs[0]
    if rank(x) > 4 or attribute(node, "auto_pad", "NOTSET") != "NOTSET" or attribute(node, "ceil_mode", 0):
        return None
    is_line = rank(x) == 3
    for name in "kernel_shape", "strides", "dilations":
        own[name] = (given := attribute(node, name)) and [1] * is_line + given
    own["pads"] = (pads := attribute(node, "pads")) and ([0, pads[0], 0, pads[1]] if is_line else pads)
    images = op.Unsqueeze(channels_last(x), [1]) if is_line else channels_last(x)
    y = op(op_type, images, *(value for value in operands if value is not None), domain=KERNELS, **own)
    return channels_first(op.Squeeze(y, [1]) if is_line else y, rank(x))


@rewrite("Conv in a native kernel", "Conv")
def conv(node: ir.Node) -> Value | None:
    x, weight, bias = inputs_of(node, 3)
    group = attribute(node, "group", 1)
    if group != 1 and shapes(weight)[0][:2] != (group, 1):
        return None
    return _slide("Conv", node, op.Unsqueeze(weight, [2]) if rank(x) == 3 else weight, bias, group=group)


def _max_pool(node: ir.Node, x: Value, axes: int) -> Value | None:
    has_indices = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    return None if has_indices else _slide("MaxPool", node)


def _average_pool(node: ir.Node, x: Value, axes: int) -> Value | None:
    """A depthwise convolution, if every window has the same count."""
    is_even = attribute(node, "count_include_pad", 0) or not any(attribute(node, "pads", ()))
    if not is_even or (channels := channel_count(x)) is None:
        return None
    size = [1, *attribute(node, "kernel_shape")][-2:]
    return _slide(
        "Conv", node, np.full([channels, 1, *size], 1 / math.prod(size), np.float32), group=channels
    )


FOLLOWERS: dict[str, Follower] = {"MaxPool": _max_pool, "AveragePool": _average_pool}

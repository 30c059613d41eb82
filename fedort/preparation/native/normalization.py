"""Batch, group, instance and layer normalization."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import KERNELS, Operand, Value, make_outputs, op
from fedort.graph.nodes import attribute, inputs_of
from fedort.graph.rewrite import rewrite
from fedort.graph.structure import replace
from fedort.preparation.gradients.normalization import BATCH_STATISTICS
from fedort.preparation.native.layout import Follower, channel_count, channels_first, channels_last, is_moved
from fedort.preparation.native.rows import is_large
from fedort.preparation.tracing.trace import rank, seen_sizes, shapes


def normalize(x: Value, scale: Operand, bias: Operand, **attributes: Any) -> Sequence[Value]:
    """The result, the means and the variances. With no `groups` it only scales and shifts."""
    return make_outputs("Normalize", [x, scale, bias], 3, KERNELS, **attributes)


def _batch_norm(node: ir.Node, x: Value, axes: int) -> Value:
    _, scale, bias, mean, variance = node.inputs
    epsilon = attribute(node, "epsilon", 1e-5)
    if BATCH_STATISTICS not in node.metadata_props:
        factor = scale / op.Sqrt(variance + epsilon)
        return channels_first(normalize(channels_last(x), factor, bias - mean * factor)[0], axes)
    y, *statistics = normalize(channels_last(x), scale, bias, groups=shapes(scale)[0][0], epsilon=epsilon)
    for old, new in zip((mean, variance), statistics, strict=True):
        replace(old, op.Reshape(new, [-1]))
    return channels_first(y, axes)


def _by_group(norm: ir.Node, x: Value, axes: int) -> Value | None:
    """An InstanceNormalization whose channels are equal groups of those of x."""
    groups, channels = shapes(norm.inputs[1])[0][0], channel_count(x)
    if channels is None or channels % groups:
        return None
    scale, bias = (op.Gather(v, np.arange(groups).repeat(channels // groups)) for v in norm.inputs[1:])
    settings = {"groups": groups, "per_example": 1, "epsilon": attribute(norm, "epsilon", 1e-5)}
    return channels_first(normalize(channels_last(x), scale, bias, **settings)[0], axes)


def group_norm(last: ir.Node) -> Value | None:
    """Group normalization as PyTorch exports it: an InstanceNormalization between two Reshapes."""
    norm = inputs_of(last, 1)[0].producer()
    if not norm or norm.op_type != "InstanceNormalization":
        return None
    first = (grouped := inputs_of(norm, 1)[0]).producer()
    if not first or first.op_type != "Reshape" or not is_moved(x := first.inputs[0]):
        return None
    keeps_batch = [shape[0] for shape in shapes(x)] == [shape[0] for shape in shapes(grouped)]
    return _by_group(norm, x, rank(x)) if keeps_batch and shapes(x) == shapes(last.outputs[0]) else None


FOLLOWERS: dict[str, Follower] = {"BatchNormalization": _batch_norm, "InstanceNormalization": _by_group}


@rewrite("LayerNormalization in a native kernel", "LayerNormalization")
def layer_norm(node: ir.Node) -> Value | None:
    x, scale, bias = inputs_of(node, 3)
    row = seen_sizes(x)[-1:]
    is_plain = all(value is None or seen_sizes(value) == row for value in (scale, bias))
    if not (is_plain and is_large(x) and attribute(node, "axis", -1) in (-1, rank(x) - 1)):
        return None
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return None
    bias = np.zeros(shapes(scale)[0], np.float32) if bias is None else bias
    return op.LayerNormalization(x, scale, bias, domain=KERNELS, epsilon=attribute(node, "epsilon", 1e-5))

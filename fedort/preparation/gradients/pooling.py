"""Pooling. Passes have already turned `ceil_mode` and `auto_pad` into explicit padding."""

import numpy as np

from fedort.graph.builder import Value, op
from fedort.graph.nodes import extend_outputs, set_attributes
from fedort.preparation.gradients.backward import Step, rule
from fedort.preparation.gradients.convolution import spread_over
from fedort.preparation.gradients.indexing import scatter_flat
from fedort.preparation.refusal import no_gradient
from fedort.preparation.tracing.shapes import filled, join, reshape_like, shape_of


@rule("MaxPool")
def max_pool(s: Step) -> Value:
    indices = extend_outputs(s.node, 2)[1]
    if s("storage_order", 0) and indices.uses():
        raise no_gradient(s.node, "column-major indices cannot be trained", "with storage_order = 0")
    set_attributes(s.node, {"storage_order": None})
    return scatter_flat(s.g, indices, s.x)


@rule("MaxUnpool")
def max_unpool(s: Step) -> Value:
    return op.Gather(op.Reshape(s.g, [-1]), s.node.inputs[1])


@rule("AveragePool")
def average_pool(s: Step) -> Value:
    """The gradient of AveragePool: a transposed convolution that spreads each window's share evenly."""
    geometry = {name: s(name) for name in ("pads", "strides", "dilations")}
    ones = np.ones([1, 1, *s("kernel_shape")], np.float32)
    counts = float(ones.size)
    if any(s("pads", ())) and not s("count_include_pad", 0):
        counts = op.Conv(filled(join([1, 1], shape_of(s.x, 2)), 1.0), ones, **geometry)
    planes = op.Reshape(s.g / counts, join([-1, 1], shape_of(s.y, 2)))
    return reshape_like(spread_over(s.x, planes, ones, geometry), s.x)

"""Rare operators, spelled out in ones that have a gradient rule."""

import math
from functools import partial

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, attributes
from fedort.graph.rewrite import rewrite
from fedort.preparation.tracing.shapes import as_float, numbered, reshape_like
from fedort.preparation.tracing.trace import rank

_TINY = 1e-30  # keeps a root's slope finite where the sum is zero


@rewrite("local response normalization spelled out", "LRN")
def local_response_norm(node: ir.Node) -> Value:
    x, size = node.inputs[0], attribute(node, "size")
    squares = op.Reshape(op.Mul(x, x), [0, 0, -1])
    pads = [(size - 1) // 2, 0, size // 2, 0]
    mean = op.AveragePool(op.Unsqueeze(squares, [1]), kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    base = op.Reshape(mean, op.Shape(x)) * attribute(node, "alpha", 1e-4) + attribute(node, "bias", 1.0)
    return x * op.Pow(base, -attribute(node, "beta", 0.75))


@rewrite("p-norms spelled out", "LpPool", "GlobalLpPool", "LpNormalization")
def p_norms(node: ir.Node) -> Value:
    x, p = node.inputs[0], float(attribute(node, "p", 2))
    powers = op.Pow(op.Abs(x), p)
    if node.op_type == "LpPool":
        window = attributes(node) | {"p": None, "count_include_pad": 1}
        total = op.AveragePool(powers, **window) * float(math.prod(attribute(node, "kernel_shape")))
    else:
        axes = list(range(2, rank(x))) if node.op_type == "GlobalLpPool" else [attribute(node, "axis", -1)]
        total = op.ReduceSum(powers, axes)
    norm = op.Pow(op.Max(total, _TINY), 1 / p)
    return x / norm if node.op_type == "LpNormalization" else norm


@rewrite("ScatterND with a reduction as ScatterElements", "ScatterND")
def scatter_reduction(node: ir.Node) -> Value | None:
    """Replace a ScatterND that reduces. ORT's ScatterND loses repeated indices when it uses threads."""
    if (reduction := attribute(node, "reduction", "none")) == "none":
        return None
    x, indices, updates = node.inputs
    flat = (op.Reshape(value, [-1]) for value in (x, op.GatherND(numbered(x), indices), updates))
    return reshape_like(op.ScatterElements(*flat, reduction=reduction), x)


@rewrite("scattered maxima and minima spelled out", "ScatterElements")
def scatter_extreme(node: ir.Node) -> Value | None:
    """Write a scatter by max or min as the mean of the winners, so that ties share the gradient."""
    if attribute(node, "reduction") not in ("max", "min"):
        return None
    x, indices, updates = node.inputs
    best, axis = op.ScatterElements(*node.inputs, **attributes(node)), attribute(node, "axis", 0)
    stays, wins = op.Equal(x, best), op.Equal(updates, op.GatherElements(best, indices, axis=axis))
    add = partial(op.ScatterElements, axis=axis, reduction="add")
    total = add(op.Where(stays, x, 0.0), indices, op.Where(wins, updates, 0.0))
    return total / add(as_float(stays), indices, as_float(wins))

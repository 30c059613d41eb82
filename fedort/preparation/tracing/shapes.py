"""Shape arithmetic in the graph: constants where sizes are certain, and run-time values elsewhere."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Operand, Value, as_value, op
from fedort.graph.nodes import FLOAT, INT32
from fedort.preparation.tracing.trace import fixed_sizes, rank, seen_sizes, trace


def shape_of(x: Value, start: int = 0, end: int | None = None) -> Value:
    sizes = fixed_sizes(x)[start:end]
    return op.Shape(x, start=start, end=end) if None in sizes else as_value(sizes)


def size_of(x: Value, axis: int) -> Value:
    """The size of one axis, as a vector of one element."""
    axis %= rank(x)
    return shape_of(x, axis, axis + 1)


def count_of(x: Value, axes: Sequence[int]) -> Value:
    """How many elements these axes span, as a float."""
    sizes = [fixed_sizes(x)[axis] for axis in axes]
    if None not in sizes:
        return as_value(float(math.prod(size or 0 for size in sizes)))
    return op.Cast(op.ReduceProd(op.Gather(op.Shape(x), list(axes)), keepdims=0), to=FLOAT)


def join(*parts: Value | Sequence[int]) -> Value:
    return op.Concat(*parts, axis=0)


def reshape_like(value: Value, x: Value) -> Value:
    sizes = fixed_sizes(x)
    if sizes.count(None) > 1 or 0 in sizes:
        return op.Reshape(value, op.Shape(x), allowzero=1)
    return op.Reshape(value, [-1 if size is None else size for size in sizes])


def filled(shape: Value | Sequence[int], fill: float) -> Value:
    return op.ConstantOfShape(shape, value=ir.tensor(np.array([fill], np.float32)))


def zeros_like(x: Value) -> Value:
    return filled(shape_of(x), 0.0)


def counting(size: Value) -> Value:
    """0, 1, … up to a size given as a vector of one element."""
    return op.Range(0, op.Squeeze(size), 1)


def numbered(x: Value) -> Value:
    """Each element's place in flattened x."""
    return reshape_like(op.Cast(counting(op.Size(x)), to=INT32), x)


def identity_matrix(size: Value) -> Value:
    return op.EyeLike(filled(join(size, size), 0.0))


def along(vector: Value, axis: int, axes: int) -> Value:
    """A vector shaped to broadcast along one of so many axes."""
    return op.Reshape(vector, [-1 if at == axis % axes else 1 for at in range(axes)])


def padded(x: Value, pads: Value | list[int], first: int, later: int = 0, fill: Operand = None) -> Value:
    """x, padded along the axes between its `first` and its `later` ones.

    Pad's own `axes` input would be shorter, but ORT's optimizer overlooks it when it moves a Transpose.
    """
    if isinstance(pads, list):
        return op.Pad(x, np.pad(np.reshape(pads, (2, -1)), [(0, 0), (first, later)]).ravel(), fill)
    return op.Pad(x, op.Reshape(op.Pad(op.Reshape(pads, [2, -1]), [0, first, 0, later]), [-1]), fill)


def as_float(value: Value) -> Value:
    return op.Cast(value, to=FLOAT)


def unbroadcast(gradient: Value, x: Value, result: Value, except_last: int = 0) -> Value:
    """Sum a gradient over the axes along which `x` was broadcast to make `result`."""
    extra = rank(result) - rank(x)
    own, full = seen_sizes(x), seen_sizes(result)[extra:]
    ones = [axis for axis in range(rank(x) - except_last) if own[axis] == 1]
    if extra:
        gradient = op.ReduceSum(gradient, list(range(extra)), keepdims=0)
    if trace(x).elastic and any(full[axis] == 1 for axis in ones):
        # Both sizes are 1 in the samples, which says nothing about other inputs.
        axes = op.Compress(ones, op.Equal(op.Gather(op.Shape(x), ones), 1), axis=0)
        return op.ReduceSum(gradient, axes, keepdims=1, noop_with_empty_axes=1)
    axes = [axis for axis in ones if full[axis] != 1 or trace(result).elastic]
    return op.ReduceSum(gradient, axes, keepdims=1) if axes else gradient

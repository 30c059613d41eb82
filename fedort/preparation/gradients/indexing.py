"""Operators that pick elements, perhaps more than once. The gradient is added back where each came from.

The adding is never done by ScatterND: ORT's loses repeated indices when it uses threads.
"""

from collections.abc import Sequence

import numpy as np

from fedort.core.arrays import Array
from fedort.graph.builder import Operand, Value, op
from fedort.graph.nodes import INT64, attributes, inputs_of
from fedort.preparation.gradients.backward import Step, rule
from fedort.preparation.refusal import no_gradient
from fedort.preparation.tracing.shapes import (
    along,
    counting,
    filled,
    join,
    numbered,
    padded,
    reshape_like,
    shape_of,
    size_of,
    zeros_like,
)
from fedort.preparation.tracing.trace import fixed_sizes, known, rank, setting, trace


def scatter_flat(gradient: Value, places: Value, x: Value) -> Value:
    """The gradient of x, given the place in flattened x from which each element came."""
    zeros = op.Reshape(zeros_like(x), [-1])
    flat = op.ScatterElements(zeros, op.Reshape(places, [-1]), op.Reshape(gradient, [-1]), reduction="add")
    return reshape_like(flat, x)


def _scatter_along(gradient: Value, places: Value, axis: int, size: Value, axes: int) -> Value:
    shape = op.Shape(gradient)
    zeros = filled(op.ScatterElements(shape, [axis], size), 0.0)
    return op.ScatterElements(
        zeros, op.Expand(along(places, axis, axes), shape), gradient, axis=axis, reduction="add"
    )


def by_tracking(s: Step, settings: Sequence[Operand]) -> Value:
    """The gradient of an operator that moves elements, found by running it on each element's number."""
    return scatter_flat(s.g, op(s.node.op_type, numbered(s.x), *settings, **attributes(s.node)), s.x)


@rule("Tile", "GatherND", "Compress")
def pick(s: Step) -> Value:
    return by_tracking(s, s.node.inputs[1:])


@rule("Gather")
def gather(s: Step) -> Value:
    axis = s("axis", 0) % rank(s.x)
    rows = op.Reshape(s.g, join(shape_of(s.x, 0, axis), [-1], shape_of(s.x, axis + 1)))
    if axis == 0 and (uses := _uses(known(s.node.inputs[1]), fixed_sizes(s.x)[0])) is not None:
        with_zeros = padded(rows, [0, 1], 0, rank(s.x) - 1)
        return op.Sum(*(op.Gather(with_zeros, places) for places in uses))
    return _scatter_along(rows, s.node.inputs[1], axis, size_of(s.x, axis), rank(s.x))


def _uses(places: Array | None, size: int | None) -> Array | None:
    """The positions to which each row was gathered, padded with −1, or None if that is mostly padding.

    Gathering the gradient's rows by these is faster than scattering them.
    """
    if places is None or not size or not places.size:
        return None
    places = places.ravel() % size
    counts, order = np.bincount(places, minlength=size), np.argsort(places, kind="stable")
    if counts.max() > min(16, 4 * places.size / size):
        return None
    uses = np.full((counts.max(), size), -1, np.int64)
    uses[np.arange(places.size) - (np.cumsum(counts) - counts)[places[order]], places[order]] = order
    return uses


@rule("GatherElements")
def gather_elements(s: Step) -> Value:
    return op.ScatterElements(zeros_like(s.x), s.node.inputs[1], s.g, axis=s("axis", 0), reduction="add")


@rule("TopK")
def top_k(s: Step) -> Value:
    return op.ScatterElements(zeros_like(s.x), s.node.outputs[1], s.g, axis=s("axis", -1))


@rule("Slice")
def slice_(s: Step) -> Value:
    x, starts, ends = inputs_of(s.node, 3)
    count = trace(starts).samples[0].size
    gradient = s.g
    for at, (axis, step) in enumerate(
        zip(setting(s.node, 3, range(count)), setting(s.node, 4, [1] * count), strict=True)
    ):
        axis %= rank(x)
        size, first, kept = fixed_sizes(x)[axis], known(starts), fixed_sizes(s.y)[axis]
        if step == 1 and size and kept and first is not None:
            before = slice(int(first[at]), None).indices(size)[0]
            gradient = padded(gradient, [before, size - before - kept], axis, rank(x) - axis - 1)
        elif step == 1:
            start, length = op.Cast(op.Gather(starts, [at]), to=INT64), size_of(x, axis)
            ahead = op.Min(op.Max(op.Where(op.Less(start, 0), start + length, start), 0), length)
            behind = length - ahead - op.Shape(s.y, start=axis, end=axis + 1)
            gradient = padded(gradient, join(ahead, behind), axis, rank(x) - axis - 1)
        else:
            bounds = [op.Cast(op.Gather(bound, [at]), to=INT64) for bound in (starts, ends)]
            places = op.Slice(counting(size_of(x, axis)), *bounds, [0], [step])
            gradient = _scatter_along(gradient, places, axis, size_of(x, axis), rank(x))
    return gradient


@rule("Pad")
def pad(s: Step) -> Value | list[Value | None]:
    _, pads, fill, axes = inputs_of(s.node, 4)
    if s("mode", "constant") != "constant":
        return by_tracking(s, [pads, None, axes])
    inside = op.Pad(s.g, -pads, None, axes)
    if fill is None:
        return inside
    return [inside, None, reshape_like(op.ReduceSum(s.g * op.Pad(zeros_like(s.x), pads, 1.0, axes)), fill)]


@rule("ScatterElements", "ScatterND")
def scatter(s: Step) -> list[Value | None]:
    _, indices, updates = s.node.inputs
    reduction = s("reduction", "none")
    if reduction not in ("none", "add"):  # a pass has spelled out max and min
        raise no_gradient(s.node, f"fedort has no gradient for the reduction {reduction}", "with add")
    kept = (
        s.g
        if reduction == "add"
        else op(s.node.op_type, s.g, indices, zeros_like(updates), **attributes(s.node))
    )
    if s.node.op_type == "ScatterND":
        return [kept, None, op.GatherND(s.g, indices)]
    return [kept, None, op.GatherElements(s.g, indices, axis=s("axis", 0))]

"""GridSample, as gathers of the neighbouring pixels and a weighted sum."""

import itertools
import math

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import INT64, attribute
from fedort.graph.rewrite import rewrite
from fedort.preparation.tracing.shapes import as_float, join, shape_of, size_of
from fedort.preparation.tracing.trace import rank

Taps = list[tuple[Value, Value]]  # positions along one axis, each with its weight


@rewrite("GridSample spelled out", "GridSample")
def grid_sample(node: ir.Node) -> Value:
    x, grid = node.inputs
    axes = rank(x) - 2
    pixels, points = op.Reshape(x, [0, 0, -1]), op.Reshape(grid, [0, 1, -1, axes])
    sizes = [size_of(x, 2 + axis) for axis in range(axes)]
    # A point's coordinates come innermost axis first.
    taps = [_taps(node, op.Gather(points, axes - 1 - a, axis=3), as_float(sizes[a])) for a in range(axes)]
    terms = []
    for corner in itertools.product(*taps):
        place = corner[0][0]
        for (position, _), size in zip(corner[1:], sizes[1:], strict=True):
            place = place * size + position
        picked = op.GatherElements(pixels, op.Expand(place, join([1], size_of(x, 1), [1])), axis=2)
        terms.append(math.prod((weight for _, weight in corner), start=picked))
    return op.Reshape(op.Sum(*terms), join(shape_of(x, 0, 2), shape_of(grid, 1, axes + 1)))


def _taps(node: ir.Node, coordinate: Value, size: Value) -> Taps:
    mode, padding = attribute(node, "mode", "linear"), attribute(node, "padding_mode", "zeros")
    margin = 0.0 if attribute(node, "align_corners", 0) else 0.5
    span, last = size - (1 - 2 * margin), size - 1.0

    def bounded(position: Value) -> Value:
        if padding == "reflection":
            position = span - op.Abs(op.Mod(op.Abs(position + margin), 2.0 * span, fmod=1) - span) - margin
        return position if padding == "zeros" else op.Min(op.Max(position, 0.0), last)

    position = (coordinate + 1.0) * 0.5 * span - margin
    if mode == "nearest":
        taps = [(op.Round(bounded(position)), 1.0)]
    elif mode == "linear":
        position = bounded(position)
        below = op.Floor(position)
        taps = [(below, below + 1.0 - position), (below + 1.0, position - below)]
    else:
        below = op.Floor(position)
        taps = [(bounded(below + float(at)), _cubic(position - below - float(at), at)) for at in range(-1, 3)]
    inside = [op.Min(op.Max(place, 0.0), last) for place, _ in taps]
    return [
        (op.Cast(kept, to=INT64), as_float(op.Equal(kept, place)) * weight)
        for kept, (place, weight) in zip(inside, taps, strict=True)
    ]


def _cubic(offset: Value, at: int, a: float = -0.75) -> Value:
    """Keys's cubic convolution kernel."""
    t = offset if at <= 0 else -offset
    return (
        ((a + 2) * t - (a + 3)) * t * t + 1.0 if at in (0, 1) else ((a * t - 5 * a) * t + 8 * a) * t - 4 * a
    )

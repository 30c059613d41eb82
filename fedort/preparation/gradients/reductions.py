"""Reductions, global pooling among them."""

from collections.abc import Callable

from fedort.graph.builder import Value, op
from fedort.preparation.gradients.backward import RULES, Step, rule
from fedort.preparation.tracing.shapes import as_float, count_of, shape_of
from fedort.preparation.tracing.trace import rank, setting


def _mean(x: Value, y: Value, g: Value, axes: list[int]) -> Value:
    return op.Expand(g / count_of(x, axes), shape_of(x))


def _extreme(x: Value, y: Value, g: Value, axes: list[int]) -> Value:
    """The gradient of ReduceMax or ReduceMin. Ties share the gradient, as in PyTorch's amax."""
    wins = as_float(op.Equal(x, y))
    return wins * (g / op.ReduceSum(wins, axes))


def _product(x: Value, y: Value, g: Value, axes: list[int]) -> Value:
    """The gradient of ReduceProd: the product of the other elements, which is not y / x where x is zero."""
    zero = as_float(op.Equal(x, 0.0))
    others_are_nonzero = as_float(op.Equal(op.ReduceSum(zero, axes), zero))
    return g * op.ReduceProd(x + zero, axes) / (x + zero) * others_are_nonzero


# The gradient, with the reduced axes of y and g kept.
_SPREAD: dict[str, Callable[[Value, Value, Value, list[int]], Value]] = {
    "ReduceSum": lambda x, y, g, axes: op.Expand(g, shape_of(x)),
    "ReduceMean": _mean,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceProd": _product,
    "ReduceL1": lambda x, y, g, axes: g * op.Sign(x),
    "ReduceL2": lambda x, y, g, axes: x * (g / op.Where(op.Greater(y, 0.0), y, 1.0)),
    "ReduceSumSquare": lambda x, y, g, axes: x * (2.0 * g),
    "ReduceLogSum": lambda x, y, g, axes: op.Expand(g / op.Exp(y), shape_of(x)),
    "ReduceLogSumExp": lambda x, y, g, axes: g * op.Exp(x - y),
}


def _reduction(s: Step) -> Value:
    axes = setting(s.node, 1, [])
    axes = [axes] if isinstance(axes, int) else axes
    if not rank(s.x) or (not axes and s("noop_with_empty_axes", 0)):
        return s.g
    axes = [axis % rank(s.x) for axis in axes or range(rank(s.x))]
    y, g = (v if s("keepdims", 1) else op.Unsqueeze(v, axes) for v in (s.y, s.g))
    gradient = _SPREAD[s.node.op_type](s.x, y, g, axes)
    return gradient if s.node.op_type in ("ReduceSum", "ReduceMean") else s.where_selected(gradient, g)


RULES.update(dict.fromkeys(_SPREAD, _reduction))


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(s: Step) -> Value:
    spread = _mean if s.node.op_type == "GlobalAveragePool" else _extreme
    return spread(s.x, s.y, s.g, list(range(2, rank(s.x))))


@rule("CumSum")
def cumulative_sum(s: Step) -> Value:
    return op.CumSum(s.g, s.node.inputs[1], exclusive=s("exclusive", 0), reverse=1 - s("reverse", 0))

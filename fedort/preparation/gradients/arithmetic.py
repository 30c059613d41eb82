"""Elementwise operators with several inputs, which broadcast."""

from collections.abc import Callable, Sequence

from fedort.graph.builder import Value, op
from fedort.preparation.gradients.backward import RULES, Step
from fedort.preparation.tracing.shapes import as_float, unbroadcast
from fedort.preparation.tracing.trace import known

FIRST_WINS = "first wins"  # marks a Max that stands for pooling, where a tie is not shared


def _pow(s: Step, base: Value, exponent: Value) -> list[Value]:
    power = as_float(exponent)
    logarithm = op.Log(op.Where(op.Greater(base, 0.0), base, 1.0))
    slope = power * op.Pow(base, power - 1.0)
    if s.needed[1] or (fixed := known(exponent)) is None or (fixed < 1).any():
        # As for Sqrt, the slope at zero must not be infinite.
        slope = op.Where(op.And(op.Equal(base, 0.0), op.Less(power, 1.0)), 0.0, slope)
    elif (fixed == 2).all():  # as in RMSNorm. ORT's Pow is slow for an exponent of 1
        slope = power * base
    return [s.g * slope, s.g * s.y * logarithm]


def _extreme(s: Step, *inputs: Value) -> list[Value]:
    """The gradients of Max or Min. Ties share the gradient, as in PyTorch."""
    if s.node.meta.get(FIRST_WINS):
        parts, rest = [], s.g
        for x in inputs[:-1]:
            parts.append(rest * as_float(op.Equal(x, s.y)))
            rest = rest - parts[-1]
        return [*parts, rest]
    wins = [as_float(op.Equal(x, s.y)) for x in inputs]
    share = s.g / op.Sum(*wins)
    return [share * win for win in wins]


# Each input's gradient, still in the shape of the output.
_PARTIALS: dict[str, Callable[..., Sequence[Value | None]]] = {
    "Add": lambda s, a, b: [s.g, s.g],
    "Sub": lambda s, a, b: [s.g, -s.g],
    "Mul": lambda s, a, b: [s.g * b, s.g * a],
    "Div": lambda s, a, b: [s.g / b, -(s.g * s.y / b)],
    "Mod": lambda s, a, b: [s.g, s.g * op.Round((s.y - a) / b)],
    "Pow": _pow,
    "Sum": lambda s, *inputs: [s.g] * len(inputs),
    "Mean": lambda s, *inputs: [s.g / float(len(inputs))] * len(inputs),
    "Max": _extreme,
    "Min": _extreme,
    "Where": lambda s, condition, a, b: [None, op.Where(condition, s.g, 0.0), op.Where(condition, 0.0, s.g)],
    "Expand": lambda s, x, shape: [s.g, None],
}
_HAVE_SLOPES = {"Mul", "Div", "Mod", "Pow", "Max", "Min"}  # the others only pass the gradient on


def _broadcasting(s: Step) -> list[Value | None]:
    partials = _PARTIALS[s.node.op_type](s, *s.node.inputs)
    if s.node.op_type in _HAVE_SLOPES:
        partials = [s.where_selected(partial) for partial in partials]
    return [
        unbroadcast(partial, x, s.y) if needed else None
        for partial, x, needed in zip(partials, s.node.inputs, s.needed, strict=True)
    ]


RULES.update(dict.fromkeys(_PARTIALS, _broadcasting))

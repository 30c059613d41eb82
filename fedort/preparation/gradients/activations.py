"""Functions of one element, and softmax."""

import math
from collections.abc import Callable

from fedort.graph.builder import Value, op
from fedort.graph.nodes import inputs_of
from fedort.preparation.gradients.backward import RULES, Step, rule
from fedort.preparation.tracing.shapes import as_float, unbroadcast


def _above(x: Value, bound: Value) -> Value:
    return as_float(op.Greater(x, bound))


def _square(x: Value) -> Value:
    return x * x


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        tanh = op.Tanh(scale * x * (1.0 + 0.044715 * x * x))
        return 0.5 * (1.0 + tanh + x * (1.0 - _square(tanh)) * (scale + 3 * 0.044715 * scale * x * x))
    return 0.5 * op.Erf(x * math.sqrt(0.5)) + 0.5 + x * op.Exp(-0.5 * x * x) * (2 * math.pi) ** -0.5


def _mish(x: Value) -> Value:
    tanh = op.Tanh(op.Softplus(x))
    return tanh + x * (1.0 - _square(tanh)) * op.Sigmoid(x)


def _selu(s: Step) -> Value:
    alpha, gamma = s("alpha", 1.6732632423543772), s("gamma", 1.0507009873554805)
    return op.Where(op.Greater(s.x, 0.0), gamma, s.y + alpha * gamma)


# dy/dx, for y = f(x).
_SLOPES: dict[str, Callable[[Step], Value]] = {
    "Abs": lambda s: op.Sign(s.x),
    "Acos": lambda s: -1.0 / op.Sqrt(1.0 - _square(s.x)),
    "Acosh": lambda s: 1.0 / op.Sqrt(_square(s.x) - 1.0),
    "Asin": lambda s: 1.0 / op.Sqrt(1.0 - _square(s.x)),
    "Asinh": lambda s: 1.0 / op.Sqrt(_square(s.x) + 1.0),
    "Atan": lambda s: 1.0 / (1.0 + _square(s.x)),
    "Atanh": lambda s: 1.0 / (1.0 - _square(s.x)),
    "Celu": lambda s: op.Where(op.Greater(s.x, 0.0), 1.0, s.y / s("alpha", 1.0) + 1.0),
    "Cos": lambda s: -op.Sin(s.x),
    "Cosh": lambda s: op.Sinh(s.x),
    "Elu": lambda s: op.Where(op.Greater(s.x, 0.0), 1.0, s.y + s("alpha", 1.0)),
    "Erf": lambda s: op.Exp(-_square(s.x)) * (2 / math.sqrt(math.pi)),
    "Exp": lambda s: s.y,
    "Gelu": lambda s: _gelu(s.x, s("approximate", "none")),
    "HardSigmoid": lambda s: op.Sign(s.y * (1.0 - s.y)) * s("alpha", 0.2),
    "HardSwish": lambda s: op.Where(op.Less(s.x, 3.0), _above(s.x, -3.0) * (s.x / 3.0 + 0.5), 1.0),
    "LeakyRelu": lambda s: _above(s.x, 0.0) * (1 - s("alpha", 0.01)) + s("alpha", 0.01),
    "Log": lambda s: op.Reciprocal(s.x),
    "Mish": lambda s: _mish(s.x),
    "Neg": lambda s: -1.0,
    "Reciprocal": lambda s: -_square(s.y),
    "Relu": lambda s: _above(s.y, 0.0),
    "Selu": _selu,
    "Shrink": lambda s: _above(op.Abs(s.x), s("lambd", 0.5)),
    "Sigmoid": lambda s: s.y * (1.0 - s.y),
    "Sin": lambda s: op.Cos(s.x),
    "Sinh": lambda s: op.Cosh(s.x),
    "Softplus": lambda s: op.Sigmoid(s.x),
    "Softsign": lambda s: 1.0 / _square(1.0 + op.Abs(s.x)),
    # An infinite slope at zero would become NaN in a Relu or Clip before it, where PyTorch gives zero.
    "Sqrt": lambda s: op.Where(op.Equal(s.y, 0.0), 0.0, 0.5 / s.y),
    "Tan": lambda s: 1.0 + _square(s.y),
    "Tanh": lambda s: 1.0 - _square(s.y),
    "ThresholdedRelu": lambda s: _above(s.x, s("alpha", 1.0)),
}
RULES.update(dict.fromkeys(_SLOPES, lambda s: s.where_selected(s.g * _SLOPES[s.node.op_type](s))))


@rule("PRelu")
def prelu(s: Step) -> list[Value]:
    slope = s.node.inputs[1]
    return [
        op.Where(op.Greater(s.x, 0.0), s.g, s.g * slope),
        unbroadcast(s.where_selected(s.g * op.Min(s.x, 0.0)), slope, s.y),
    ]


@rule("Clip")
def clip(s: Step) -> list[Value | None]:
    x, low, high = inputs_of(s.node, 3)
    bounds = [
        None if bound is None else unbroadcast(s.g * as_float(op(beyond, x, bound)), bound, s.y)
        for bound, beyond in ((low, "Less"), (high, "Greater"))
    ]
    return [s.g * as_float(op.Equal(x, s.y)), *bounds]


@rule("Softmax")
def softmax(s: Step) -> Value:
    y = _without_nan(s, s.y)
    return y * (s.g - op.ReduceSum(s.g * y, [s("axis", -1)]))


@rule("LogSoftmax")
def log_softmax(s: Step) -> Value:
    return s.g - _without_nan(s, op.Exp(s.y)) * op.ReduceSum(s.g, [s("axis", -1)])


def _without_nan(s: Step, probabilities: Value) -> Value:
    """The probabilities with zeros for NaN.

    A row that is masked throughout gives NaN, which the model then replaces. It has no gradient.
    """
    return op.Where(op.IsNaN(probabilities), 0.0, probabilities) if s.guarded else probabilities

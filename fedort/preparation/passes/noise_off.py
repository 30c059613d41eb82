"""`model.random = "training"`: evaluation and the export compute with the noise switched off.

Noise becomes its mean. A random mask becomes its probability, as Dropout's does, and a random choice
between a value and something made from it, such as a flipped picture, becomes the plain value.
"""

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute
from fedort.graph.rewrite import rewrite
from fedort.graph.structure import REARRANGEMENTS, literal, upstream
from fedort.preparation.tracing.trace import RANDOM

_BELOW, _ABOVE = ("Less", "LessOrEqual"), ("Greater", "GreaterOrEqual")


def random_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.op_type in RANDOM and not node.domain]


def switch_off_noise(model: ir.Model) -> None:
    """Replace the model's random operators.

    The graph need not have been traced, and keeps all its initializers.
    """
    if model.opset_imports[""] < 8 and random_nodes(model):
        model.opset_imports[""] = 8  # which brings Expand, and changes nothing that opset 7 could say
    initializers = list(model.graph.initializers.values())
    for step in (_choices, _masks, _means):
        step(model.graph)
    for value in initializers:
        model.graph.register_initializer(value)


@rewrite("", "Where", nested=True)
def _choices(node: ir.Node) -> Value | None:
    condition, *branches = node.inputs
    if (chance := _chance(condition)) is None:
        return None
    for plain, other in (branches, branches[::-1]):
        if literal(plain) is None and any(plain in made.inputs for made in upstream([other])):
            return op.Expand(plain, op.Shape(other))
    return branches[0] * _like(chance, branches[0]) + branches[1] * _like(1 - chance, branches[1])


@rewrite("", "Cast", "Floor", nested=True)
def _masks(node: ir.Node) -> Value | None:
    """Replace a random mask with its probability: `(rand < p).float()`, or `floor(p + rand)`."""
    x: Value = node.inputs[0]
    if node.op_type == "Cast":
        kind, chance = ir.DataType(attribute(node, "to")), _chance(x)
        return None if chance is None or not kind.is_floating_point() else _filled(chance, kind, x)
    if (source := x.producer()) is not None and source.op_type == "Add":
        for draw, share in (source.inputs, source.inputs[::-1]):
            if _range(draw) == (0, 1):
                return op.Expand(share, op.Shape(x))
    return None


@rewrite("", *RANDOM, nested=True)
def _means(node: ir.Node) -> Value:
    x = node.inputs[0] if node.inputs else None
    if node.op_type == "Multinomial":
        return likeliest_class(node)
    kind = ir.DataType(attribute(node, "dtype") or (x and x.dtype) or ir.DataType.FLOAT)
    if node.op_type == "Bernoulli":
        return op.Cast(x if kind.is_floating_point() else op.Round(x), to=kind)
    bounds = _range(node.outputs[0])
    mean = np.array(attribute(node, "mean", 0.0) if bounds is None else np.mean(bounds), kind.numpy())
    return op.Expand(mean, attribute(node, "shape") if x is None else op.Shape(x))


def likeliest_class(node: ir.Node) -> Value:
    """What stands in for a Multinomial's draws."""
    likeliest = op.Tile(op.ArgMax(node.inputs[0], axis=1), [1, attribute(node, "sample_size", 1)])
    return op.Cast(likeliest, to=attribute(node, "dtype", ir.DataType.INT32))


def _source(value: Value) -> ir.Node | None:
    node: ir.Node | None = value.producer()
    return _source(node.inputs[0]) if node and node.op_type in (*REARRANGEMENTS, "Expand") else node


def _range(value: Value) -> tuple[float, float] | None:
    """The bounds of a value that is a uniform draw."""
    if (node := _source(value)) is None or not node.op_type.startswith("RandomUniform"):
        return None
    return attribute(node, "low", 0.0), attribute(node, "high", 1.0)


def _chance(condition: Value) -> float | None:
    """How often a condition holds, if it compares a uniform draw with a number."""
    if (node := _source(condition)) is None or node.op_type not in (*_BELOW, *_ABOVE):
        return None
    for at in (0, 1):
        bounds, limit = _range(node.inputs[at]), literal(node.inputs[1 - at])
        if bounds and limit is not None and limit.size == 1:
            below = float(np.clip((limit.item() - bounds[0]) / (bounds[1] - bounds[0]), 0, 1))
            return below if (node.op_type in _BELOW) == (at == 0) else 1 - below
    return None


def _filled(number: float, kind: ir.DataType, like: Value) -> Value:
    return op.Expand(np.array(number, kind.numpy()), op.Shape(like))


def _like(number: float, value: Value) -> np.ndarray:
    return np.array(number, (value.dtype or ir.DataType.FLOAT).numpy())

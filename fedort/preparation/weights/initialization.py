"""Fresh weights, drawn as PyTorch's layers draw theirs."""

import math

import numpy as np

from fedort.core.arrays import Array
from fedort.core.randomness import generator
from fedort.graph.nodes import attribute
from fedort.preparation.tracing.trace import shapes
from fedort.preparation.weights.roles import Initializer
from fedort.preparation.weights.uses import Use, layer_of

_FILLS = {"scale": 1.0, "variance": 1.0, "shift": 0.0, "mean": 0.0, "slope": 0.25}


def uniform(random: np.random.Generator, shape: tuple[int, ...], fan_in: int) -> Array:
    bound = 1 / math.sqrt(fan_in)
    return random.uniform(-bound, bound, shape).astype(np.float32)


def fresh_array(entry: Initializer, seed: int) -> Array:
    """New initial values for a tensor, as its layer would draw them.

    Call this before the graph is rewritten, while the layers that it asks about still exist.
    """
    shape, random = entry.array.shape, generator(seed, "initialize", entry.name)
    use = min(entry.uses, key=lambda use: use.kind == "elementwise")
    if use.kind in _FILLS:
        return np.full(shape, _FILLS[use.kind], np.float32)
    if use.kind == "embedding":
        return random.standard_normal(shape, np.float32)
    if use.kind != "elementwise":
        return uniform(random, shape, _fan_in(use))
    if use.node.op_type in ("Mul", "Div"):
        return np.ones(shape, np.float32)
    return (
        np.zeros(shape, np.float32) if use.follows_norm else 0.02 * random.standard_normal(shape, np.float32)
    )


def _fan_in(use: Use) -> int:
    layer = layer_of(use)
    assert layer is not None
    first, second = (shapes(value)[0] for value in layer.inputs[:2])
    match layer.op_type:
        case "Conv" | "ConvTranspose":
            return math.prod(second[1:])
        case "RNN" | "GRU" | "LSTM":
            return shapes(layer.inputs[2])[0][-1]
        case "Gemm":
            return first[0 if attribute(layer, "transA") else 1]
        case _:
            return first[-1]

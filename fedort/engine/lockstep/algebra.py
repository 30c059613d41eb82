"""Runs a program's stages on the coefficients of a cohort's weights, in place of the weights themselves.

That is possible while an algorithm only adds and scales its vectors, and takes their norms.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from fedort.core.arrays import Array
from fedort.engine.lockstep.batching import Unsupported
from fedort.engine.lockstep.histories import History
from fedort.graph.proto import attributes_of
from fedort.rounds.program import CALL, MODEL
from fedort.store.bundle import NEXT_VALUE


@dataclass(slots=True)
class Combination:
    """For each client, a combination of one global weight and of the gradients so far."""

    history: History
    coefficients: Array


# Any other value is a column with a number for each client, or one number for all.
Values = dict[str, Any]
CallModel = Callable[
    [Mapping[str, Combination]], Mapping[str, Any]
]  # from the weights to the model's outputs

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "And": np.logical_and, "Div": np.divide, "Equal": np.equal, "Exp": np.exp,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Log": np.log, "Max": np.maximum, "Min": np.minimum, "Mul": np.multiply, "Neg": np.negative,
    "Not": np.logical_not, "Or": np.logical_or, "Pow": np.power, "Sqrt": np.sqrt, "Sub": np.subtract,
    "Where": np.where,
}  # fmt: skip


class Stage:
    """One of a program's graphs, ready to be run on combinations."""

    def __init__(self, content: bytes) -> None:
        graph = onnx.load_from_string(content).graph
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        if any(array.ndim for array in self._constants.values()):
            raise Unsupported("the algorithm has arrays of its own")
        self._nodes = [(node, node.op_type, list(node.input), list(node.output)) for node in graph.node]
        self._outputs = [value.name for value in graph.output]
        self.calls = sum(node.op_type == CALL for node in graph.node)

    def run(self, given: Values, call: CallModel) -> Values:
        """The outputs, each next value under the name of the variable that takes it."""
        values = self._constants | given
        try:
            for node, kind, inputs, outputs in self._nodes:
                operands = [values[name] for name in inputs]
                if kind == CALL:
                    results = _call(node, operands, call)
                    values |= {name: results[name.removeprefix(node.name)] for name in outputs}
                else:
                    values[outputs[0]] = _apply(kind, operands)
        except KeyError as error:
            raise Unsupported(f"the algorithm reads {error}") from None
        return {name.removeprefix(NEXT_VALUE): values[name] for name in self._outputs}


def _call(node: onnx.NodeProto, operands: Sequence[Any], call: CallModel) -> Mapping[str, Any]:
    settings = attributes_of(node)
    if settings["part"].decode() != MODEL or not all(isinstance(x, Combination) for x in operands):
        raise Unsupported("the algorithm has its own loss, or its own inputs")
    return call({name.decode(): x for name, x in zip(settings["takes"], operands, strict=True)})


def _apply(kind: str, operands: Sequence[Any]) -> Any:
    if kind == "Identity":
        return operands[0]
    vectors = [x for x in operands if isinstance(x, Combination)]
    if not vectors and kind in _ON_NUMBERS:
        return _ON_NUMBERS[kind](*operands)
    if kind == "ReduceSumSquare" and len(operands) == 1:
        return (
            vectors[0].history.squared_norms(vectors[0].coefficients)[:, None]
            if vectors
            else operands[0] ** 2
        )
    if kind in ("Add", "Sub", "Neg"):  # a variable that has not been set is the number zero
        is_linear = all(
            x.history is vectors[0].history if isinstance(x, Combination) else not np.any(x) for x in operands
        )
    else:
        is_linear = len(vectors) == 1 and (kind == "Mul" or (kind == "Div" and operands[0] is vectors[0]))
    if not is_linear:
        raise Unsupported(f"the algorithm's {kind} is not linear in the gradients")
    terms = (x.coefficients if isinstance(x, Combination) else x for x in operands)
    return Combination(vectors[0].history, _ON_NUMBERS[kind](*terms))


def choose(is_new: Array, new: Any, old: Any) -> Any:
    """The new value for some clients, and the old for the others."""
    if not isinstance(new, Combination):
        if isinstance(old, Combination):
            raise Unsupported("the algorithm resets a vector")
        return np.where(is_new, new, old)
    before = old.coefficients if isinstance(old, Combination) else old
    return Combination(new.history, np.where(is_new, new.coefficients, before))

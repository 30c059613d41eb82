"""Write graphs as expressions: while a graph is being built, `op.Tanh(x) * 2.0` appends two nodes to it.

A Python float becomes a float32 constant, and an int or a list of ints an int64 one.

The nodes go to a target. `nodes.building` makes an onnx-ir graph the target, as preparing a model needs.
The engines use `proto.ProtoGraph`, because importing onnx-ir would slow every device's and worker's start.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import numpy as np

from fedort.core.arrays import Array

OPSET = 21  # the newest that ONNX Runtime 1.19 runs
IR_VERSION = 10
KERNELS = "fedort.kernels"  # the domain of the operators in kernels/

Value = Any  # a target's own kind of value, whose arithmetic the type checker cannot follow
Operand = Value | Array | float | int | Sequence[int] | None


class Target(Protocol):
    """A graph that takes new nodes at its end."""

    def add_node(
        self, op_type: str, inputs: Sequence[Value], outputs: int, domain: str, attributes: Mapping[str, Any]
    ) -> Sequence[Value]: ...

    def add_constant(self, array: Array) -> Value: ...


current_target: ContextVar[Target] = ContextVar("target")


@contextmanager
def building_into(target: Target) -> Iterator[None]:
    token = current_target.set(target)
    try:
        yield
    finally:
        current_target.reset(token)


def make_outputs(
    op_type: str, inputs: Sequence[Operand], outputs: int = 1, domain: str = "", **attributes: Any
) -> Sequence[Value]:
    """Append a node, and return its outputs. An attribute that is None is left out."""
    given = {name: value for name, value in attributes.items() if value is not None}
    return current_target.get().add_node(op_type, [as_value(x) for x in inputs], outputs, domain, given)


def as_value(operand: Operand) -> Value:
    """The operand itself, or a constant if it is a number, a list or an array."""
    if isinstance(operand, np.ndarray | np.generic):
        return current_target.get().add_constant(np.array(operand))
    if isinstance(operand, float | int | list | tuple | range):
        return as_value(np.array(operand, np.float32 if isinstance(operand, float) else np.int64))
    return operand


class _Operators:
    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return partial(self, op_type)

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        return make_outputs(op_type, inputs, **attributes)[0]


op: Any = _Operators()

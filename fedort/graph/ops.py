"""Write graphs as expressions: within `building(graph)`, `op.Tanh(x) * 2.0` appends two nodes.

A Python float becomes a float32 constant, and an int or a list of ints an int64 one. Nodes go to the end
of the graph, which is sorted afterwards.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array

OPSET = 21  # the newest that ONNX Runtime 1.19 runs
IR_VERSION = 10
FLOAT, INT64, INT32, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL

Value = Any  # an ir.Value, whose arithmetic the type checker cannot follow
Operand = Value | Array | float | int | Sequence[int] | None

_target: ContextVar[tuple[ir.Graph, str | None]] = ContextVar("target")
_numbers = itertools.count()


@contextmanager
def building(graph: ir.Graph | None, origin: str | None = None) -> Iterator[None]:
    """`origin` describes the user's node that the new ones stand for. None keeps either as it is."""
    outer_graph, outer_origin = _target.get((graph, None))
    graph = outer_graph if graph is None else graph
    assert graph is not None
    token = _target.set((graph, origin or outer_origin))
    previous = ir.set_value_magic_handler(op)
    try:
        yield
    finally:
        ir.set_value_magic_handler(previous)
        _target.reset(token)


def fresh_name() -> str:
    return f"fedort/{next(_numbers)}"


def is_fresh(value: Value) -> bool:
    """Whether one of our nodes makes it, and it has been given no name that means something."""
    return value.producer() is not None and bool(re.fullmatch(r"fedort/\d+", value.name or ""))


def make_node(
    op_type: str, inputs: Sequence[Operand], outputs: int = 1, domain: str = "", **attributes: Any
) -> ir.Node:
    graph, origin = _target.get()
    node = ir.node(
        op_type,
        [as_value(operand) for operand in inputs],
        {name: value for name, value in attributes.items() if value is not None},
        domain=domain,
        outputs=[ir.Value(name=fresh_name()) for _ in range(outputs)],
        name=fresh_name(),
    )
    node.meta["origin"] = origin
    graph.append(node)
    return node


def as_value(operand: Operand) -> Value:
    if operand is None or isinstance(operand, ir.Value):
        return operand
    if isinstance(operand, np.ndarray | np.generic):
        array = np.asarray(operand)
    else:
        array = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
    return make_node("Constant", [], value=ir.tensor(array.copy())).outputs[0]


class _Operators:
    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return partial(self, op_type)

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        return make_node(op_type, inputs, **attributes).outputs[0]


op: Any = _Operators()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute(node, name) for name in node.attributes}


def set_attributes(node: ir.Node, values: Mapping[str, Any]) -> None:
    """None removes an attribute."""
    for name, value in values.items():
        if value is None:
            node.attributes.pop(name, None)
        else:
            node.attributes[name] = ir.convenience.convert_attribute(name, value)


def inputs_of(node: ir.Node, count: int) -> list[Value]:
    """The first `count` inputs, with None for optional ones that are absent."""
    return [*node.inputs, *[None] * count][:count]


def set_inputs(node: ir.Node, inputs: Sequence[Operand]) -> None:
    values = [as_value(operand) for operand in inputs]
    while values and values[-1] is None:
        values.pop()
    node.resize_inputs(len(values))
    for at, value in enumerate(values):
        node.replace_input_with(at, value)


def extend_outputs(node: ir.Node, count: int) -> Sequence[Value]:
    """The node's outputs, with optional ones added so that there are at least `count`."""
    node.resize_outputs(max(count, len(node.outputs)))
    for value in node.outputs[:count]:
        value.name = value.name or fresh_name()
    return node.outputs


def describe(node: ir.Node) -> str:
    """A node, as its user would find it in a viewer."""
    if origin := node.meta.get("origin"):
        return str(origin)
    kind = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return f"node {node.name} ({kind})"

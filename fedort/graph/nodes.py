"""Nodes of an onnx-ir graph: building them with the builder, and reading and changing their parts."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.graph.builder import Operand, Value, as_value, building_into, current_target, make_outputs, op

FLOAT, INT64, INT32, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL

_numbers = itertools.count()


@dataclass(frozen=True)
class _IrGraph:
    graph: ir.Graph
    origin: str | None

    def add_node(
        self, op_type: str, inputs: Sequence[Value], outputs: int, domain: str, attributes: Mapping[str, Any]
    ) -> Sequence[Value]:
        values = [ir.Value(name=fresh_name()) for _ in range(outputs)]
        self.graph.append(
            node := ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=fresh_name())
        )
        node.meta["origin"] = self.origin
        return values

    def add_constant(self, array: Array) -> Value:
        return self.add_node("Constant", [], 1, "", {"value": ir.tensor(array)})[0]


@contextmanager
def building(graph: ir.Graph | None, origin: str | None = None) -> Iterator[None]:
    """Make the graph the builder's target. New nodes go to its end, so it needs sorting afterwards.

    `origin` describes the user's node that the new ones stand for. None keeps the present graph or origin.
    """
    outer: Any = current_target.get(None)
    previous = ir.set_value_magic_handler(op)
    try:
        with building_into(
            _IrGraph(outer.graph if graph is None else graph, origin or (outer and outer.origin))
        ):
            yield
    finally:
        ir.set_value_magic_handler(previous)


def fresh_name() -> str:
    return f"fedort/{next(_numbers)}"


def avoid_names(graph: ir.Graph) -> None:
    """Make fresh names differ from those of a graph that another process has built."""
    global _numbers
    names = (x.name or "" for node in graph.all_nodes() for x in (node, *node.outputs, *node.inputs) if x)
    taken = (int(found[1]) for name in names if (found := re.fullmatch(r"fedort/(\d+)", name)))
    _numbers = itertools.count(max(next(_numbers), max(taken, default=0) + 1))


def is_fresh(value: Value) -> bool:
    """Whether one of our nodes makes it, and it has been given no name that means something."""
    return value.producer() is not None and bool(re.fullmatch(r"fedort/\d+", value.name or ""))


def make_node(
    op_type: str, inputs: Sequence[Operand], outputs: int = 1, domain: str = "", **attributes: Any
) -> ir.Node:
    """Append a node, and return the node itself."""
    node: ir.Node = make_outputs(op_type, inputs, outputs, domain, **attributes)[0].producer()
    return node


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute(node, name) for name in node.attributes}


def set_attributes(node: ir.Node, values: Mapping[str, Any]) -> None:
    """Set a node's attributes. None removes one."""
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

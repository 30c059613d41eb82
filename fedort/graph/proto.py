"""A graph in protobuf form as the builder's target, and the few edits that the engines make to one."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from fedort.core.arrays import Array
from fedort.graph.builder import Operand, Value, op


@dataclass(frozen=True)
class Symbol:
    """A value of a protobuf graph, by its name."""

    name: str

    def _apply(self, op_type: str, other: Operand) -> Value:
        return op(
            op_type, self, float(other) if isinstance(other, int) else other
        )  # all tensors here are floats

    __add__ = partialmethod(_apply, "Add")
    __sub__ = partialmethod(_apply, "Sub")
    __mul__ = partialmethod(_apply, "Mul")
    __truediv__ = partialmethod(_apply, "Div")


class ProtoGraph:
    """Appends to a graph. The names of new values start with `prefix`, which nothing else there may."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.graph = graph
        self._names = (f"{prefix}{number}" for number in itertools.count(1))

    def add_node(
        self, op_type: str, inputs: Sequence[Value], outputs: int, domain: str, attributes: Mapping[str, Any]
    ) -> list[Symbol]:
        names = [next(self._names) for _ in range(outputs)]
        reads = [value.name if value else "" for value in inputs]
        self.graph.node.append(helper.make_node(op_type, reads, names, domain=domain, **attributes))
        return [Symbol(name) for name in names]

    def add_constant(self, array: Array) -> Symbol:
        self.graph.initializer.append(numpy_helper.from_array(array, name := next(self._names)))
        return Symbol(name)

    def add_input(self, shape: tuple[int, ...], name: str = "", kind: int = TensorProto.FLOAT) -> Symbol:
        self.graph.input.append(helper.make_tensor_value_info(name := name or next(self._names), kind, shape))
        return Symbol(name)

    def add_output(self, value: Symbol, kind: int = TensorProto.FLOAT) -> None:
        self.graph.output.append(helper.make_tensor_value_info(value.name, kind, None))


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The graph's nodes, and those of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def take(entries: Any, chosen: Callable[[Any], bool]) -> list[Any]:
    """Remove the chosen entries of a repeated field, and return them."""
    places = [at for at, entry in enumerate(entries) if chosen(entry)]
    return [entries.pop(at) for at in reversed(places)][::-1]


def take_outputs(graph: onnx.GraphProto, chosen: Callable[[onnx.NodeProto], bool]) -> list[onnx.NodeProto]:
    """Remove the chosen nodes and the graph's outputs that they make, and return the nodes."""
    nodes = take(graph.node, chosen)
    names = {node.output[0] for node in nodes}
    take(graph.output, lambda output: output.name in names)
    return nodes


def drop_unused_nodes(graph: onnx.GraphProto) -> None:
    """Remove the nodes that no output needs. The nodes must be in order."""
    needed = {output.name for output in graph.output}
    for at, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(filter(None, node.output)):
            del graph.node[at]
        else:
            inner = (each for attribute in node.attribute for each in all_nodes(attribute.g))
            needed.update(node.input, *(each.input for each in inner))

"""A graph in protobuf form as the builder's target, and the few edits that the engines make to one."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from fedort.core.arrays import Array
from fedort.graph.builder import IR_VERSION, OPSET, Value


@dataclass(frozen=True)
class Symbol:
    """A value of a protobuf graph, by its name."""

    name: str


class ProtoGraph:
    """Appends to a graph. The names of new values start with `prefix`, which nothing else there may."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.graph = graph
        self._names = (f"{prefix}{number}" for number in itertools.count(1))

    def add_node(
        self, op_type: str, inputs: Sequence[Value], outputs: int, domain: str, attributes: Mapping[str, Any]
    ) -> list[Symbol]:
        names = [next(self._names) for _ in range(outputs)]
        given = [value.name if value else "" for value in inputs]
        self.graph.node.append(helper.make_node(op_type, given, names, domain=domain, **attributes))
        return [Symbol(name) for name in names]

    def add_constant(self, array: Array) -> Symbol:
        self.graph.initializer.append(numpy_helper.from_array(array, name := next(self._names)))
        return Symbol(name)

    def add_input(
        self, shape: tuple[int | None, ...] | None, name: str, kind: int = TensorProto.FLOAT
    ) -> Symbol:
        self.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return Symbol(name)

    def add_output(self, value: Symbol, kind: int = TensorProto.FLOAT) -> None:
        self.graph.output.append(helper.make_tensor_value_info(value.name, kind, None))

    def name_output(self, value: Symbol, name: str, kind: int = TensorProto.FLOAT) -> None:
        """Make the result of the last node an output of that name."""
        assert self.graph.node[-1].output == [value.name]
        self.graph.node[-1].output[0] = name
        self.add_output(Symbol(name), kind)


def empty_model() -> onnx.ModelProto:
    graph, opsets = helper.make_graph([], "fedort", [], []), [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)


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


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, in its subgraphs too."""
    yield from node.input
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from (name for inner in attribute.g.node for name in reads(inner))
            yield from (output.name for output in attribute.g.output)


def dependents(graph: onnx.GraphProto, sources: Iterable[str], stops: Collection[str] = ()) -> set[str]:
    """These values and all that are computed from them, but not through operators in `stops`."""
    found = set(sources)
    for node in graph.node:
        if node.op_type not in stops and not found.isdisjoint(reads(node)):
            found.update(filter(None, node.output))
    return found


def rename_reads(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Make a node read other values, in its subgraphs too."""
    node.input[:] = [names.get(name, name) for name in node.input]
    for attribute in node.attribute:
        for inner in attribute.g.node:
            rename_reads(inner, names)
        for output in attribute.g.output:
            output.name = names.get(output.name, output.name)


def drop_unused(graph: onnx.GraphProto, spared: Collection[str] = ()) -> None:
    """Remove the nodes, initializers and inputs that no output needs. The nodes must be in order."""
    needed = {*spared, *(output.name for output in graph.output)}
    for at, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(filter(None, node.output)):
            del graph.node[at]
        else:
            needed.update(reads(node))
    for entries in graph.initializer, graph.input:
        take(entries, lambda entry: entry.name not in needed)

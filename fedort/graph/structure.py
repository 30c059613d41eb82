"""Walking and editing a graph's structure."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.graph.builder import Value, op
from fedort.graph.nodes import building, describe, fresh_name, is_fresh, make_node

# These move values about and change none.
RESHAPES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
REARRANGEMENTS = RESHAPES | {"Transpose", "Cast"}


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    return (found.as_graph() for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH)


def captured(node: ir.Node) -> list[Value]:
    """The outer values that a node's subgraphs read."""
    found: dict[Value, None] = {}
    for graph in subgraphs(node):
        used = [*(value for inner in graph for value in operands(inner)), *graph.outputs]
        found |= dict.fromkeys(value for value in used if value is not None and value.graph is not graph)
    return list(found)


def operands(node: ir.Node) -> list[Value]:
    return [*node.inputs, *captured(node)]


def upstream(values: Iterable[Value]) -> set[ir.Node]:
    """The nodes that are needed to compute these values."""
    needed: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is not None and (node := value.producer()) is not None and node not in needed:
            needed.add(node)
            pending += operands(node)
    return needed


def prune(graph: ir.Graph) -> None:
    """Sort the nodes, and drop the nodes and initializers that no output needs."""
    _drop_unused(graph)
    graph.sort()  # and its subgraphs


def _drop_unused(graph: ir.Graph) -> None:
    needed = upstream(graph.outputs)
    for node in graph:
        if node not in needed:
            discard(node)
        else:
            for inner in subgraphs(node):
                _drop_unused(inner)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output() and not value.is_graph_input():
            del graph.initializers[name]


def discard(node: ir.Node) -> None:
    for graph in subgraphs(node):
        for inner in graph:
            discard(inner)
    for at in range(len(node.inputs)):
        node.replace_input_with(at, None)
    assert node.graph is not None
    node.graph.remove(node)


def replace(old: Value, new: Value) -> None:
    """Make everything that read `old` read `new`. The name carries over, for the self-check to go by."""
    if old.is_graph_output():
        with building(old.graph):
            output = op.Identity(new)
        name, old.name = old.name, fresh_name()
        output.name, output.type, output.shape = name, old.type, old.shape
        for at, value in enumerate(old.graph.outputs):
            if value is old:
                old.graph.outputs[at] = output
    elif old.name and is_fresh(new) and new.graph is old.graph:
        old.name, new.name = new.name, old.name
    old.replace_all_uses_with(new)


def redirect(uses: Iterable[tuple[ir.Node, int]], new: Value) -> None:
    for node, at in uses:
        node.replace_input_with(at, new)


def inline(graph: ir.Graph, inputs: Sequence[Value]) -> list[Value]:
    """Copy a graph into the one being built, and return what stands for its outputs."""
    copy = graph.clone(allow_outer_scope_values=True)
    values: dict[Value, Value] = dict(zip(copy.inputs, inputs, strict=True))
    for value in copy.initializers.values():
        values[value] = make_node("Constant", [], value=value.const_value).outputs[0]
    for node, original in zip(copy, graph, strict=True):
        operands_now = [values.get(value, value) for value in node.inputs]
        for inner in (inner for body in subgraphs(node) for inner in body.all_nodes()):
            for at, outer in enumerate(inner.inputs):
                inner.replace_input_with(at, values.get(outer, outer))
        made = make_node(node.op_type, operands_now, len(node.outputs), node.domain, **node.attributes)
        made.meta.update(original.meta, origin=_origin(original) or made.meta["origin"])
        for old, new in zip(node.outputs, made.outputs, strict=True):
            values[old], new.name = new, old.name and new.name
        for at in range(len(node.inputs)):
            node.replace_input_with(at, None)
    return [values.get(value, value) for value in copy.outputs]


def _origin(node: ir.Node) -> str | None:
    """How to describe a copy of the node, if it has a name or an origin that its user would know."""
    is_known = node.meta.get("origin") or not (node.name or "node_").startswith(("node_", "fedort/"))
    return describe(node) if is_known else None


def literal(value: Value) -> Array | None:
    """The array of an initializer or a Constant node, before anything has been run."""
    while value is not None and (node := value.producer()) and node.op_type in ("Identity", "Cast"):
        value = node.inputs[0]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def add_initializer(graph: ir.Graph, name: str, array: Array) -> Value:
    value = ir.Value(name=name)
    set_array(value, array)
    graph.register_initializer(value)
    return value


def set_array(value: Value, array: Array) -> None:
    value.const_value = ir.tensor(array, name=value.name)
    value.dtype, value.shape = value.const_value.dtype, ir.Shape(array.shape)


def unused_name(graph: ir.Graph, wanted: str) -> str:
    taken = ir.convenience.create_value_mapping(graph)
    return next(name for count in range(len(taken) + 1) if (name := wanted + "_" * count) not in taken)


def data_inputs(graph: ir.Graph) -> list[Value]:
    return [value for value in graph.inputs if value.name not in graph.initializers]


def cloned(model: ir.Model) -> ir.Model:
    """An independent copy. onnx-ir's own shares each value's type, so that changing one changes both."""
    copy = model.clone()
    for graph in copy.graphs():
        for value in [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]:
            value.type = deepcopy(value.type)
    return copy


def keeping(model: ir.Model, outputs: Sequence[str]) -> ir.Model:
    """A copy with only these values as outputs."""
    copy = cloned(model)
    values = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    copy.graph.outputs[:] = [values[name] for name in outputs]
    prune(copy.graph)
    return copy

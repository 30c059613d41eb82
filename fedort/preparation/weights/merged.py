"""Give back their own initializers to weights that an exporter merged or hid.

These edits are made to the user's graph, so the export has a place for each trained value.
"""

from collections.abc import Container

import onnx_ir as ir

from fedort.core.errors import listing
from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building
from fedort.graph.structure import add_initializer, data_inputs, discard, redirect, set_array, unused_name
from fedort.preparation.weights.roles import Inventory


def _is_float_initializer(value: Value) -> bool:
    return value is not None and value.is_initializer() and value.const_value.dtype.is_floating_point()


def _own_initializer(graph: ir.Graph, node: ir.Node, tensor: ir.TensorProtocol) -> None:
    """Replace a node with an initializer of its output's name."""
    output, is_inner = node.outputs[0], node.graph is not graph
    discard(node)
    name, output.name = str(output.name), None
    name = unused_name(graph, name) if is_inner else name  # two branches may use one name
    output.replace_all_uses_with(add_initializer(graph, name, tensor.numpy()))


def separate_identities(graph: ir.Graph) -> dict[str, str]:
    """Give each Identity of a weight an initializer of its own.

    PyTorch stores equal tensors once, and reaches the others through Identity. Returns copy: source.
    """
    copies = {}
    for node in graph:
        source, output = node.inputs[0] if node.inputs else None, node.outputs[0] if node.outputs else None
        if (
            node.op_type == "Identity"
            and _is_float_initializer(source)
            and output
            and not output.is_graph_output()
        ):
            assert source is not None and source.const_value is not None
            if len(source.uses()) > 1 and not _is_one_layer(source, output):
                copies[str(output.name)] = str(source.name)
                _own_initializer(graph, node, source.const_value)
    return copies


def _is_one_layer(source: Value, copy: Value) -> bool:
    """Whether a weight and its copy belong to one layer.

    A layer that is called twice has its weight copied, but adds the very same bias both times.
    """

    def biases(weight: Value) -> set[Value]:
        products = [node.outputs[0] for node in weight.consumers() if node.op_type == "MatMul"]
        sums = [node for product in products for node in product.consumers() if node.op_type == "Add"]
        return {value for node in sums for value in node.inputs if _is_float_initializer(value)}

    return bool(biases(source) & biases(copy))


def separate_statistics(graph: ir.Graph) -> int:
    """Give each BatchNorm running statistics of its own.

    In an untrained model the running mean equals the bias, and the dynamo exporter stores only one.
    """
    count = 0
    for node in graph:
        for at, suffix in (
            ((3, "running_mean"), (4, "running_var")) if node.op_type == "BatchNormalization" else ()
        ):
            shared = node.inputs[at]
            if _is_float_initializer(shared) and shared is not None and shared.const_value is not None:
                one_layer = all(
                    index == at and other.inputs[1:3] == node.inputs[1:3] for other, index in shared.uses()
                )
                if not one_layer:
                    name = unused_name(graph, f"{node.outputs[0].name}.{suffix}")
                    node.replace_input_with(at, add_initializer(graph, name, shared.const_value.numpy()))
                    count += 1
    return count


def merge_example_copies(graph: ir.Graph) -> int:
    """Keep one copy of each class token.

    For a fixed batch, the dynamo exporter stores a class token once for each example.
    """
    batches = {value.shape[0] for value in data_inputs(graph) if value.shape}
    copied = [value for value in graph.initializers.values() if _is_copied_token(value, batches)]
    for value in copied:
        _keep_first_copy(graph, value)
    return len(copied)


def _is_copied_token(value: Value, batches: Container[object]) -> bool:
    if not _is_float_initializer(value) or value.is_graph_input():
        return False
    array, nodes = value.const_value.numpy(), value.consumers()
    if array.ndim < 2 or len(array) < 2 or len(array) not in batches or not nodes:
        return False
    joined = all(node.op_type == "Concat" and attribute(node, "axis") % array.ndim for node in nodes)
    return joined and bool((array == array[0]).all() and array.min() != array.max())


def _keep_first_copy(graph: ir.Graph, value: Value) -> None:
    array, readers = value.const_value.numpy(), value.uses()
    set_array(value, array[:1])
    with building(graph):
        redirect(readers, op.Tile(value, [len(array)] + [1] * (array.ndim - 1)))
    graph.sort()


def hoist_initializers(graph: ir.Graph) -> int:
    """Move the float initializers of branches and loops to the top, where they can be parameters."""
    inner = [v for body in graph.subgraphs() for v in body.initializers.values() if _is_float_initializer(v)]
    movable: list[Value] = [
        value for value in inner if not (value.is_graph_input() or value.is_graph_output())
    ]
    for value in movable:
        del value.graph.initializers[value.name]
        name, value.name = str(value.name), None
        value.name = unused_name(graph, name)  # two branches may use one name
        graph.register_initializer(value)
    return len(movable)


def lift_constants(graph: ir.Graph) -> int:
    """Turn Constant nodes into initializers, if the model has none.

    Some converters keep every weight in a Constant node. Beside initializers, those are just literals.
    """
    if any(_is_float_initializer(value) for value in graph.initializers.values()):
        return 0
    count = 0
    for node in list(graph.all_nodes()):
        tensor = ir.convenience.get_const_tensor(node.outputs[0]) if node.op_type == "Constant" else None
        if tensor is not None and tensor.dtype.is_floating_point() and not node.outputs[0].is_graph_output():
            _own_initializer(graph, node, tensor)
            count += 1
    return count


def merged_without_trace(inventory: Inventory) -> list[str]:
    """A warning about constant-filled weights that several layers share."""
    shared = [
        entry.name
        for entry in inventory.values()
        if entry.role == "weight"
        and len({use.node for use in entry.uses if use.kind in ("scale", "shift", "bias")}) > 1
        and entry.array.min() == entry.array.max()
    ]
    if not shared:
        return []
    return [
        f"several layers share {listing(shared, 3)}, and will train it as one. If the exporter merged an "
        "untrained model's equal weights, export again with optimize=False"
    ]

"""Give the user's graph a new classifier, in the graph's own opset."""

import math

import numpy as np
import onnx_ir as ir

from fedort.config.settings import Head
from fedort.core.errors import listing, suggestion
from fedort.core.randomness import generator
from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building
from fedort.graph.serialization import inferred
from fedort.graph.structure import (
    REARRANGEMENTS,
    add_initializer,
    data_inputs,
    literal,
    prune,
    set_array,
    unused_name,
)
from fedort.preparation.inputs import fixed_size
from fedort.preparation.outputs import before_post_processing
from fedort.preparation.refusal import Refusal
from fedort.preparation.weights.initialization import uniform

# What may stand between the last layer and the output.
_AFTER_HEAD = REARRANGEMENTS | {
    "Softmax", "LogSoftmax", "Sigmoid", "Relu", "Dropout", "GlobalAveragePool", "ReduceMean", "Resize",
}  # fmt: skip


def new_head(model: ir.Model, head: Head, seed: int) -> list[str]:
    """Give the model a new classifier, and return the names of its initializers."""
    graph = model.graph
    inner = {v.name: v for node in graph for v in node.outputs if v.name and not v.is_graph_output()}
    if head.output in inner:  # what follows it was made for the old classes
        graph.outputs[:] = [inner[head.output]]
    outputs = {value.name: value for value in graph.outputs}
    if head.output is None and len(outputs) > 1:
        raise Refusal(f"model.head.output must say which output to use: {listing(outputs)}")
    if head.output not in (None, *outputs):
        hint = suggestion(head.output or "", map(str, outputs))
        raise Refusal(f"model.head.output: there is no output {head.output}; {hint}")
    output, random = outputs[head.output] if head.output else graph.outputs[0], generator(seed, "head")
    if head.output in inner or (head.pool and _features(output) is None):
        found = inferred(model)[str(output.name)]
        output.type, output.shape = found.type, found.shape
    if output.dtype and not output.dtype.is_floating_point():
        scores = next(iter(before_post_processing(graph)), "NAME")
        raise Refusal(
            f"model.head: {output.name} is not a float tensor; name the scores before it, "
            f'as in head = {{ classes = {head.classes}, output = "{scores}" }}'
        )
    weights = (
        _append(graph, output, head, random) if head.pool else _resize(graph, output, head.classes, random)
    )
    prune(graph)
    return [str(weight.name) for weight in weights]


def _resize(graph: ir.Graph, output: Value, classes: int, random: np.random.Generator) -> list[Value]:
    """Draw the last layer afresh in its new size. Its initializers keep their names."""
    node, tail = output.producer(), []
    while node is not None and node.op_type in _AFTER_HEAD:
        tail.append(node)
        node = node.inputs[0].producer()
    bias = None
    if node is not None and node.op_type == "Add":
        tail.append(node)
        bias, product = sorted(node.inputs, key=lambda value: not value.is_initializer())
        node = product.producer()
    if node is None or node.op_type not in ("Gemm", "MatMul", "Conv") or attribute(node, "group", 1) != 1:
        raise Refusal(
            f"model.head: output {output.name} does not come from a Gemm, MatMul or Conv; "
            f"{_pool_hint(output)}"
        )
    weight, axis = node.inputs[1], 0 if node.op_type == "Conv" or attribute(node, "transB") else -1
    if (flip := weight.producer()) is not None and flip.op_type == "Transpose":
        weight, axis = flip.inputs[0], -1 - axis
        tail.append(flip)
    weights = [weight, *(value for value in [*node.inputs[2:], bias] if value is not None)]
    if not all(value.is_initializer() and len(value.uses()) == 1 for value in weights):
        raise Refusal(f"model.head: the last layer's weights are shared or computed; {_pool_hint(output)}")

    shape = list(weight.const_value.shape)
    before, shape[axis] = shape[axis], classes
    for value in weights:
        old = value.const_value.numpy()
        sizes = shape if value is weight else _with_classes(list(old.shape), before, classes)
        set_array(value, uniform(random, tuple(sizes), math.prod(shape) // classes).astype(old.dtype))
    _retell_shapes(graph, [node, *tail], output, before, classes)
    return weights


def _retell_shapes(graph: ir.Graph, nodes: list[ir.Node], output: Value, before: int, classes: int) -> None:
    declared = None if output.shape is None else list(output.shape)
    for node in nodes:
        node.outputs[0].shape = None
        if node.op_type == "Reshape" and (target := literal(node.inputs[1])) is not None:
            with building(graph):
                node.replace_input_with(
                    1, op.Identity(np.array(_with_classes(target.tolist(), before, classes)))
                )
    if declared is not None:
        output.shape = ir.Shape(_with_classes(declared, before, classes))


def _with_classes(sizes: list[Value], before: int, classes: int) -> list[Value]:
    """An output's shape with the new number of classes.

    The class axis is axis 1 of an image, and otherwise the last with the old size.
    """
    axes = [axis for axis, size in enumerate(sizes) if size == before]
    chosen = 1 if len(sizes) > 3 and 1 in axes else max(axes, default=None)
    return [classes if axis == chosen else size for axis, size in enumerate(sizes)]


def _features(output: Value) -> int | None:
    sizes = list(output.shape or ())
    return fixed_size(sizes[1 if len(sizes) > 3 else -1]) if len(sizes) >= 2 else None


def _pools(output: Value) -> list[str]:
    """The kinds of pooling that suit an output: any for tokens, the mean for pixels, none for a vector."""
    axes = 3 if output.shape is None else len(output.shape)
    return ["mean", "first", "none"] if axes == 3 else ["mean" if axes > 3 else "none"]


def _choices(output: Value) -> str:
    return " or ".join(f'"{pool}"' for pool in _pools(output))


def _pool_hint(output: Value) -> str:
    return f"to add a layer after the output instead, set model.head.pool to {_choices(output)}"


def _append(graph: ir.Graph, output: Value, head: Head, random: np.random.Generator) -> list[Value]:
    """Pool the output and add a linear layer, whose output `logits` takes its place."""
    sizes = list(output.shape or ())
    is_image = len(sizes) > 3
    if (features := _features(output)) is None:
        raise Refusal(
            f"model.head: output {output.name} must declare how many features it has; "
            "give it a shape in the file, or let model.head.output name an inner tensor"
        )
    if head.pool not in _pools(output) or (is_image and head.mask):
        raise Refusal(
            f'model.head: pool = "{head.pool}"{" with a mask" * bool(head.mask)} does not suit an output '
            f"with {len(sizes)} axes; set model.head.pool to {_choices(output)}, without a mask"
        )
    weight, bias = (
        add_initializer(
            graph, unused_name(graph, name), uniform(random, shape, features).astype(output.dtype.numpy())
        )
        for name, shape in (("head.weight", (features, head.classes)), ("head.bias", (head.classes,)))
    )
    with building(graph):
        logits = op.MatMul(_pooled(graph, output, head, is_image), weight) + bias
    graph.outputs[graph.outputs.index(output)] = logits
    logits.name, logits.type = unused_name(graph, "logits"), output.type
    logits.shape = ir.Shape([*(sizes[:-1] if head.pool == "none" else sizes[:1]), head.classes])
    return [weight, bias]


def _pooled(graph: ir.Graph, x: Value, head: Head, is_image: bool) -> Value:
    """The pooled output, in operators that every opset spells alike."""
    if head.pool != "mean":
        return x if head.pool == "none" else op.Gather(x, 0, axis=1)
    if head.mask is None:
        return op.Flatten(op.GlobalAveragePool(x if is_image else op.Transpose(x, perm=[0, 2, 1])))
    inputs = {str(value.name): value for value in data_inputs(graph)}
    if head.mask not in inputs:
        raise Refusal(f"model.head.mask: there is no input {head.mask}; {suggestion(head.mask, inputs)}")
    row = op.Reshape(op.Cast(inputs[head.mask], to=x.dtype), [0, 1, -1])
    return op.Flatten(op.MatMul(row, x) / op.MatMul(row, op.Transpose(row, perm=[0, 2, 1])))

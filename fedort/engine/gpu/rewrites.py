"""Spells some nodes with other operators, so that a graph stays on the GPU. It computes the same.

Without a word, ORT gives the CPU any node that the GPU has no kernel for, and copies its values both ways.
"""

import itertools
from collections.abc import Callable, Collection
from functools import reduce

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fedort.engine.gpu import windows
from fedort.engine.gpu.node import Known, Node
from fedort.engine.gpu.opset import use_oldest_opset
from fedort.graph.builder import Value, building_into, op
from fedort.graph.proto import ProtoGraph, all_nodes, rename_reads

# Returns the values that replace the node's outputs, or None to keep it.
Rule = Callable[[Node], Value | list[Value] | None]

_ORT = "com.microsoft"
_DIGIT = 2**8  # the base in which numbers are looked up for BitwiseXor


def for_gpu(model: onnx.ModelProto, lacks: Collection[str]) -> onnx.ModelProto:
    """A copy of the model for a GPU that lacks these kernels."""
    (copy := onnx.ModelProto()).CopyFrom(model)
    rules = [
        *_ALWAYS,
        *((name.partition(".")[0], rule) for name, rule in _IF_LACKING.items() if name in lacks),
    ]
    known, prefixes = Known(model), (f"fedort/gpu{number}/" for number in itertools.count())
    for op_type, rule in rules:
        subgraphs = [a.g for node in all_nodes(copy.graph) for a in node.attribute if a.HasField("g")]
        for graph in [*reversed(subgraphs), copy.graph]:
            if any(node.op_type == op_type for node in graph.node):
                _apply(op_type, rule, ProtoGraph(graph, next(prefixes)), known)
    if all(entry.domain != _ORT for entry in copy.opset_import):
        copy.opset_import.append(helper.make_opsetid(_ORT, 1))
    use_oldest_opset(copy)
    return copy


def _apply(op_type: str, rule: Rule, target: ProtoGraph, known: Known) -> None:
    graph, nodes = target.graph, list(target.graph.node)
    del graph.node[:]
    with building_into(target):
        for node in nodes:
            start, results = len(graph.node), rule(Node(node, known)) if node.op_type == op_type else None
            if results is None:
                graph.node.append(node)
                continue
            # The new nodes take over the names. With an Identity between, ORT's optimizer can lose a value.
            values: list[Value] = results if isinstance(results, list) else [results]
            names = {value.name: name for value, name in zip(values, node.output, strict=False) if name}
            for made in graph.node[start:]:
                rename_reads(made, names)
                made.output[:] = [names.get(name, name) for name in made.output]


def _gelu(node: Node) -> Value:
    """ORT's own operators, with which the graph needs no opset 20."""
    return op("FastGelu" if node("approximate") == b"tanh" else "Gelu", node.x, domain=_ORT)


def _reduce_truths(node: Node) -> Value | None:
    """Before opset 20, ReduceMax and ReduceMin take only numbers."""
    if node.type != TensorProto.BOOL:
        return None
    numbers = op.Cast(node.x, to=TensorProto.FLOAT)
    return op.Greater(op(node.op_type, numbers, *node.inputs[1:], **node.attributes), 0.5)


def _sum(node: Node) -> Value:
    return reduce(op.Add, node.inputs) if len(node.inputs) > 1 else op.Identity(node.x)


def _log_softmax(node: Node) -> Value:
    axes = [node("axis", -1)]
    shifted = op.Sub(node.x, op.ReduceMax(node.x, axes))
    return op.Sub(shifted, op.Log(op.ReduceSum(op.Exp(shifted), axes)))


def _constant_of_shape(node: Node) -> Value | None:
    value = numpy_helper.to_array(node("value")) if node("value") else np.zeros(1, np.float32)
    return op.Expand(value.reshape(()), node.x) if value.dtype == np.float32 else None


def _sign(node: Node) -> Value | None:
    if node.type != TensorProto.FLOAT:
        return None
    return op.Where(op.Greater(node.x, 0.0), 1.0, op.Where(op.Less(node.x, 0.0), -1.0, node.x))


def _batch_norm(node: Node) -> Value | None:
    """WebGPU's kernel mistakes the channels of an input with two axes, so each is given three."""
    if any(node.outputs[1:]):
        return None
    y = op.BatchNormalization(op.Reshape(node.x, [0, 0, -1]), *node.inputs[1:], **node.attributes)
    return op.Reshape(y, op.Shape(node.x))


def _is_nan(node: Node) -> Value | None:
    return op.Not(op.GreaterOrEqual(node.x, -np.inf)) if node.type == TensorProto.FLOAT else None


def _size(node: Node) -> Value:
    return op.ReduceProd(op.Shape(node.x), keepdims=0)


def _or(node: Node) -> Value:
    return op.Not(op.And(*map(op.Not, node.inputs)))


def _shift(node: Node) -> Value | None:
    """A shift to the right, as a division."""
    if node("direction") != b"RIGHT" or (places := node.constant(1)) is None or places.dtype != np.uint32:
        return None
    return op.Div(node.x, np.uint32(1) << places)


def _xor(node: Node) -> Value | None:
    """The hash behind dropout has this. Each pair of digits is looked up in a table."""
    if node.type != TensorProto.INT32:
        return None
    digits = np.arange(_DIGIT, dtype=np.uint32)
    table, base = op.Identity((digits[:, None] ^ digits).ravel()), np.uint32(_DIGIT)
    a, b = (op.Cast(value, to=TensorProto.UINT32) for value in node.inputs)
    terms = []
    for place in range(4):
        higher = op.Div(a, base), op.Div(b, base)
        low_a, low_b = (op.Sub(value, op.Mul(high, base)) for value, high in zip((a, b), higher, strict=True))
        found = op.Gather(table, op.Cast(op.Add(op.Mul(low_a, base), low_b), to=TensorProto.INT32))
        terms.append(op.Mul(found, np.uint32(_DIGIT**place)))
        a, b = higher
    return op.Cast(reduce(op.Add, terms), to=TensorProto.INT32)


_IF_LACKING: dict[str, Rule] = {
    "BatchNormalization.Matrix": _batch_norm,
    "BitShift": _shift,
    "BitwiseXor": _xor,
    "ConstantOfShape": _constant_of_shape,
    "IsNaN": _is_nan,
    "LogSoftmax": _log_softmax,
    "MaxPool.Indices": windows.max_pool_indices,
    "Or": _or,
    "Sign": _sign,
    "Size": _size,
    "Sum": _sum,
}
_ALWAYS: list[tuple[str, Rule]] = [
    ("Gelu", lambda node: None if node.domain else _gelu(node)),
    ("ReduceMax", _reduce_truths),
    ("ReduceMin", _reduce_truths),
    ("Conv", windows.conv),
    ("ConvGrad", windows.conv_grad),
    ("ConvTranspose", windows.conv_transpose),
    ("MaxPool", windows.max_pool),
    ("AveragePool", windows.average_pool),
]

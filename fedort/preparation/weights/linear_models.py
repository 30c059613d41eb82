"""scikit-learn's linear models keep their weights in attributes, where training cannot reach them.

This edit is made to the user's graph, so it uses only operators that every opset spells alike.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building, describe
from fedort.graph.structure import add_initializer, discard, replace, unused_name

_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def spell_out_linear_models(graph: ir.Graph) -> int:
    """Replace scikit-learn's linear operators with a Gemm on initializers `coef` and `intercept`."""
    nodes = [node for node in graph if _is_linear_model(node)]
    for node in nodes:
        for later in node.outputs[-1].consumers():
            if later.op_type == "Normalizer" and attribute(later, "norm") == "L1":
                _swap(graph, later, _shares)
        _swap(graph, node, _classifier if node.op_type == "LinearClassifier" else _regressor)
    if nodes:
        graph.sort()
    return len(nodes)


def _swap(graph: ir.Graph, node: ir.Node, spell: Callable[[ir.Graph, ir.Node], list[Value]]) -> None:
    with building(graph, describe(node)):
        for old, new in zip(node.outputs, spell(graph, node), strict=True):
            replace(old, new)
    discard(node)


def _is_linear_model(node: ir.Node) -> bool:
    if node.domain != "ai.onnx.ml" or _transform(node) not in _TRANSFORMS:
        return False
    if node.op_type == "LinearClassifier":  # runtimes disagree on one with fewer rows than classes
        return len(attribute(node, "intercepts", ())) == len(_labels(node))
    return node.op_type == "LinearRegressor"


def _regressor(graph: ir.Graph, node: ir.Node) -> list[Value]:
    scores = _layer(graph, node, *_weights(node, attribute(node, "targets", 1)))
    return [op(_TRANSFORMS[_transform(node)], scores)]


def _classifier(graph: ir.Graph, node: ir.Node) -> list[Value]:
    labels = _labels(node)
    coef, intercept = _weights(node, len(labels))
    if len(labels) == 2 and np.array_equal(coef[0], -coef[1]) and intercept[0] == -intercept[1]:
        score = _layer(graph, node, coef[1:], intercept[1:])  # a binary model has one row, stored twice
        scores = op.Concat(op.Neg(score), score, axis=1)
    else:
        scores = _layer(graph, node, coef, intercept)
    table = ir.val(unused_name(graph, "classes"), const_value=ir.tensor(labels))
    graph.register_initializer(table)
    return [
        op.Gather(table, op.ArgMax(scores, axis=1, keepdims=0)),
        op(_TRANSFORMS[_transform(node)], scores),
    ]


def _shares(_: ir.Graph, node: ir.Node) -> list[Value]:
    """The scores, normalized to sum to one.

    A Softmax sums to one already, and the loss can only look through it if it comes last.
    """
    scores: Value = node.inputs[0]
    return [scores if _transform(scores.producer()) == "SOFTMAX" else op.LpNormalization(scores, p=1)]


def _layer(graph: ir.Graph, node: ir.Node, coef: Array, intercept: Array) -> Value:
    weight = add_initializer(graph, unused_name(graph, "coef"), coef)
    bias = add_initializer(graph, unused_name(graph, "intercept"), intercept)
    return op.Gemm(op.Cast(node.inputs[0], to=ir.DataType.FLOAT), weight, bias, transB=1)


def _weights(node: ir.Node, rows: int) -> tuple[Array, Array]:
    coef = np.array(attribute(node, "coefficients"), np.float32).reshape(rows, -1)
    return coef, np.array(attribute(node, "intercepts", [0] * rows), np.float32)


def _labels(node: ir.Node) -> list[str] | list[int]:
    return list(attribute(node, "classlabels_strings") or attribute(node, "classlabels_ints", ()))


def _transform(node: ir.Node) -> str:
    return str(attribute(node, "post_transform", "NONE"))

"""Finds the matrices that are only used as dense layers or embeddings, and their gradients' factors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx

from fedort.core.manifest import Manifest
from fedort.engine.probing import Shape
from fedort.graph.proto import attributes_of, reads
from fedort.store.bundle import GRADIENT

_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Term:
    """A part of a matrix's gradient: leftᵀ·right. In a lookup, each row of `left` repeats one index."""

    left: str
    right: str
    is_lookup: bool = False


@dataclass(frozen=True)
class InputLayer:
    """A matrix's only product, if that is with an input of the graph. Its rows are then known in advance."""

    source: str  # the input
    product: str
    is_left: bool  # which factor of the gradient the rows are


@dataclass(frozen=True)
class Factoring:
    """How a graph uses one matrix."""

    views: dict[str, bool]  # the values that are the matrix, each with whether it is transposed
    terms: list[Term]
    is_table: bool  # it is only looked up, so its left factor can stay a list of indices
    input_layer: InputLayer | None


class _Whole(Exception):
    """The weight must be held whole for each client."""


def find_factorings(
    graph: onnx.GraphProto, manifest: Manifest, shapes: Mapping[str, Shape]
) -> dict[str, Factoring]:
    makers = {name: node for node in graph.node for name in node.output}
    readers = defaultdict(list)
    for node in graph.node:
        for name in set(reads(node)):
            readers[name].append(node)
    found, data = {}, {value.name for value in graph.input} - {p.name for p in manifest.parameters}
    for weight in manifest.trainable:
        try:
            if len(weight.shape) == 2:
                views = dict(_views(weight.name, False, readers))
                terms = list(_terms(GRADIENT + weight.name, False, makers))
                users = [
                    n for view in views for n in readers[view] if n.op_type in ("Gemm", "MatMul", "Gather")
                ]
                is_table = all(node.op_type == "Gather" for node in users)
                first = _input_layer(users[0], terms[0], makers) if len(users) == len(terms) == 1 else None
                is_by_example = (
                    first and first.source in data and shapes[first.product][:-1] == shapes[first.source][:1]
                )
                found[weight.name] = Factoring(views, terms, is_table, first if is_by_example else None)
        except _Whole:
            continue
    return found


def gradient_terms(weight: str, makers: Mapping[str, onnx.NodeProto]) -> list[Term] | None:
    """The products that add up to a matrix's gradient, unless it is made in another way."""
    try:
        return list(_terms(GRADIENT + weight, False, makers))
    except _Whole:
        return None


def _input_layer(
    product: onnx.NodeProto, term: Term, makers: Mapping[str, onnx.NodeProto]
) -> InputLayer | None:
    def source(name: str) -> str:
        return source(makers[name].input[0]) if name in makers and makers[name].op_type in _RESHAPES else name

    rows, sides = source(product.input[0]), (source(term.left), source(term.right))
    if product.op_type == "Gather" or attributes_of(product).get("transA") or rows not in sides:
        return None
    return InputLayer(rows, product.output[0], rows == sides[0])


def _flips(node: onnx.NodeProto) -> bool:
    return node.op_type == "Transpose" and attributes_of(node).get("perm") != [0, 1]


def _views(
    name: str, flipped: bool, readers: Mapping[str, list[onnx.NodeProto]]
) -> Iterator[tuple[str, bool]]:
    yield name, flipped
    for node in readers[name]:
        places = [at for at, value in enumerate(node.input) if value == name]
        is_lookup = node.op_type == "Gather" and not flipped and attributes_of(node).get("axis", 0) in (0, -2)
        if node.op_type in ("Identity", "Transpose"):
            yield from _views(node.output[0], flipped != _flips(node), readers)
        elif not (
            is_lookup or node.op_type == "Shape" or (node.op_type in ("Gemm", "MatMul") and places == [1])
        ):
            raise _Whole


def _terms(name: str, flipped: bool, makers: Mapping[str, onnx.NodeProto]) -> Iterator[Term]:
    """Reads a gradient as the rules for Gemm, MatMul, Gather and Transpose write it."""
    if (node := makers.get(name)) is None:
        raise _Whole
    settings = {"transB": 0, "alpha": 1} | attributes_of(node)
    if node.op_type in ("Identity", "Transpose", "Sum"):
        for part in node.input:
            yield from _terms(part, flipped != _flips(node), makers)
    elif (
        node.op_type == "Gemm" and len(node.input) == 2 and settings == {"transA": 1, "transB": 0, "alpha": 1}
    ):
        yield Term(node.input[flipped], node.input[not flipped])
    elif node.op_type == "ScatterElements" and not flipped and settings.get("axis") == 0:
        sources = [makers[value].op_type if value in makers else "" for value in node.input[:2]]
        if sources != ["ConstantOfShape", "Expand"]:
            raise _Whole
        yield Term(node.input[1], node.input[2], is_lookup=True)
    else:
        raise _Whole

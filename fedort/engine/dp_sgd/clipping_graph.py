"""The graph that sums a batch's clipped gradients in one backward pass, derived from the gradient graph.

A weight's gradient ends in a sum over the batch. For a large matrix, each example's norm follows from that
sum's two factors, and the sum is then redone with the examples scaled (Goodfellow 2015; Bu et al. 2023).
For any other weight, the sum and all that follows it run for each example apart, as for a cohort's clients.
"""

import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import onnx
from onnx import TensorProto

from fedort.core.manifest import Manifest, Parameter
from fedort.engine.lockstep.batching import RULES, SAME_FOR_ALL, Batched, Site, Unsupported
from fedort.engine.lockstep.factoring import Term, gradient_terms
from fedort.engine.probing import Shape
from fedort.graph.builder import Value, building_into, op
from fedort.graph.proto import ProtoGraph, Symbol, dependents, drop_unused
from fedort.store.bundle import CONV_GRAD, GRADIENT, LOSS_GRADIENT

SCALES = "fedort/example_scales"  # an input: what turns each example's part of the gradient into its own
NORM = "fedort/clip_norm"  # another
NORMS = "fedort/example_norms"  # an output, beside the sum for each weight:
CLIPPED = "fedort/clipped/"
PROBED = 2, 3  # the sizes of the two batches whose shapes are given
_FREE_ROWS = 256  # that an example is taken to have in a product, if its length is free
_TO_THE_END = 2**62

Clipper = tuple[
    Value, Callable[[Value], Value]
]  # the examples' squared norms, and the sum given their factors


def clipping_graph(
    model: onnx.ModelProto, manifest: Manifest, shapes: Sequence[Mapping[str, Shape]], has_free_axes: bool
) -> tuple[onnx.ModelProto, int]:
    """The graph, and how many values of gradients it holds for each example. Raises Unsupported."""
    (result := onnx.ModelProto()).CopyFrom(model)
    del result.graph.output[:]
    with building_into(target := ProtoGraph(result.graph, "fedort/per_example/")):
        scales, norm = target.add_input((None,), SCALES), target.add_input((), NORM)
        examples = _PerExample(model.graph, shapes, op.Shape(scales), has_free_axes)
        clippers = {weight.name: examples.clipper(weight) for weight in manifest.trainable}
        squares = op.Max(op.Sum(*(squares for squares, _ in clippers.values())), 0.0)
        target.name_output(op.Mul(op.Sqrt(squares), scales), NORMS)
        factors = op.Mul(scales, op.Div(norm, op.Max(Symbol(NORMS), norm)))
        for name, (_, total) in clippers.items():
            target.name_output(op.Identity(total(factors)), CLIPPED + name)
    drop_unused(result.graph)
    return result, examples.held


class _PerExample:
    """Builds the values that stand for a gradient graph's own, with a first axis for the examples."""

    def __init__(
        self, graph: onnx.GraphProto, shapes: Sequence[Mapping[str, Shape]], count: Value, has_free_axes: bool
    ) -> None:
        self._makers = {name: node for node in graph.node for name in node.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._backward = dependents(graph, [LOSS_GRADIENT], stops=SAME_FOR_ALL)
        (self._shapes, self._larger), self._count, self._has_free_axes = shapes, count, has_free_axes
        self._known: dict[str, Batched] = {}
        self.held = 0

    def clipper(self, weight: Parameter) -> Clipper:
        terms = gradient_terms(weight.name, self._makers) if len(weight.shape) == 2 else None
        if terms and self._is_worth_factoring(weight, terms):
            return self._factored(weight, terms)
        if not (gradient := self._value(GRADIENT + weight.name)).per_client:
            raise Unsupported(f"the gradient of {weight.name} is no sum over the examples")
        self.held += weight.size
        rows = op.Reshape(gradient.value, [0, -1])
        return op.ReduceSumSquare(rows, [1], keepdims=0), lambda factors: op.MatMul(factors, rows)

    def _is_worth_factoring(self, weight: Parameter, terms: list[Term]) -> bool:
        if any(self._batch_axis(side) != 0 for term in terms for side in (term.left, term.right)):
            return False
        rows = sum(self._shapes[term.right][0] // PROBED[0] for term in terms)
        rows = max(rows, _FREE_ROWS) if rows > len(terms) and self._has_free_axes else rows
        return any(term.is_lookup for term in terms) or rows * sum(weight.shape) < weight.size

    def _factored(self, weight: Parameter, terms: list[Term]) -> Clipper:
        """‖Σ LᵀR‖² is the sum, over all pairs of rows, of their overlap in L times their overlap in R."""
        rights = [self._value(term.right).value for term in terms]
        lefts = [self._value(term.left).value for term in terms]
        for at in (at for at, term in enumerate(terms) if term.is_lookup):
            indices = op.Cast(op.Slice(lefts[at], [0], [1], [2]), to=TensorProto.INT64)
            lefts[at] = op.Mod(indices, weight.shape[0])

        def overlaps(a: int, b: int) -> Value:
            if not terms[a].is_lookup:
                return (
                    _swapped(overlaps(b, a))
                    if terms[b].is_lookup
                    else op.MatMul(lefts[a], _swapped(lefts[b]))
                )
            if terms[b].is_lookup:
                return op.Cast(op.Equal(lefts[a], _swapped(lefts[b])), to=TensorProto.FLOAT)
            return op.GatherND(_swapped(lefts[b]), lefts[a], batch_dims=1)

        def squares(a: int, b: int) -> Value:
            products = op.Mul(overlaps(a, b), op.MatMul(rights[a], _swapped(rights[b])))
            return op.Mul(op.ReduceSum(products, [1, 2], keepdims=0), 1.0 if a == b else 2.0)

        def part(term: Term, right: Value, factors: Value) -> Value:
            scaled = op.Flatten(op.Mul(right, op.Reshape(factors, [-1, 1, 1])), axis=2)
            left = op.Flatten(self._value(term.left).value, axis=2)
            if not term.is_lookup:
                return op.Gemm(left, scaled, transA=1)
            zeros = op.ConstantOfShape(weight.shape)
            return op.ScatterElements(zeros, left, scaled, axis=0, reduction="add")

        pairs = itertools.combinations_with_replacement(range(len(terms)), 2)
        return op.Sum(*itertools.starmap(squares, pairs)), lambda factors: reduce(
            op.Add, (part(term, right, factors) for term, right in zip(terms, rights, strict=True))
        )

    def _value(self, name: str) -> Batched:
        if name in self._known:
            return self._known[name]
        rank, node = len(self._shapes[name]), self._makers.get(name)
        if (axis := self._batch_axis(name)) is not None:
            self._known[name] = Batched(self._split(name, axis), rank)
        elif node is None or name not in self._backward:
            self._known[name] = Batched(Symbol(name), rank, per_client=False)
        elif recipe := next((entry.value for entry in node.metadata_props if entry.key == CONV_GRAD), None):
            self._known[name] = Batched(self._of_kernel(*json.loads(recipe)[:2]), rank)
        elif (rule := RULES.get(node.domain + node.op_type)) is None:
            raise Unsupported(f"a gradient is summed over the examples by {node.op_type}")
        else:
            inputs = [self._value(x) if x else None for x in node.input]
            if not any(x and x.per_client for x in inputs):
                return Batched(Symbol(name), rank, per_client=False)
            results = rule(Site(node, inputs, rank, self._count, self._constants))
            for output, value in zip(node.output, results, strict=True):
                self._known[output] = Batched(value, len(self._shapes[output]))
        return self._known[name]

    def _batch_axis(self, name: str) -> int | None:
        """The axis along which a value has the same number of rows for each example, if it grows at all."""
        small, large = self._shapes[name], self._larger[name]
        if small == large:
            return None
        axes = [axis for axis, (a, b) in enumerate(zip(small, large, strict=True)) if a != b]
        if len(axes) > 1 or small[axes[0]] * PROBED[1] != large[axes[0]] * PROBED[0]:
            raise Unsupported("the size of a value depends on the examples' content")
        return axes[0]

    def _split(self, name: str, axis: int) -> Value:
        x, rank = Symbol(name), len(self._shapes[name])
        at = axis + self._is_time_major(name, axis)
        sizes = (self._count, [-1]) if at == axis else ([-1], self._count)
        parted = op.Reshape(x, op.Concat(op.Shape(x, end=axis), *sizes, op.Shape(x, start=axis + 1), axis=0))
        return op.Transpose(parted, perm=[at, *range(at), *range(at + 1, rank + 1)]) if at else parted

    def _is_time_major(self, name: str, axis: int) -> bool:
        """Whether the examples alternate along this axis, as they do in PyTorch's attention."""
        shape, node = self._shapes[name], self._makers.get(name)
        if shape[axis] == PROBED[0] or node is None:
            return False
        for x, at in ((x, self._batch_axis(x)) for x in node.input if x):
            if at is not None and self._shapes[x][at] == shape[axis]:
                return self._is_time_major(x, at)
            if at is not None and node.op_type in ("Flatten", "Reshape"):
                return math.prod(self._shapes[x][:at]) > math.prod(shape[:axis])
        return False

    def _of_kernel(self, operands: list[str], geometry: dict[str, Any]) -> Value:
        """Each example's gradient of a convolution's kernel: its output's gradient times its windows."""
        gradient, x, weight = operands
        if self._batch_axis(x) != 0:
            raise Unsupported("a convolution's batch is not that of the examples")
        kernel, groups, shape = geometry["kernel_shape"], geometry.get("group", 1), self._shapes[weight]
        count, image = len(kernel), Symbol(x)
        if any(pads := geometry.get("pads", ())):
            image = op.Pad(image, [0, 0, *pads[:count], 0, 0, *pads[count:]])
        # Slicing one axis after another takes as many nodes as the kernel's sizes add up to.
        image = op.Reshape(image, op.Concat([0, groups, -1], op.Shape(image, start=2), axis=0))
        for axis in reversed(range(count)):
            stride, step = (geometry.get(key, [1] * count)[axis] for key in ("strides", "dilations"))
            ends = [(at + 1 - kernel[axis]) * step or _TO_THE_END for at in range(kernel[axis])]
            slices = [
                op.Slice(image, [at * step], [end], [3 + axis], [stride]) for at, end in enumerate(ends)
            ]
            image = op.Concat(*slices, axis=2)
        windows = op.Reshape(image, [0, groups, math.prod(shape[1:]), -1])
        rows = op.Reshape(Symbol(gradient), [0, groups, shape[0] // groups, -1])
        products = op.MatMul(windows, op.Transpose(rows, perm=[0, 1, 3, 2]))
        by_place = op.Reshape(
            products,
            op.Concat(self._count, [-1, groups, math.prod(kernel), shape[1], shape[0] // groups], axis=0),
        )
        summed = op.ReduceSum(by_place, [1], keepdims=0)  # over an example's frames, if it has several
        return op.Reshape(op.Transpose(summed, perm=[0, 1, 4, 3, 2]), [0, *shape])


def _swapped(x: Value) -> Value:
    return op.Transpose(x, perm=[0, 2, 1])

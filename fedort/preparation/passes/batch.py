"""Free a batch size that the exporter fixed.

The fixed size sits in the constants of Reshape, Expand and Resize, often multiplied by a sequence length or
a head count, and in tensors such as a recurrent layer's initial state. The graph is traced at its own batch
size and at a larger one, and each node is mended just before the larger batch reaches it.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building, describe, inputs_of, set_attributes, set_inputs
from fedort.graph.structure import RESHAPES, prune, replace
from fedort.preparation.passes.control_flow import explicit_squeeze, fixed_branch
from fedort.preparation.refusal import Refusal, refuse
from fedort.preparation.tracing.shapes import along, counting, join
from fedort.preparation.tracing.trace import rank, shapes, trace

WAY_OUT = "Export the model with a dynamic first axis on every input and output"

_BROADCASTING = {
    "Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "MatMul", "And", "Or",
    "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual",
}  # fmt: skip


def free_batch(graph: ir.Graph, size: int, weights: Container[Value]) -> int:
    """Make a graph with a fixed batch of `size` take any batch size.

    The inputs must have two samples, which differ only in that the second has a larger batch.
    """
    with building(graph):
        mender = _Mender(size, op.Shape(graph.inputs[0], end=1), weights)
    try:
        mender.mend_all(graph, list(graph))
        for output in graph.outputs:
            has_rows = trace(output).from_data and rank(output) > 1 and shapes(output)[0][0] == size
            if has_rows and _batch_axis(output) is None:
                raise Refusal(f"output {output.name} keeps that size")
    except Refusal as refusal:
        raise Refusal(
            f"its batch size is fixed at {size} and cannot be freed: {refusal}. {WAY_OUT}"
        ) from None
    prune(graph)
    return 1


def _batch_axis(value: Value | None) -> int | None:
    if value is None or isinstance(trace(value).samples[0], list):
        return None
    small, large = shapes(value)[0], shapes(value)[-1]
    return next(
        (axis for axis, pair in enumerate(zip(small, large, strict=False)) if len(set(pair)) > 1), None
    )


@dataclass
class _Mender:
    size: int
    batch: Value  # the batch size at run time, as a vector of one element
    weights: Container[Value]
    # Where the batch shares an axis with other sizes: how many of that axis's steps lie within one example's.
    minor: dict[Value, int] = field(default_factory=dict)

    def mend_all(self, graph: ir.Graph, nodes: list[ir.Node]) -> None:
        for node in nodes:
            count = len(graph)
            with building(graph, describe(node)):
                results = self._mend(node)
            if node.op_type == "If" and results:
                self.mend_all(graph, list(graph)[count:])
            for old, new in zip(node.outputs, results or (), strict=False):
                replace(old, new)
            for output in results or [value for value in node.outputs if value.name]:
                self._track(node, output)

    def _mend(self, node: ir.Node) -> list[Value] | None:
        batched = [(value, axis) for value in node.inputs if (axis := _batch_axis(value)) is not None]
        if node.op_type == "If":
            return fixed_branch.change(node)  # type: ignore[return-value]
        if node.op_type in ("RandomNormal", "RandomUniform") and attribute(node, "shape")[:1] == [self.size]:
            like = op.ConstantOfShape(join(self.batch, attribute(node, "shape")[1:]))
            set_attributes(node, {"shape": None})
            return [op(f"{node.op_type}Like", like, **node.attributes)]
        if node.op_type == "Expand" and not batched:  # to a computed shape, from a copy for each example
            x, (small, *others) = node.inputs[0], trace(node.inputs[1]).samples
            for at in np.flatnonzero(small != others[-1]).tolist() if others else ():
                if (axis := at - len(small) + rank(x)) >= 0 and shapes(x)[0][axis] > 1:
                    self._stretch_inputs(node, x, {0: axis})
        if not batched:
            return None
        lead, axis = batched[0]
        if node.op_type == "Squeeze":
            result = explicit_squeeze.change(node)
            return None if result is None else [result]
        if node.op_type == "Reshape":
            self._scale(node, 1, self._axis_after_reshape(node, axis))
        elif node.op_type == "Resize" and inputs_of(node, 4)[3] is not None and "axes" not in node.attributes:
            self._scale(node, 3, axis)
        elif node.op_type == "Expand" and (at := axis - rank(lead) + shapes(node.inputs[1])[0][0]) >= 0:
            if trace(node.inputs[1]).samples[0][at] > 1:
                self._scale(node, 1, at)
        elif node.op_type in ("Gather", "GatherND") and lead is node.inputs[0]:
            self._index_each_example(node, lead, axis)
        elif node.op_type in ("RNN", "GRU", "LSTM"):
            self._stretch_inputs(node, lead, {4: 0, 5: axis, 6: axis})
        elif node.op_type in ("Concat", "GatherElements", "ScatterElements"):
            self._stretch_inputs(node, lead, dict.fromkeys(range(len(node.inputs)), axis))
        elif node.op_type in _BROADCASTING and (node.op_type != "MatMul" or axis < rank(lead) - 2):
            places = {at: axis - rank(lead) + rank(value) for at, value in enumerate(node.inputs)}
            self._stretch_inputs(
                node, lead, {a: p for a, p in places.items() if p >= 0 and shapes(node.inputs[a])[0][p] > 1}
            )
        return None

    def _run_length(self, value: Value, axis: int) -> int:
        """How many elements lie between one example and the next. Reshaping never changes that."""
        return self.minor.get(value, 1) * math.prod(shapes(value)[0][axis + 1 :])

    def _track(self, node: ir.Node, output: Value) -> None:
        if (axis := _batch_axis(output)) is None or shapes(output)[0][axis] == self.size:
            return
        for value in node.inputs:
            if (own := _batch_axis(value)) is not None:
                after = math.prod(shapes(output)[0][axis + 1 :])
                reshaped = node.op_type in RESHAPES
                self.minor[output] = (
                    self._run_length(value, own) // after if reshaped else self.minor.get(value, 1)
                )
                return

    def _axis_after_reshape(self, node: ir.Node, axis: int) -> int:
        x, target = node.inputs
        before = shapes(x)[0]
        wanted = [before[at] if size == 0 else size for at, size in enumerate(trace(target).samples[0])]
        after, run = np.broadcast_to(0, math.prod(before)).reshape(wanted).shape, self._run_length(x, axis)
        spans = [(math.prod(after[at + 1 :]), math.prod(after[at:])) for at in range(len(after))]
        fitting = [
            at for at, (step, span) in enumerate(spans) if run % step == 0 and span % (run * self.size) == 0
        ]
        alone = [at for at in fitting if after[at] == self.size]
        if alone:
            return axis if axis in alone else alone[0]
        # With a batch of one, two axes may fit. The batch joins a head count, but not the features.
        return ([at for at in fitting if at < len(after) - 1] or fitting or [0])[-1]

    def _scale(self, node: ir.Node, which: int, at: int) -> None:
        """Make one entry of a shape grow with the batch, unless it does already."""
        shape: Value = node.inputs[which]
        entries = [sample[at] for sample in trace(shape).samples if sample.size]
        if entries and len(set(entries)) == 1 and entries[0] > 0:
            chosen = np.arange(shapes(shape)[0][0]) == at
            node.replace_input_with(which, op.Where(chosen, shape / self.size * self.batch, shape))

    def _index_each_example(self, node: ir.Node, x: Value, axis: int) -> None:
        """Mend `x[arange(batch), …]`, by which transformers read each example's mask or last token.

        The exporter has made the range a constant. So every example gets the first one's indices, and then
        the distance to its own rows.
        """
        indices: Value = node.inputs[1]
        rows, sizes = self.minor.get(x, 1), shapes(indices)[0]
        if node.op_type == "Gather":
            column = np.array(attribute(node, "axis", 0) % rank(x) == axis)
        else:
            column, sizes = np.arange(sizes[-1]) == axis - attribute(node, "batch_dims", 0), sizes[:-1]
        if not column.any() or self.size not in sizes or shapes(x)[0][axis] != self.size * rows:
            return
        if (own_axis := _batch_axis(indices)) is None:
            self._stretch_inputs(node, None, {1: (own_axis := sizes.index(self.size))})
            indices = node.inputs[1]
        if sizes[own_axis] == self.size and (trace(indices).samples[-1] * column).max() < rows:
            distances = along(counting(self.batch) * rows, own_axis, rank(indices)) * column.astype(np.int64)
            node.replace_input_with(1, indices + op.CastLike(distances, indices))

    def _stretch_inputs(self, node: ir.Node, lead: Value, axes: dict[int, int]) -> None:
        """Give each example a copy of the inputs that hold one for each example of the fixed batch."""
        inputs = list(node.inputs)
        for at, axis in axes.items():
            if at < len(inputs) and (x := inputs[at]) is not None and _batch_axis(x) is None:
                if self.size > 1 and x in self.weights:
                    raise refuse(node, f"the exporter stored a copy of weight {x.name} for each example")
                first = np.arange(shapes(x)[0][axis]).reshape(-1, self.size, self.minor.get(lead, 1))[:, :1]
                places = op.Reshape(op.Expand(first, join([1], self.batch, [1])), [-1])
                inputs[at] = op.Gather(x, places, axis=axis)
        set_inputs(node, inputs)

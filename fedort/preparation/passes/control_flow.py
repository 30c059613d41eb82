"""Branches and sequences that exporters use for what are really plain tensor operations."""

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Value, as_value, op
from fedort.graph.nodes import attribute, inputs_of
from fedort.graph.rewrite import rewrite
from fedort.graph.structure import inline, operands, subgraphs
from fedort.preparation.refusal import Refusal
from fedort.preparation.tracing.shapes import size_of
from fedort.preparation.tracing.trace import is_float, known, rank, seen_sizes, trace

_MOST_TURNS = 512


@rewrite("If on a fixed condition replaced by its branch", "If")
def fixed_branch(node: ir.Node) -> list[Value] | None:
    condition = known(node.inputs[0])
    if condition is None or (trace(node.inputs[0]).elastic and _could_go_either_way(node)):
        return None
    return inline(attribute(node, "then_branch" if condition.item() else "else_branch"), [])


def _could_go_either_way(node: ir.Node) -> bool:
    """Whether other free sizes might take the other branch: both run, and give the same ranks."""
    try:
        first, second = (
            [rank(value) for value in branch.outputs if _is_float_tensor(value)] for branch in subgraphs(node)
        )
    except Refusal:
        return False
    return bool(first) and first == second


def _is_float_tensor(value: Value) -> bool:
    return not isinstance(trace(value).samples[0], list) and is_float(value)


@rewrite("Loop of a fixed length unrolled", "Loop")
def fixed_loop(node: ir.Node) -> list[Value] | None:
    limit, going, *states = inputs_of(node, len(node.inputs))
    turns = np.inf if limit is None else known(limit)
    if turns is None or any(value is not None and trace(value).elastic for value in operands(node)):
        return None
    emitted: list[list[Value]] = []
    for turn in range(_MOST_TURNS + 1):
        if (condition := True if going is None else known(going)) is None:
            return None
        if turn >= turns or not condition:
            stacks = [
                op.Concat(*(op.Unsqueeze(x, [0]) for x in xs), axis=0) for xs in zip(*emitted, strict=True)
            ]
            return [*states, *stacks] if emitted else None
        results = inline(attribute(node, "body"), [as_value(turn), as_value(np.bool_(True)), *states])
        going, states = None if going is None else results[0], results[1 : 1 + len(states)]
        emitted.append(results[1 + len(states) :])
    return None


@rewrite("Squeeze told its axes, so that a batch of one keeps its axis", "Squeeze")
def explicit_squeeze(node: ir.Node) -> Value | None:
    if len(node.inputs) > 1 and node.inputs[1] is not None:
        return None
    axes = [axis for axis, size in enumerate(seen_sizes(node.inputs[0])) if size == 1]
    return op.Squeeze(node.inputs[0], axes) if axes else op.Identity(node.inputs[0])


@rewrite("sequences as plain tensors", "SequenceAt", "ConcatFromSequence")
def sequences(node: ir.Node) -> Value | None:
    elements = _elements(node.inputs[0])
    if elements is None:
        return None
    if node.op_type == "SequenceAt":
        position = known(node.inputs[1])
        return None if position is None else elements[position.item()]
    axis = attribute(node, "axis")
    return op.Concat(
        *(op.Unsqueeze(x, [axis]) if attribute(node, "new_axis") else x for x in elements), axis=axis
    )


def _elements(sequence: Value) -> list[Value] | None:
    node = sequence.producer()
    if node is None:
        return None
    if node.op_type in ("SequenceConstruct", "SequenceEmpty"):
        return list(node.inputs)
    if node.op_type == "SequenceInsert" and len(node.inputs) == 2:
        earlier = _elements(node.inputs[0])
        return None if earlier is None else [*earlier, node.inputs[1]]
    counts = {len(sample) for sample in trace(sequence).samples}
    if node.op_type != "SplitToSequence" or len(counts) > 1:
        return None
    x, axis, count = node.inputs[0], attribute(node, "axis", 0), counts.pop()
    if len(node.inputs) == 1:
        return [
            op.Gather(x, [at] if attribute(node, "keepdims", 1) else at, axis=axis) for at in range(count)
        ]
    sizes = op.Expand(op.Cast(node.inputs[1], to=ir.DataType.INT64), [count])  # one size stands for all
    ends = op.CumSum(sizes, 0)
    starts, ends = ends - sizes, op.Min(ends, size_of(x, axis))
    return [op.Slice(x, op.Gather(starts, [at]), op.Gather(ends, [at]), [axis]) for at in range(count)]

"""Every loop as a Scan that runs forwards along axis 0, which is the one form that has a gradient rule."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Value, as_value, op
from fedort.graph.nodes import INT64, attribute, building, extend_outputs, inputs_of, make_node
from fedort.graph.rewrite import rewrite
from fedort.graph.structure import inline, operands, prune, upstream
from fedort.preparation.refusal import no_gradient
from fedort.preparation.tracing.loops import scan
from fedort.preparation.tracing.shapes import join, shape_of
from fedort.preparation.tracing.trace import rank, shapes, trace

_BEFORE_ALL = -(2**62)


@rewrite("a list that a Loop appends to as one of its outputs", "ConcatFromSequence")
def appended_list(node: ir.Node) -> Value | None:
    sequence: Value = node.inputs[0]
    loop, at = sequence.producer(), sequence.index()
    if loop is None or loop.op_type != "Loop":
        return None
    body = attribute(loop, "body")
    start, append = loop.inputs[2 + at].producer(), _source(body.outputs[1 + at]).producer()
    if not (start and start.op_type == "SequenceEmpty" and append and append.op_type == "SequenceInsert"):
        return None
    if len(append.inputs) > 2 or _source(append.inputs[0]) is not body.inputs[2 + at]:
        return None
    with building(body):
        body.outputs.append(op.Identity(append.inputs[1]))
    stack = extend_outputs(loop, len(loop.outputs) + 1)[-1]
    axis = attribute(node, "axis") % rank(node.outputs[0])
    moved = _move_axis(stack, 0, axis)
    if attribute(node, "new_axis"):
        return moved
    return op.Reshape(moved, join(shape_of(moved, 0, axis), [-1], shape_of(moved, axis + 2)))


@rewrite("Loop as a Scan", "Loop")
def loop_as_scan(node: ir.Node) -> list[Value]:
    body, initial = attribute(node, "body"), list(node.inputs[2:])
    used = [at for at, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()]
    carried = [at for at in _needed_states(body, (1 + at for at in used)) if not _is_unchanged(body, at)]
    emitted = [at for at in used if at >= len(initial)]
    if any(isinstance(trace(initial[at]).samples[0], list) for at in carried):
        raise no_gradient(node, "a loop that carries a sequence cannot be trained", "unrolled")

    def step(states: Sequence[Value], turn: Sequence[Value], _: ir.Graph) -> list[Value]:
        current = dict(enumerate(initial)) | dict(zip(carried, states, strict=True))
        results = inline(body, [*turn, as_value(np.bool_(True)), *current.values()])
        return [results[1 + at] for at in carried + emitted]

    turns = _turns(node)
    if (0,) in shapes(turns):
        raise no_gradient(node, "it makes no turn on sample input, so it cannot be traced", "unrolled")
    results = scan(step, [initial[at] for at in carried], [turns])
    trace(results[0])  # which fails, by name, if a state changes its shape
    found = dict(enumerate(initial)) | dict(zip(carried + emitted, results, strict=True))
    return [found.get(at, results[0]) for at in range(len(node.outputs))]


@rewrite("Scan along axis 0", "Scan")
def forward_scan(node: ir.Node) -> list[Value] | None:
    body, scanned = attribute(node, "body"), attribute(node, "num_scan_inputs")
    if "trace" in body.inputs[0].meta:  # one of our own
        return None
    count = len(node.inputs) - scanned

    def layout(side: str, values: Sequence[Value]) -> Iterable[tuple[Value, int, int]]:
        given = (attribute(node, f"scan_{side}_{what}", [0] * len(values)) for what in ("axes", "directions"))
        return zip(values, *given, strict=True)

    sequences = [
        _flipped(_move_axis(x, axis, 0), back) for x, axis, back in layout("input", node.inputs[count:])
    ]
    results = scan(lambda states, slices, _: inline(body, [*states, *slices]), node.inputs[:count], sequences)
    stacks = [_move_axis(_flipped(y, back), 0, axis) for y, axis, back in layout("output", results[count:])]
    return [*results[:count], *stacks]


def _turns(node: ir.Node) -> Value:
    """0, 1, … for as long as the Loop goes on, from a copy that computes nothing but its condition."""
    body = attribute(node, "body").clone(allow_outer_scope_values=True)
    kept = _needed_states(body, [0])
    with building(body):
        body.outputs[:] = [
            body.outputs[0],
            *(body.outputs[1 + at] for at in kept),
            op.Identity(body.inputs[0]),
        ]
    body.outputs[-1].dtype = INT64
    prune(body)
    body.inputs[:] = [*body.inputs[:2], *(body.inputs[2 + at] for at in kept)]
    inputs = [*inputs_of(node, 2), *(node.inputs[2 + at] for at in kept)]
    return make_node("Loop", inputs, len(kept) + 1, body=body).outputs[-1]


def _needed_states(body: ir.Graph, outputs: Iterable[int]) -> list[int]:
    """The states on which these outputs of a Loop's body depend, over any number of turns."""
    wanted, count = set(outputs), len(body.inputs) - 2
    while True:
        results = [body.outputs[at] for at in wanted]
        read = {*results, *(value for node in upstream(results) for value in operands(node))}
        states = [at for at in range(count) if 1 + at in wanted or body.inputs[2 + at] in read]
        if wanted.issuperset(1 + at for at in states):
            return states
        wanted.update(1 + at for at in states)


def _is_unchanged(body: ir.Graph, state: int) -> bool:
    return _source(body.outputs[1 + state]) is body.inputs[2 + state]


def _source(value: Value) -> Value:
    node = value.producer()
    return _source(node.inputs[0]) if node is not None and node.op_type == "Identity" else value


def _move_axis(x: Value, source: int, target: int) -> Value:
    if source == target:
        return x
    order = list(range(rank(x)))
    order.insert(target % rank(x), order.pop(source))
    return op.Transpose(x, perm=order)


def _flipped(x: Value, backwards: int) -> Value:
    return op.Slice(x, [-1], [_BEFORE_ALL], [0], [-1]) if backwards else x

"""Scan, and with it every recurrent layer: backpropagation through time.

A pass has already made every loop a Scan that runs forwards along axis 0.
"""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import building, extend_outputs
from fedort.graph.structure import captured, inline
from fedort.preparation.gradients.backward import Step, backward, flow, rule
from fedort.preparation.tracing.loops import declare, scan
from fedort.preparation.tracing.shapes import zeros_like
from fedort.preparation.tracing.trace import is_float


@rule("Scan")
def scan_(s: Step) -> list[Value | None]:
    """The gradients of a Scan.

    A second Scan runs from the end. It redoes each step from its saved state, and differentiates that.
    """
    node, body = s.node, s("body")
    count = len(node.inputs) - s("num_scan_inputs")
    initial, sequences = node.inputs[:count], node.inputs[count:]
    carried = [at for at in range(count) if is_float(initial[at])]
    emitted = [at for at in range(count, len(node.outputs)) if s.gradients[at] is not None]
    fed = [at for at in range(count, len(node.inputs)) if s.needed[at]]
    shared = [
        value for value, needed in zip(captured(node), s.needed[len(node.inputs) :], strict=True) if needed
    ]
    history = _save_states(node, body, count)

    def step(states: Sequence[Value], slices: Sequence[Value], graph: ir.Graph) -> list[Value]:
        inputs, incoming = slices[: len(node.inputs)], slices[len(node.inputs) :]
        outputs = inline(body, inputs)
        seeds = defaultdict(list)
        for at, gradient in zip([*carried, *emitted], [*states[: len(carried)], *incoming], strict=True):
            seeds[outputs[at]].append(gradient)
        nodes, sources = list(graph), [*(inputs[at] for at in carried + fed), *shared]
        gradients, _ = backward(nodes, seeds, flow(nodes, sources, seeds))
        of = {value: gradients[value] if value in gradients else zeros_like(value) for value in sources}
        sums = [total + of[value] for total, value in zip(states[len(carried) :], shared, strict=True)]
        return [*(of[inputs[at]] for at in carried), *sums, *(of[inputs[at]] for at in fed)]

    final = [zeros_like(initial[at]) if s.gradients[at] is None else s.gradients[at] for at in carried]
    states = [*final, *map(zeros_like, shared)]
    incoming = [s.gradients[at] for at in emitted]
    like = [
        *(initial[at] for at in carried),
        *shared,
        *history,
        *sequences,
        *(node.outputs[at] for at in emitted),
    ]
    results = scan(step, states, [*history, *sequences, *incoming], like, reverse=True)
    sources = [*carried, *(len(node.inputs) + captured(node).index(value) for value in shared), *fed]
    by_operand = dict(zip(sources, results, strict=True))
    return [by_operand.get(at) for at in range(len(s.needed))]


def _save_states(node: ir.Node, body: ir.Graph, count: int) -> Sequence[Value]:
    """Have the Scan also emit the state with which each step began."""
    with building(body):
        for state, initial in zip(body.inputs[:count], node.inputs, strict=False):
            body.outputs.append(saved := op.Identity(state))
            declare(saved, like=initial)
    before = len(node.outputs)
    return extend_outputs(node, before + count)[before:]

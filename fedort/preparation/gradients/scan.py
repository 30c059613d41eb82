"""Scan, and with it every recurrent layer: backpropagation through time.

A pass has already made every loop a Scan that runs forwards along axis 0.
"""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building, extend_outputs
from fedort.graph.structure import captured, inline, operands
from fedort.preparation.gradients.backward import Step, backward, flow, rule
from fedort.preparation.tracing.loops import declare, scan
from fedort.preparation.tracing.shapes import zeros_like
from fedort.preparation.tracing.trace import is_float, rank


@rule("Scan")
def scan_(s: Step) -> list[Value | None]:
    """The gradients of a Scan.

    A second Scan runs from the end. It redoes each step from its saved state, and differentiates that. A
    layer's product with a weight is saved instead, and the weight's gradient is one product afterwards.
    """
    node, body = s.node, s("body")
    count = len(node.inputs) - s("num_scan_inputs")
    initial, sequences = node.inputs[:count], node.inputs[count:]
    carried = [at for at in range(count) if is_float(initial[at])]
    emitted = [at for at in range(count, len(node.outputs)) if s.gradients[at] is not None]
    fed = [at for at in range(count, len(node.inputs)) if s.needed[at]]
    outer = captured(node)
    wanted = [value for value, needed in zip(outer, s.needed[len(node.inputs) :], strict=True) if needed]
    layers = [layer for value in wanted for layer in _layers_of(value, body)]
    shared = [value for value in wanted if all(layer.inputs[1] is not value for layer in layers)]
    products_at = len(body.outputs)
    history = _emit(node, [*(layer.outputs[0] for layer in layers), *body.inputs[:count]])
    products, history = history[: len(layers)], history[len(layers) :]
    layer_inputs = _emit(node, [layer.inputs[0] for layer in layers])

    def step(states: Sequence[Value], slices: Sequence[Value], graph: ir.Graph) -> list[Value]:
        inputs, saved = slices[: len(node.inputs)], slices[len(node.inputs) :][: len(layers)]
        outputs, incoming = inline(body, inputs), slices[len(node.inputs) + len(layers) :]
        redone = [output.producer().inputs[0] for output in outputs[products_at:][: len(layers)]]
        seeds = defaultdict(list)
        for at, gradient in zip([*carried, *emitted], [*states[: len(carried)], *incoming], strict=True):
            seeds[outputs[at]].append(gradient)
        nodes, sources = list(graph), [*(inputs[at] for at in carried + fed), *shared, *redone]
        gradients, _ = backward(nodes, seeds, flow(nodes, sources, seeds))
        of = {value: gradients[value] if value in gradients else zeros_like(value) for value in sources}
        for product, value in zip(redone, saved, strict=True):
            product.replace_all_uses_with(value)
        sums = [total + of[value] for total, value in zip(states[len(carried) :], shared, strict=True)]
        return [
            *(of[inputs[at]] for at in carried),
            *sums,
            *(of[inputs[at]] for at in fed),
            *map(of.get, redone),
        ]

    final = [zeros_like(initial[at]) if s.gradients[at] is None else s.gradients[at] for at in carried]
    states, given = [*final, *map(zeros_like, shared)], [*history, *sequences, *products]
    like = [*(initial[at] for at in carried), *shared, *given, *(node.outputs[at] for at in emitted)]
    results = scan(step, states, [*given, *(s.gradients[at] for at in emitted)], like, reverse=True)
    sources = [*carried, *(len(node.inputs) + outer.index(value) for value in shared), *fed]
    by_operand = dict(zip(sources, results, strict=False))
    for layer, x, g in zip(layers, layer_inputs, results[len(sources) :], strict=True):
        at, part = len(node.inputs) + outer.index(layer.inputs[1]), _of_weight(layer, x, g)
        by_operand[at] = by_operand[at] + part if at in by_operand else part
    return [by_operand.get(at) for at in range(len(s.needed))]


def _layers_of(weight: Value, body: ir.Graph) -> list[ir.Node]:
    """The body's nodes that read the value, if all of them multiply rows by it."""
    readers = [node for node in body if weight in operands(node)]
    return readers if weight not in body.outputs and all(_is_layer(n, weight) for n in readers) else []


def _is_layer(node: ir.Node, weight: Value) -> bool:
    return (
        node.op_type in ("Gemm", "MatMul")
        and [at for at, value in enumerate(node.inputs) if value is weight] == [1]
        and rank(weight) == 2
        and not attribute(node, "transA", 0)
    )


def _of_weight(layer: ir.Node, x: Value, g: Value) -> Value:
    """The gradient of a layer's weight, from its inputs and its outputs' gradients at all steps."""
    rows = [op.Flatten(value, axis=-1) for value in ((g, x) if attribute(layer, "transB", 0) else (x, g))]
    return op.Gemm(*rows, transA=1, alpha=attribute(layer, "alpha"))


def _emit(node: ir.Node, values: Sequence[Value]) -> Sequence[Value]:
    """Have the Scan also put out what these values of its body hold at each step."""
    body, before = attribute(node, "body"), len(node.outputs)
    with building(body):
        for value in values:
            body.outputs.append(saved := op.Identity(value))
            declare(saved, like=value)
    for output in node.outputs:  # so that the node runs again, for the new ones
        output.meta.pop("trace", None)
    return extend_outputs(node, before + len(values))[before:]

"""If, where the condition is known only at run time."""

from collections import defaultdict
from typing import Any

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import building, fresh_name, make_node
from fedort.graph.structure import inline, operands
from fedort.preparation.gradients.backward import Step, backward, flow, rule
from fedort.preparation.tracing.loops import declare
from fedort.preparation.tracing.shapes import zeros_like


@rule("If")
def if_(s: Step) -> list[Value | None]:
    """The gradients of an If: a second If, which redoes the branch that was taken and differentiates it."""
    sources = [value for value, needed in zip(operands(s.node), s.needed, strict=True) if needed]

    def differentiated(branch: ir.Graph) -> ir.Graph:
        graph = ir.Graph([], [], nodes=[], name=fresh_name())
        with building(graph):
            seeds = defaultdict(list)
            for output, gradient in zip(inline(branch, []), s.gradients, strict=True):
                if gradient is not None:
                    seeds[output].append(gradient)
            nodes = list(graph)
            found, _ = backward(nodes, seeds, flow(nodes, sources, seeds))
            for value in sources:
                graph.outputs.append(op.Identity(found[value] if value in found else zeros_like(value)))
                declare(graph.outputs[-1], like=value)
        return graph

    branches: dict[str, Any] = {name: differentiated(s(name)) for name in ("then_branch", "else_branch")}
    results = dict(zip(sources, make_node("If", [s.x], len(sources), **branches).outputs, strict=True))
    return [results.get(value) for value in operands(s.node)]

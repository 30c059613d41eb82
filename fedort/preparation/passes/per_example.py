"""Run a graph that takes a fixed batch as a Scan over the examples.

It is slower than freeing the batch size, but works where that size is built into tables of indices.
Each example fills a whole batch with copies of itself.
"""

from collections.abc import Sequence

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import building, fresh_name
from fedort.graph.structure import prune, redirect
from fedort.preparation.outputs import without
from fedort.preparation.tracing.loops import scan
from fedort.preparation.tracing.trace import forget, shapes

LOOPED_SIZES = range(1, 9)  # a larger batch of copies would waste too much


def loop_over_examples(graph: ir.Graph, size: int) -> None:
    """Wrap the graph, whose batch is fixed at `size`, in a Scan.

    The inputs must have samples of the sizes that the graph is to take afterwards.
    """
    forget(graph)
    nodes, outputs = list(graph), list(graph.outputs)
    readers, names = [value.uses() for value in graph.inputs], [value.name for value in outputs]
    graph.outputs.clear()
    graph.remove(nodes)
    sigmoids = []  # a final one stays outside, where the loss can look through it

    def step(_: Sequence[Value], example: Sequence[Value], body: ir.Graph) -> list[Value]:
        for uses, value in zip(readers, example, strict=True):
            batch = op.Unsqueeze(value, [0])
            redirect(uses, op.Concat(*[batch] * size, axis=0) if size > 1 else batch)
        body.extend(nodes)
        results = []
        for output in outputs:
            output.name, logits = fresh_name(), without("Sigmoid", output)
            sigmoids.append(logits is not None)
            result = output if logits is None else logits
            if shapes(result)[0][:1] == (size,):
                result = op.Squeeze(result, [0]) if size == 1 else op.Gather(result, 0)
            results.append(result)
        return results

    with building(graph):
        stacks = scan(step, [], list(graph.inputs))
        for stack, old, name, sigmoid in zip(stacks, outputs, names, sigmoids, strict=True):
            graph.outputs.append(new := op.Sigmoid(stack) if sigmoid else stack)
            new.name, new.type = name, old.type
    prune(graph)

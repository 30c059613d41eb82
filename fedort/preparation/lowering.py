"""The order of the passes: from whatever an exporter wrote to a graph that has a gradient."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from fedort.data.samples import Sizes, example_size
from fedort.graph.builder import IR_VERSION, OPSET, Value
from fedort.graph.nodes import BOOL, INT64
from fedort.graph.rewrite import Rewrite
from fedort.graph.serialization import is_large
from fedort.graph.structure import data_inputs, prune, subgraphs
from fedort.preparation.gradients import flow
from fedort.preparation.inputs import Inputs
from fedort.preparation.passes import (
    batch,
    composites,
    control_flow,
    grid_sample,
    loops,
    padding,
    precision,
    recurrent,
)
from fedort.preparation.passes.functions import expand_operators
from fedort.preparation.passes.opset import convert_opset
from fedort.preparation.passes.per_example import loop_over_examples
from fedort.preparation.passes.transposed_linear import transposed_linear
from fedort.preparation.sizes import feed_samples, find_sizes
from fedort.preparation.tracing.trace import forget, is_float, trace

Log = Counter[str]  # how often each rewrite was made

# Control flow comes first, and again until none is left, since a branch may hold anything.
UNFOLD = [control_flow.fixed_branch, control_flow.fixed_loop, control_flow.sequences]
# Only where a gradient passes: elsewhere ORT's own kernels are faster.
FOR_GRADIENT = [
    loops.appended_list,
    loops.loop_as_scan,
    loops.forward_scan,
    padding.auto_pad,
    padding.output_shape,
    composites.local_response_norm,
    composites.p_norms,
    composites.scatter_reduction,
    composites.scatter_extreme,
    grid_sample.grid_sample,
    recurrent.recurrent,
]

_LARGE_SAMPLE = 20_000  # values in one example, from which smaller batches keep the checks quick


def make_runnable(model: ir.Model, log: Log) -> None:
    """Leave only operators that ORT 1.19 has, and no claims about shapes, which may hold a fixed batch."""
    log["operators spelled out by their definition"] += expand_operators(model)
    log[f"opset {model.opset_imports['']} converted to {OPSET}"] += convert_opset(model)
    model.ir_version = IR_VERSION
    graph = model.graph
    graph.inputs[:] = data_inputs(graph)
    for node in graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None
    for value in graph.outputs:
        value.shape = None
    for inner in graph.subgraphs():  # whose ranks ORT insists on, and the size of a loop's counters
        for value in [*inner.inputs, *inner.outputs]:
            if value.shape is not None and value.dtype not in (INT64, BOOL):
                value.shape = ir.Shape([None] * len(value.shape))
    apply(
        [padding.ceil_mode, padding.dilated_auto_pad, recurrent.time_first, precision.wide_arg_extremes],
        graph,
        log,
    )


def make_traceable(
    graph: ir.Graph, inputs: Inputs, weights: Collection[Value], log: Log, looped: bool
) -> list[Sizes]:
    """Give the graph samples of two sizes, and free its batch size if that is fixed. Returns the sizes."""
    if is_large(graph):
        apply([transposed_linear], graph, log)
        prune(graph)
    first, second = find_sizes(graph, inputs)
    if (size := inputs.fixed_batch) and not looped:
        forget(graph)
        feed_samples(graph.inputs, inputs.fields, [(size, first), (2 * size + 1, first)])
        log[f"batch size freed from {size}"] += batch.free_batch(graph, size, weights)
    forget(graph)
    large = example_size(inputs.fields, second) > _LARGE_SAMPLE or is_large(graph)
    sizes = [(3, first), (2, second)] if large else [(3, first), (5, second)]
    feed_samples(graph.inputs, inputs.fields, sizes)
    for value, field in zip(graph.inputs, inputs.fields, strict=True):
        value.shape = ir.Shape([None, *field.shape])
    if looped:
        loop_over_examples(graph, size or 1)
        log["run an example at a time, which is slow: export with a dynamic batch axis"] += 1
    unfold(graph, log)
    return sizes


def unfold(graph: ir.Graph, log: Log) -> None:
    """Replace the branches, loops and sequences that do not depend on the data with plain nodes."""
    while apply(UNFOLD, graph, log):
        pass
    apply([control_flow.explicit_squeeze], graph, log)
    prune(graph)
    for output in graph.outputs:
        trace(output)


def make_differentiable(graph: ir.Graph, sources: Collection[Value], log: Log) -> None:
    """Spell out the operators that have no gradient rule of their own."""
    rewrite_gradient_path(FOR_GRADIENT, graph, sources, log)


def rewrite_gradient_path(
    rewrites: Sequence[Rewrite], graph: ir.Graph, sources: Collection[Value], log: Log
) -> None:
    """Apply the rewrites to the nodes between the sources and the outputs, also within loops and branches."""
    active = flow(graph, sources, graph.outputs)
    for rewrite in rewrites:
        if count := rewrite(graph, only={node for node in graph if not active.isdisjoint(node.outputs)}):
            log[rewrite.summary] += count
            active = flow(graph, sources, graph.outputs)
    for node in graph:
        if node.op_type in ("If", "Scan") and not active.isdisjoint(node.outputs):
            for inner in subgraphs(node):
                unfold(inner, log)
                rewrite_gradient_path(rewrites, inner, {*active, *filter(is_float, inner.inputs)}, log)


def apply(rewrites: Iterable[Rewrite], graph: ir.Graph, log: Log) -> int:
    counts = {rewrite.summary: rewrite(graph) for rewrite in rewrites}
    log.update(counts)
    return sum(counts.values())

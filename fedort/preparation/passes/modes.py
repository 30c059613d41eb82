"""BatchNorm and Dropout, the two operators that behave differently while training.

They go into inference form first, for the checks, the eval graph and the export, remembering what the
graph said. Only the training graph switches them on, using plain operators.
"""

from collections.abc import Iterable

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building, describe, set_attributes, set_inputs
from fedort.graph.structure import literal, replace
from fedort.preparation.gradients.normalization import BATCH_STATISTICS
from fedort.preparation.refusal import refuse
from fedort.preparation.tracing.shapes import along
from fedort.preparation.tracing.trace import rank, shapes, trace

TRAINS = "trains"


def to_inference_form(nodes: Iterable[ir.Node], opset: int) -> int:
    count = 0
    for node in nodes:
        if node.op_type == "BatchNormalization" and not node.domain:
            declared = node.attributes.pop("training_mode", None)
            node.meta[TRAINS] = bool(declared and declared.value) or any(v.name for v in node.outputs[1:])
            for output, statistic in zip(node.outputs[1:], [*node.inputs[3:]] * 2, strict=False):
                replace(output, statistic)
            node.resize_outputs(1)
        elif node.op_type == "Dropout" and not node.domain:
            # Before opset 12 it had no switch, and was meant to be on whenever the model trained.
            switch = node.inputs[2] if len(node.inputs) > 2 else None
            setting = literal(switch)
            node.meta[TRAINS] = opset < 12 or (switch is not None and (setting is None or bool(setting)))
            set_inputs(node, node.inputs[:2])
        count += node.meta.get(TRAINS, False)
    return count


def choose_batch_norm(graph: ir.Graph, mode: str | None) -> list[ir.Node]:
    """The BatchNorm nodes that train. With no `mode`, each does as the graph said."""
    nodes = [node for node in graph.all_nodes() if node.op_type == "BatchNormalization"]
    nodes = [node for node in nodes if (mode == "train" if mode else node.meta.get(TRAINS))]
    for node in nodes:
        if node.graph is not graph:
            raise refuse(
                node, 'BatchNorm cannot train inside a loop or a branch; set model.batch_norm = "frozen"'
            )
    return nodes


def needs_two_examples(node: ir.Node) -> bool:
    """Whether a BatchNorm sees one value of each channel for each example, as after a dense layer."""
    x = node.inputs[0]
    assert node.graph is not None
    examples = shapes(node.graph.inputs[0])[0][0]
    return trace(x).samples[0][:, 0].size == examples  # type: ignore[no-any-return]


def use_batch_statistics(nodes: Iterable[ir.Node]) -> dict[Value, Value]:
    """Normalize by each batch's own statistics. Returns the next value of each running statistic."""
    running: dict[Value, Value] = {}
    for node in nodes:
        x, scale, bias, *stored = node.inputs
        axes, momentum = [0, *range(2, rank(x))], attribute(node, "momentum", 0.9)
        assert isinstance(node.graph, ir.Graph)
        with building(node.graph, describe(node)):
            mean = op.ReduceMean(x, axes, keepdims=0)
            centred = x - along(mean, 1, rank(x))
            variance = op.ReduceMean(centred * centred, axes, keepdims=0)
            for statistic, fresh in zip(stored, (mean, variance), strict=True):
                # A layer that is used twice moves its statistics twice.
                running[statistic] = running.get(statistic, statistic) * momentum + fresh * (1 - momentum)
            set_inputs(node, [x, scale, bias, mean, variance])
        set_attributes(node, {"momentum": None})
        node.metadata_props[BATCH_STATISTICS] = "1"
    return running

"""Turn the training graph into one of standard operators, for the portable engine."""

import onnx_ir as ir

from fedort.graph.ops import FLOAT, Value, building, describe, op
from fedort.graph.structure import prune, refuse, replace
from fedort.preparation.gradients.convolution import standard_conv_grad
from fedort.preparation.tracing.trace import announce
from fedort.preparation.training_graph import RESET
from fedort.store.bundle import GRADIENT, GRADIENT_BUFFER, NEXT_VALUE

_STANDARD = ("", "ai.onnx.ml")


def make_portable(model: ir.Model) -> None:
    """What the training graph writes in place becomes an output. Refuses what is still not standard then."""
    announce("building the portable graph")
    graph = model.graph
    writes: list[Value] = list(graph.outputs)[1:]
    for at, done in enumerate(writes, start=1):
        tensor, value, _ = done.producer().inputs
        is_gradient = tensor.name.endswith(GRADIENT_BUFFER)
        with building(graph):
            graph.outputs[at] = result = op.Identity(value)
        result.name = (GRADIENT if is_gradient else NEXT_VALUE) + tensor.name.removesuffix(GRADIENT_BUFFER)
        result.dtype, result.shape = FLOAT, tensor.shape
    prune(graph)
    graph.inputs[:] = [
        v for v in graph.inputs if v.name != RESET and not str(v.name).endswith(GRADIENT_BUFFER)
    ]

    for node in list(graph.all_nodes()):
        if node.op_identifier() == ("com.microsoft", "ConvGrad", ""):
            with building(node.graph, describe(node)):
                for old, new in zip(node.outputs, standard_conv_grad(node), strict=True):
                    if old.name:
                        replace(old, new)
    prune(graph)
    for node in graph.all_nodes():
        if node.domain not in _STANDARD:
            raise refuse(node, "it is not a standard ONNX operator; export the model without it")
    model.opset_imports.pop("com.microsoft", None)

"""Turn the graph that computes the loss into the portable graph, which also gives the gradients."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fedort.core.manifest import Manifest
from fedort.graph.builder import Value, op
from fedort.graph.nodes import FLOAT, building
from fedort.graph.structure import add_initializer
from fedort.preparation.gradients import Step, backward, flow
from fedort.preparation.tracing.shapes import zeros_like
from fedort.preparation.tracing.trace import announce, dtype
from fedort.store.bundle import EXPOSED, GRADIENT, LOSS_GRADIENT


def differentiate(graph: ir.Graph, manifest: Manifest) -> list[Step]:
    """Add an output for each weight's gradient. The first output is the loss, and parameters are inputs."""
    announce("building the gradients")
    graph.sort()
    loss, inputs, nodes = graph.outputs[0], {value.name: value for value in graph.inputs}, list(graph)
    weights = [inputs[weight.name] for weight in manifest.trainable]
    with building(graph):
        seed = add_initializer(graph, LOSS_GRADIENT, np.array(1, np.float32))
        found, steps = backward(nodes, {loss: [seed]}, flow(nodes, weights, [loss]))
        add_outputs(graph, GRADIENT, {w: found[w] if w in found else zeros_like(w) for w in weights})
    return steps


def add_outputs(graph: ir.Graph, prefix: str, results: Mapping[Value, Value]) -> None:
    """Put out a result for each of these parameters, under the prefix and the parameter's name."""
    with building(graph):
        for parameter, result in results.items():
            graph.outputs.append(output := op.Identity(result))
            output.name, output.dtype, output.shape = prefix + parameter.name, FLOAT, parameter.shape


def expose(graph: ir.Graph, values: Mapping[str, Value]) -> list[Value]:
    """Put these values out, so that they stay in the graph whether the loss needs them or not."""
    with building(graph):
        outputs = {name: op.Identity(value) for name, value in values.items()}
    for name, output in outputs.items():
        output.name, output.dtype = EXPOSED + name, ir.DataType.from_numpy(dtype(output))
        graph.outputs.append(output)
    return list(outputs.values())

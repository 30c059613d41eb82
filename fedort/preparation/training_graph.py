"""Turn the graph that computes the loss into the one that a Module trains with."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fedort.core.manifest import Manifest
from fedort.graph.ops import BOOL, FLOAT, Value, building, op
from fedort.graph.structure import add_initializer
from fedort.preparation.artifacts import finished
from fedort.preparation.gradients import Step, backward, flow
from fedort.preparation.passes.modes import use_batch_statistics
from fedort.preparation.tracing.shapes import zeros_like
from fedort.preparation.tracing.trace import announce
from fedort.store.bundle import GRADIENT_BUFFER, HIDDEN_OUTPUT, LOSS_GRADIENT

RESET = "lazy_reset_grad"  # the input by which a Module has the buffers overwritten


@dataclass(frozen=True)
class Halves:
    """What the self-check compares."""

    forward: bytes  # a model that computes the training loss, and nothing else
    backward: list[Step]


def differentiate(model: ir.Model, manifest: Manifest, training_norms: list[ir.Node]) -> Halves:
    """The model's one output is the loss, and its parameters are inputs."""
    graph = model.graph
    (loss,), inputs = graph.outputs, {value.name: value for value in graph.inputs}
    running = use_batch_statistics(training_norms)
    statistics = [inputs[p.name] for p in manifest.parameters if p.role == "statistic"]
    forward = finished(model, [loss]).SerializeToString()

    announce("building the gradients")
    weights, nodes = [inputs[weight.name] for weight in manifest.trainable], list(graph)
    with building(graph):
        seed = add_initializer(graph, LOSS_GRADIENT, np.array(1, np.float32))
        found, steps = backward(nodes, {loss: [seed]}, flow(nodes, weights, [loss]))
        gradients = {weight: found[weight] if weight in found else zeros_like(weight) for weight in weights}
        _store(graph, gradients, {statistic: running[statistic] for statistic in statistics})
    return Halves(forward, steps)


def _store(graph: ir.Graph, gradients: Mapping[Value, Value], statistics: Mapping[Value, Value]) -> None:
    """End the graph as a Module expects: each gradient goes into its buffer, in place."""

    def write(name: str, tensor: Value, value: Value, overwrite: Value) -> None:
        done = op.InPlaceAccumulatorV2(tensor, value, overwrite, domain="com.microsoft")
        done.name, done.dtype = name + HIDDEN_OUTPUT, BOOL
        graph.outputs.append(done)

    reset = ir.val(RESET, BOOL, [1])
    for weight, gradient in gradients.items():
        graph.inputs.append(buffer := ir.val(weight.name + GRADIENT_BUFFER, FLOAT, weight.shape))
        write(weight.name, buffer, gradient, reset)
    graph.inputs.append(reset)
    for statistic, value in statistics.items():
        write(statistic.name, statistic, value, np.bool_(True))

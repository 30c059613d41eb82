"""Traces the Python function of a loss or a metric into a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from fedort.algorithms.tracing.errors import TraceError, blaming
from fedort.algorithms.tracing.recording import Recording
from fedort.algorithms.tracing.tensor import FLOAT, TracedTensor, as_traced
from fedort.core.arrays import Array
from fedort.graph.builder import building_into, op
from fedort.graph.proto import ProtoGraph, empty_model


def trace_formula(
    function: Callable[[Any, Any], Any],
    output: Sequence[Array],
    target: Sequence[Array],
    *,
    key: str = "model.loss",
) -> onnx.ModelProto:
    """The graph of the mean of `function(output, target)`, from two samples of each."""
    model = empty_model()
    recording = Recording("a loss", graph := ProtoGraph(model.graph, "fedort/loss_term/"))
    arguments = [
        as_traced(recording, graph.add_input(None, name, helper.np_dtype_to_tensor_dtype(x[0].dtype)), x)
        for name, x in (("output", output), ("target", target))
    ]
    with blaming(key):
        if not isinstance(result := function(*arguments), TracedTensor):
            raise TraceError("its function must return a loss that it has computed from the output")
        mean: Any = np.mean(result.astype(FLOAT))
    with building_into(graph):
        graph.name_output(op.Identity(mean.value), "loss")
    return model

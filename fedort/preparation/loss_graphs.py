"""Read a user's loss graph, and bring it to the same form as the model."""

from pathlib import Path

import onnx_ir as ir

from fedort.core.errors import InputError
from fedort.graph.nodes import attribute
from fedort.graph.structure import data_inputs
from fedort.preparation.loading import load_model
from fedort.preparation.lowering import Log, make_runnable
from fedort.preparation.passes.early_opsets import leave_early_opsets
from fedort.preparation.passes.functions import inline_functions
from fedort.preparation.passes.opset import check_opset
from fedort.preparation.passes.precision import use_float32
from fedort.preparation.refusal import Refusal

SCORED_BY = (
    "scored_by"  # on an input that holds class labels: the name of their scores, and the ignored label
)


def load_loss_graph(path: Path, log: Log) -> ir.Graph:
    model, _ = load_model(path)
    try:
        check_opset(model)
        leave_early_opsets(model)
        inline_functions(model)
        use_float32(model)
        for value in data_inputs(model.graph):
            for node, at in value.uses():
                if at == 1 and node.op_type in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
                    value.meta[SCORED_BY] = (_scores(node), attribute(node, "ignore_index"))
        make_runnable(model, log)
    except Refusal as refusal:
        raise InputError(f"{path}: {refusal}") from None
    return model.graph


def _scores(node: ir.Node) -> str | None:
    """The input that a loss node's scores come from, through steps that keep their shape."""
    value = node.inputs[0]
    while (
        value is not None
        and (source := value.producer())
        and source.op_type in ("LogSoftmax", "Softmax", "Log")
    ):
        value = source.inputs[0]
    return None if value is None else value.name

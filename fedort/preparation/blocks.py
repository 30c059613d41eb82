"""An `onnxblock.Block` as a loss graph."""

import inspect
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from fedort.config.settings import ModelSettings
from fedort.core.errors import InputError
from fedort.engine.runtime import gist, training_module
from fedort.graph.serialization import to_proto
from fedort.preparation.template import make_template

onnxblock: Any = training_module("onnxblock")  # which ORT itself cannot import without PyTorch


def save_as_loss_graph(block: Any, settings: ModelSettings, seed: int, path: Path) -> None:
    """Call the block with the model's output names, as ORT's own tools do, and keep what it adds."""
    if not isinstance(block, onnxblock.Block):
        raise InputError(
            f"loss must be a name, a path, a table or an onnxblock.Block, not {type(block).__name__}"
        )
    model = to_proto(make_template(settings, seed, Counter()).model)
    required = [p for p in inspect.signature(block.build).parameters.values() if p.default is p.empty]
    outputs = [value.name for value in model.graph.output]
    takes_all = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in required)
    try:
        with onnxblock.base(model) as accessor:
            result = block(*(outputs if takes_all else outputs[: len(required)]))
            graph = accessor.model.graph
    except Exception as error:  # the user's own code
        raise InputError(f"the loss block {type(block).__name__} failed: {gist(error)}") from error

    nodes = list(graph.node)[len(model.graph.node) :]
    constants = list(graph.initializer)[len(model.graph.initializer) :]
    defined = {name for node in nodes for name in node.output} | {tensor.name for tensor in constants}
    declared = {value.name: value for value in [*graph.input, *model.graph.output]}
    declared |= {
        t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    }
    needed = dict.fromkeys(name for node in nodes for name in node.input if name and name not in defined)
    if inner := [name for name in needed if name not in declared]:
        raise InputError(
            f"the loss block reads {inner[0]}, which is not an output, an input or a weight of the model"
        )
    loss = helper.make_tensor_value_info(
        result if isinstance(result, str) else result[0], onnx.TensorProto.FLOAT, None
    )
    body = helper.make_graph(nodes, "loss", [declared[name] for name in needed], [loss], constants)
    # Blocks number their values with a global counter, and a resumed run compares this file by digest.
    names = {
        name: f"loss/{at}"
        for at, name in enumerate([*(t.name for t in constants), *(o for n in nodes for o in n.output)])
        if name
    }
    for at, node in enumerate(body.node):
        node.name = f"loss/{node.op_type}_{at}"
        node.input[:], node.output[:] = ([names.get(n, n) for n in ns] for ns in (node.input, node.output))
    for tensor in body.initializer:
        tensor.name = names[tensor.name]
    body.output[0].name = names.get(loss.name, loss.name)
    onnx.save(helper.make_model(body, opset_imports=model.opset_import, ir_version=model.ir_version), path)

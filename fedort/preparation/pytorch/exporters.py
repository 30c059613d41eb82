"""PyTorch's two ONNX exporters, called so that they keep names, BatchNorm and Dropout, and fold nothing."""

import importlib.util
import io
from collections.abc import Callable
from contextlib import redirect_stderr
from unittest import mock

import onnx
import onnx_ir as ir
import torch
from torch import nn

from fedort.core.errors import InputError

ExampleInputs = dict[str, torch.Tensor]


def to_onnx(
    make: Callable[[], nn.Module], inputs: ExampleInputs, outputs: list[str], free_batch: bool
) -> onnx.ModelProto:
    """Export the module that `make` returns, which tracing may change.

    The TorchScript exporter goes first, since it is far quicker and needs no further package.
    """
    try:
        return _by_torchscript(make(), inputs, outputs, free_batch)
    except Exception as error:
        cause = f"PyTorch cannot export it: {gist(error)}"
        if not importlib.util.find_spec("onnxscript"):
            raise InputError(
                f"{cause}. Its dynamo exporter may; for that, run: pip install onnxscript"
            ) from error
    try:
        return _by_dynamo(make(), inputs, outputs, free_batch)
    except Exception as error:
        raise InputError(
            f"{cause}; and with dynamo, {gist(error.__cause__ or error)}. Rewrite that part of the module"
        ) from error


def gist(error: BaseException) -> str:
    """An error's type and first line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}".rstrip(". ")


def _by_torchscript(
    module: nn.Module, inputs: ExampleInputs, outputs: list[str], free_batch: bool
) -> onnx.ModelProto:
    file = io.BytesIO()
    # On a failure it would print its whole graph, whatever `verbose` says.
    with mock.patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True):
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            file,
            dynamo=False,
            opset_version=17,
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,  # or it stores equal weights once
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in inputs if free_batch},
        )
    return onnx.ModelProto.FromString(file.getvalue())


def _by_dynamo(
    module: nn.Module, inputs: ExampleInputs, outputs: list[str], free_batch: bool
) -> onnx.ModelProto:
    with redirect_stderr(io.StringIO()):  # likewise
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            dynamo=True,
            optimize=False,
            verbose=False,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(tuple({0: "batch"} for _ in inputs),) if free_batch else None,
        )
    mark_training_norms(program.model.graph, module)
    model: onnx.ModelProto = program.model_proto
    return model


def mark_training_norms(graph: ir.Graph, module: nn.Module) -> None:
    """Correct a graph from the dynamo exporter, which marks every BatchNorm as being in inference."""
    training = {
        f"{name}.running_mean".lstrip(".")
        for name, layer in module.named_modules(remove_duplicate=False)
        if layer.training
    }
    for node in graph.all_nodes():
        node.metadata_props.clear()  # it has the source's path, which a notebook changes with each start
        if node.op_type == "BatchNormalization" and (mean := node.inputs[3]) and mean.name in training:
            node.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)

"""Derive what ORT's training `Module` loads from the portable graph: an in-place graph, and a checkpoint."""

import json

import flatbuffers
import numpy as np
import onnx
from onnx import TensorProto, helper

from fedort.core.manifest import Manifest, Parameter
from fedort.graph.builder import Value, building_into, op
from fedort.graph.proto import ProtoGraph, Symbol, drop_unused_nodes, take_outputs
from fedort.store.bundle import CONV_GRAD, GRADIENT, GRADIENT_BUFFER, HIDDEN_OUTPUT, NEXT_VALUE

_RESET = "lazy_reset_grad"  # the input by which a Module has the gradient buffers overwritten
_OFFSET = "UOffsetTRelative"


def make_in_place(model: onnx.ModelProto, manifest: Manifest) -> None:
    """Write each gradient into its buffer and each statistic over itself, where they were outputs."""
    _use_conv_grad(model.graph)
    ends = take_outputs(model.graph, lambda node: node.output[0].startswith((GRADIENT, NEXT_VALUE)))
    results, target = (
        {node.output[0]: Symbol(node.input[0]) for node in ends},
        ProtoGraph(model.graph, "fedort/write/"),
    )
    buffers = {p.name: target.add_input(p.shape, p.name + GRADIENT_BUFFER) for p in manifest.trainable}
    reset = target.add_input((1,), _RESET, TensorProto.BOOL)
    with building_into(target):
        for p in manifest.parameters:
            if p.name in buffers:
                write_in_place(target, buffers[p.name], results[GRADIENT + p.name], reset)
            else:
                write_in_place(target, Symbol(p.name), results[NEXT_VALUE + p.name], np.bool_(True))


def write_in_place(target: ProtoGraph, tensor: Value, value: Value, overwrite: Value) -> None:
    """Put the value into the tensor, or add it there if `overwrite` is false."""
    done = op.InPlaceAccumulatorV2(tensor, value, overwrite, domain="com.microsoft")
    target.graph.node[-1].output[0] = name = done.name + HIDDEN_OUTPUT
    target.add_output(Symbol(name), TensorProto.BOOL)


def _use_conv_grad(graph: onnx.GraphProto) -> None:
    """Put ORT's own kernel, which is faster, in place of the nodes that make a convolution's gradients."""
    kernels: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        if recipe := next((entry.value for entry in node.metadata_props if entry.key == CONV_GRAD), None):
            inputs, geometry, place = json.loads(recipe)
            if (key := json.dumps([inputs, geometry])) in kernels:
                kernels[key].output[place] = node.output.pop()
            else:
                outputs = ["", f"{node.output[0]}/unused"]  # only the input's gradient may be absent
                outputs[place] = node.output[0]
                node.CopyFrom(
                    helper.make_node("ConvGrad", inputs, outputs, domain="com.microsoft", **geometry)
                )
                kernels[key] = node
    drop_unused_nodes(graph)


def nominal_checkpoint(manifest: Manifest) -> bytes:
    """A checkpoint that names the parameters and holds no values, in ORT's FlatBuffers schema (version 2)."""
    builder = flatbuffers.Builder()

    def table(*fields: tuple[str, int, int]) -> int:
        builder.StartObject(1 + max(slot for _, slot, _ in fields))
        for kind, slot, value in fields:
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return int(builder.EndObject())

    def tensor(parameter: Parameter) -> int:
        name, dims = builder.CreateString(parameter.name), builder.CreateNumpyVector(np.zeros(0, np.int64))
        data = builder.CreateByteVector(b"")
        return table(
            (_OFFSET, 0, name), (_OFFSET, 2, dims), ("Int32", 3, TensorProto.FLOAT), (_OFFSET, 4, data)
        )

    def tensors(role: str) -> int:
        offsets = [tensor(p) for p in manifest.parameters if p.role == role]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())

    state = table((_OFFSET, 0, tensors("weight")), (_OFFSET, 1, tensors("statistic")), ("Bool", 2, True))
    builder.Finish(table(("Int32", 0, 2), (_OFFSET, 1, state)), b"ODTC")
    return bytes(builder.Output())

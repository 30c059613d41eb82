"""What ORT's training `Module` loads, derived from standard graphs: in-place writes, and a checkpoint."""

import json
from collections import Counter
from collections.abc import Collection, Mapping

import flatbuffers
import numpy as np
import onnx
from onnx import TensorProto, helper

from fedort.core.manifest import Manifest, Parameter
from fedort.graph.builder import Value, building_into, op
from fedort.graph.proto import ProtoGraph, Symbol, all_nodes, drop_unused, reads, take, take_outputs
from fedort.rounds.program import SAME_SHAPES
from fedort.store.bundle import CONV_GRAD, GRADIENT, GRADIENT_BUFFER, HIDDEN_OUTPUT, NEXT_VALUE

_RESET = "lazy_reset_grad"  # the input by which a Module has the gradient buffers overwritten
_WRITE = "InPlaceAccumulatorV2"
_OFFSET = "UOffsetTRelative"


def make_in_place(model: onnx.ModelProto, manifest: Manifest) -> None:
    """Write each gradient into its buffer and each statistic over itself, where they were outputs."""
    use_conv_grad(model.graph)
    ends = take_outputs(model.graph, lambda node: node.output[0].startswith((GRADIENT, NEXT_VALUE)))
    results = {node.output[0]: Symbol(node.input[0]) for node in ends}
    add_gradient_buffers(model.graph, manifest)
    with building_into(target := ProtoGraph(model.graph, "fedort/write/")):
        for p in manifest.parameters:
            if p.role == "weight":
                _write(target, p.name + GRADIENT_BUFFER, results[GRADIENT + p.name], Symbol(_RESET))
            else:
                _write(target, p.name, results[NEXT_VALUE + p.name], np.bool_(True))


def as_function(graph: onnx.GraphProto) -> None:
    """The reverse of `make_in_place`, for a bundle of release 1, which may have no other graph."""
    for node in take_outputs(graph, lambda node: node.op_type == _WRITE):
        name = node.input[0].removesuffix(GRADIENT_BUFFER)
        kind = NEXT_VALUE if name == node.input[0] else GRADIENT
        graph.node.append(helper.make_node("Identity", [node.input[1]], [kind + name]))


def add_gradient_buffers(graph: onnx.GraphProto, manifest: Manifest) -> None:
    """Add the inputs that a Module insists on, whether the graph uses them or not."""
    target = ProtoGraph(graph, "")
    for p in manifest.trainable:
        target.add_input(p.shape, p.name + GRADIENT_BUFFER)
    target.add_input((1,), _RESET, TensorProto.BOOL)


def keep_buffers_on_gpu(graph: onnx.GraphProto, manifest: Manifest) -> None:
    """Give a reader to the Module's inputs that have none, or each step would copy them to the CPU."""
    read = {name for node in graph.node for name in reads(node)}
    names = [*(p.name for p in manifest.parameters), *(p.name + GRADIENT_BUFFER for p in manifest.trainable)]
    with building_into(target := ProtoGraph(graph, "fedort/unread/")):
        done = op.Group(*(Symbol(name) for name in names if name not in read), domain="com.microsoft")
        target.name_output(done, done.name + HIDDEN_OUTPUT, TensorProto.BOOL)


def write_results(graph: onnx.GraphProto, results: Mapping[str, str]) -> None:
    """Write each result over its input. No write starts until every result has been computed."""
    makers = {y: node for node in graph.node for y in node.output}
    constants = {tensor.name for tensor in graph.initializer}
    uses = Counter([*(name for node in graph.node for name in reads(node)), *results.values()])

    def may_share_memory(value: str) -> bool:
        """Whether ORT might hand on a changed input itself, as it does for x + 0 or a Reshape."""
        if (node := makers.get(value)) is None:
            return value in results
        operands = [name for name in node.input if name not in constants]
        is_view = node.op_type in ("Reshape", "Expand", "Squeeze", "Unsqueeze") or len(operands) == 1
        return is_view and bool(operands) and may_share_memory(operands[0])

    with building_into(target := ProtoGraph(graph, "fedort/write/")):
        writes, sums = dict[str, Value](), set()
        for name, value in results.items():
            node = makers.get(value)
            if (
                node
                and node.op_type == "Add"
                and node.input[0] == name
                and uses[value] == 1
                and node.doc_string == SAME_SHAPES
            ):
                sums.add(value)
                value = node.input[1]
            writes[name] = op.Max(Symbol(value), Symbol(value)) if may_share_memory(value) else Symbol(value)
        take(graph.node, lambda node: node.output[0] in sums)
        ready = op.Group(*writes.values(), *(Symbol(y.name) for y in graph.output), domain="com.microsoft")
        adding = op.Not(ready)
        for name, written in writes.items():
            _write(target, name, written, adding if results[name] in sums else ready)


def shield(graph: onnx.GraphProto, parameters: Collection[str]) -> None:
    """Let the model read each parameter only through a copy that the GPU makes.

    ORT keeps an input on the CPU if any node there reads it, and writes in place would then go to a
    temporary. The copy is a Sum of one term, since an Identity would be optimized away.
    """
    copies = {name: f"fedort/copy/{name}" for name in parameters}
    for node in all_nodes(graph):
        written = int(node.op_type == _WRITE)  # its first input
        node.input[written:] = [copies.get(name, name) for name in node.input[written:]]
    graph.node.extend(helper.make_node("Sum", [name], [copy]) for name, copy in copies.items())


def _write(target: ProtoGraph, tensor: str, value: Value, overwrite: Value) -> None:
    """Put the value into the tensor, or add it there if `overwrite` is false."""
    done = op(_WRITE, Symbol(tensor), value, overwrite, domain="com.microsoft")
    target.name_output(done, done.name + HIDDEN_OUTPUT, TensorProto.BOOL)


def use_conv_grad(graph: onnx.GraphProto) -> None:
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
    drop_unused(graph, spared=[value.name for value in graph.input])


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

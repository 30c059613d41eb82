"""Write a bundle's graphs, and the files with which ORT's training API can load it unaided."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from fedort.engine.compute import DEFAULT
from fedort.engine.graph_files import read_graph
from fedort.engine.in_place import make_in_place, nominal_checkpoint
from fedort.graph.builder import IR_VERSION, Value
from fedort.graph.serialization import to_proto
from fedort.graph.structure import cloned, prune
from fedort.preparation.tracing.trace import DOMAINS
from fedort.store.bundle import (
    CHECKPOINT,
    CONSTANTS,
    OPTIMIZER_GRAPH,
    PORTABLE_GRAPH,
    TENSORS,
    TRAINING_GRAPH,
    Bundle,
)

_SHARED_FROM_BYTES = 4096  # smaller constants stay in the graph, where shape inference can read them
_ALIGNMENT = 64


def finished(model: ir.Model, outputs: Sequence[Value] | None = None) -> onnx.ModelProto:
    """The model in protobuf form, with its constants as initializers, and perhaps only some outputs."""
    kept = list(model.graph.outputs)
    model.graph.outputs[:] = outputs or kept
    model.graph.sort()
    copy = cloned(model)
    model.graph.outputs[:] = kept
    prune(copy.graph)
    for node in copy.graph:
        if node.op_type == "Constant" and not node.outputs[0].is_graph_output():
            tensor, old = ir.convenience.get_const_tensor(node.outputs[0]), node.outputs[0]
            copy.graph.remove(node)
            copy.graph.register_initializer(value := ir.Value(name=old.name, const_value=tensor))
            old.replace_all_uses_with(value)
    for node in copy.graph.all_nodes():  # so that an engine can name the user's node behind one of ours
        node.doc_string = node.meta.get("origin")
    proto = to_proto(copy)
    del proto.graph.value_info[:]
    return proto


class GraphWriter:
    """Writes graphs whose frozen weights lie in one shared file, so that each travels to a device once."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CONSTANTS
        self._path.touch()
        self._offsets: dict[bytes, int] = {}
        self._may_grow = True

    @classmethod
    def sharing(cls, bundle: Bundle, folder: Path) -> Self:
        """A writer for graphs that will run beside this bundle's. They keep any new constants inside."""
        for name in CONSTANTS, TENSORS:
            shutil.copyfile(bundle.folder / name, folder / name)
        writer = cls(folder)
        writer._may_grow = False
        for value in ir.load(bundle.folder / PORTABLE_GRAPH).graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                writer._offsets[hashlib.sha256(tensor.tobytes()).digest()] = tensor.offset or 0
        return writer

    def save(self, model: ir.Model, name: str) -> None:
        proto = finished(model)
        with self._path.open("ab") as file:
            for tensor in proto.graph.initializer:
                if len(content := tensor.raw_data) >= _SHARED_FROM_BYTES:
                    if (key := hashlib.sha256(content).digest()) not in self._offsets:
                        if not self._may_grow:
                            continue
                        self._offsets[key] = file.tell()
                        file.write(content + bytes(-len(content) % _ALIGNMENT))
                    onnx.external_data_helper.set_external_data(
                        tensor, CONSTANTS, self._offsets[key], len(content)
                    )
                    tensor.ClearField("raw_data")
        self._path.with_name(name).write_bytes(proto.SerializeToString())


def save_training_artifacts(bundle: Bundle) -> None:
    """Write the in-place graph, the checkpoint and an optimizer.

    For release 1's devices, and for programs that use ORT's API. The training engine derives its own.
    """
    make_in_place(model := read_graph(bundle, PORTABLE_GRAPH, DEFAULT), bundle.manifest)
    (bundle.folder / TRAINING_GRAPH).write_bytes(model.SerializeToString())
    (bundle.folder / CHECKPOINT).write_bytes(nominal_checkpoint(bundle.manifest))
    (bundle.folder / OPTIMIZER_GRAPH).write_bytes(_plain_sgd().SerializeToString())


def _plain_sgd() -> onnx.ModelProto:
    sequences = ("params", "gradients", "first_order_moments")  # ORT insists on these inputs, used or not
    inputs = [
        helper.make_tensor_value_info("learning_rate", TensorProto.FLOAT, [1]),
        helper.make_tensor_value_info("step", TensorProto.INT64, [1]),
        *(helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None) for name in sequences),
    ]
    step = helper.make_node(
        "SGDOptimizerV2", ["learning_rate", "params", "gradients"], ["updated"], domain="com.microsoft"
    )
    graph = helper.make_graph(
        [step], "sgd", inputs, [helper.make_tensor_value_info("updated", TensorProto.BOOL, [1])]
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in DOMAINS.items()]
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)

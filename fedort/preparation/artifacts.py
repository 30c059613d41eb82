"""Write ONNX Runtime's training artifacts: the training, eval and optimizer graphs, and a checkpoint."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from fedort.core.manifest import Manifest
from fedort.engine.runtime import training_module
from fedort.graph.ops import IR_VERSION, Value
from fedort.graph.serialization import to_proto
from fedort.graph.structure import cloned, prune
from fedort.preparation.tracing.trace import DOMAINS
from fedort.store.bundle import CONSTANTS

_SHARED_FROM_BYTES = 4096  # smaller constants stay in the graph, where shape inference can read them
_ALIGNMENT = 64


def finished(model: ir.Model, outputs: Sequence[Value]) -> onnx.ModelProto:
    """The model as it stands, with only these outputs, and all its constants as initializers."""
    kept = list(model.graph.outputs)
    model.graph.outputs[:] = outputs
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


class ConstantsFile:
    """Frozen weights go into one file that both graphs share, so that each travels to a device once."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CONSTANTS
        self._path.touch()
        self._offsets: dict[bytes, int] = {}

    def save(self, model: onnx.ModelProto, name: str) -> None:
        with self._path.open("ab") as file:
            for tensor in model.graph.initializer:
                if len(content := tensor.raw_data) >= _SHARED_FROM_BYTES:
                    if (key := hashlib.sha256(content).digest()) not in self._offsets:
                        self._offsets[key] = file.tell()
                        file.write(content + bytes(-len(content) % _ALIGNMENT))
                    onnx.external_data_helper.set_external_data(
                        tensor, CONSTANTS, self._offsets[key], len(content)
                    )
                    tensor.ClearField("raw_data")
        self._path.with_name(name).write_bytes(model.SerializeToString())


def save_checkpoint(manifest: Manifest, path: Path) -> None:
    """A nominal one, without values: those come from a flat buffer."""
    weights, statistics = (
        [
            TensorProto(name=p.name, data_type=TensorProto.FLOAT, dims=p.shape)
            for p in manifest.parameters
            if p.role == role
        ]
        for role in ("weight", "statistic")
    )
    training_module("onnxblock").save_checkpoint((weights, statistics), path, nominal_checkpoint=True)


def save_optimizer(path: Path) -> None:
    """Plain SGD, for programs that load the bundle with ORT's own API. fedort's rules are graph fragments."""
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
    onnx.save(helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets), path)

"""Write a bundle's graphs, and the files with which ORT's training API can load it unaided."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from fedort.core.arrays import Array
from fedort.core.files import share_file
from fedort.core.mapping import LARGE_TENSOR, release
from fedort.engine.compute import DEFAULT
from fedort.engine.graph_files import read_graph
from fedort.engine.in_place import make_in_place, nominal_checkpoint
from fedort.graph.builder import IR_VERSION, Value
from fedort.graph.serialization import is_large, to_proto
from fedort.graph.structure import cloned, prune
from fedort.preparation.tracing.trace import DOMAINS
from fedort.preparation.weights.narrowing import Narrower
from fedort.store.bundle import (
    CHECKPOINT,
    CONSTANTS,
    OPTIMIZER_GRAPH,
    PORTABLE_GRAPH,
    TEMPLATE,
    TENSORS,
    TRAINING_GRAPH,
    Bundle,
)
from fedort.store.onnx_files import MAX_MESSAGE, external_array, write_aligned

_SHARED_FROM_BYTES = 4096  # smaller constants stay in the graph, where shape inference can read them


def finished(model: ir.Model, outputs: Sequence[Value] | None = None) -> ir.Model:
    """A copy with its constants as initializers, and perhaps only some outputs."""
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
    return copy


class GraphWriter:
    """Writes graphs whose frozen weights lie in one shared file, so that each travels to a device once."""

    def __init__(self, folder: Path, narrower: Narrower | None = None) -> None:
        self._path, self._narrower = folder / CONSTANTS, narrower
        self._path.touch()
        self._offsets: dict[bytes, int] = {}
        self._digests: dict[int, tuple[object, bytes]] = {}  # by the tensor, so that each is read only once
        self._may_grow = True

    @classmethod
    def sharing(cls, bundle: Bundle, folder: Path) -> Self:
        """A writer for graphs that will run beside this bundle's. They keep any new constants inside."""
        for name in CONSTANTS, TENSORS:
            share_file(bundle.folder / name, folder / name)
        writer, path = cls(folder), bundle.folder / PORTABLE_GRAPH
        writer._may_grow = False
        for tensor in onnx.load_model(path, load_external_data=False).graph.initializer:
            if entries := {entry.key: entry.value for entry in tensor.external_data}:
                writer._offsets[_digest(external_array(tensor, path))] = int(entries["offset"])
        return writer

    def proto(self, model: ir.Model, outputs: Sequence[Value] | None = None) -> onnx.ModelProto:
        """The finished graph, whose constants have been written."""
        copy = finished(model, outputs)
        if self._narrower:
            self._narrower.apply(copy.graph)
        for value in copy.graph.initializers.values():
            self._share(value, _SHARED_FROM_BYTES, self._may_grow)
        proto = to_proto(copy)
        del proto.graph.value_info[:]
        return proto

    def save(self, model: ir.Model, name: str) -> None:
        self._path.with_name(name).write_bytes(self.proto(model).SerializeToString())

    def save_template(self, model: ir.Model) -> dict[str, int]:
        """Write the user's graph after the others. A large or narrowed one shares their frozen weights.

        Returns the type that each narrowed initializer had.
        """
        values, narrowed = (copy := cloned(model)).graph.initializers, dict[str, int]()
        if narrower := self._narrower:
            for name in [name for name in values if name in narrower.names]:
                narrowed[name] = int(values[name].const_value.dtype)  # type: ignore[union-attr]
                narrower.store(values[name])
        if narrowed or is_large(copy.graph):
            for value in values.values():
                self._share(value, _SHARED_FROM_BYTES, may_grow=False)
            inside: list[Value] = [
                v for v in values.values() if not isinstance(v.const_value, ir.ExternalTensor)
            ]
            if sum(value.const_value.nbytes for value in inside) > MAX_MESSAGE:
                for value in inside:
                    self._share(value, LARGE_TENSOR, may_grow=True)
        self._path.with_name(TEMPLATE).write_bytes(to_proto(copy).SerializeToString())
        return narrowed

    def _share(self, value: Value, least: int, may_grow: bool) -> None:
        """Refer to the shared file for an initializer of at least so many bytes."""
        tensor = value.const_value
        if tensor.dtype == ir.DataType.STRING or tensor.dtype.bitwidth < 8 or tensor.nbytes < least:
            return
        if id(tensor) not in self._digests:
            self._digests[id(tensor)] = tensor, _digest(tensor.numpy())
        if (key := self._digests[id(tensor)][1]) not in self._offsets and may_grow:
            with self._path.open("ab") as file:
                self._offsets[key] = file.tell()
                write_aligned(file, tensor.numpy())
            release()
        if key in self._offsets:
            place = CONSTANTS, self._offsets[key], tensor.nbytes
            value.const_value = ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name=value.name)


def _digest(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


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

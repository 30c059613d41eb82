"""Read an ONNX file, trusting nothing about it."""

from pathlib import Path

import onnx_ir as ir

from fedort.core.errors import InputError
from fedort.core.files import file_digest
from fedort.graph.serialization import hide_map_types
from fedort.store.onnx_files import read_onnx


def load_model(path: Path) -> tuple[ir.Model, dict[str, str]]:
    """The model, and the digest of each external file. A large model's weights stay on disk."""
    split, locations = read_onnx(path)
    proto = split.proto
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    if not (proto.graph.node and proto.graph.output and proto.opset_import):
        raise InputError(f"{path}: not an ONNX model, or a truncated one: it lacks a graph or an opset")
    if all(opset.domain for opset in proto.opset_import):
        proto.opset_import.add(domain="", version=13)

    hide_map_types(proto)
    model = ir.from_proto(proto)
    for name, values in split.large.items():
        model.graph.initializers[name].const_value = ir.Tensor(values(), name=name)
    _check_wiring(model.graph, path)
    return model, {name: file_digest(path.parent / name) for name in sorted(locations)}


def _check_wiring(graph: ir.Graph, path: Path) -> None:
    for value in [*(value for node in graph.all_nodes() for value in node.inputs), *graph.outputs]:
        if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise InputError(f"{path}: the model is damaged: it reads {value.name}, which nothing defines")
    try:
        graph.sort()
    except ValueError:
        raise InputError(f"{path}: the model is damaged: its nodes form a cycle") from None

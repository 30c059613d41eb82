"""Read an ONNX file, trusting nothing about it."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, numpy_helper

from fedort.core.errors import InputError
from fedort.core.files import file_digest
from fedort.graph.serialization import hide_map_types

MAX_BYTES = 2**31 - 2**24  # a protobuf message holds 2 GiB, and the export is one message


def load_model(path: Path) -> tuple[ir.Model, dict[str, str]]:
    """The model with its external data read in, and the digest of each external file."""
    try:
        size = path.stat().st_size
        _check_size(path, size)
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except DecodeError:
        raise InputError(f"{path}: not an ONNX model, or a damaged one{_hint(path)}") from None
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    if not (proto.graph.node and proto.graph.output and proto.opset_import):
        raise InputError(f"{path}: not an ONNX model, or a truncated one: it lacks a graph or an opset")
    if all(opset.domain for opset in proto.opset_import):
        proto.opset_import.add(domain="", version=13)

    hide_map_types(proto)
    tensors = list(_tensors(proto))
    external = [tensor for tensor in tensors if external_data_helper.uses_external_data(tensor)]
    _check_size(path, size + sum(_byte_count(tensor, path) for tensor in external))
    locations = {_read_external(tensor, path) for tensor in external}
    for tensor in tensors:
        try:
            numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{path}: tensor {tensor.name} is damaged: {error}") from None
    model = ir.from_proto(proto)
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


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path}: the model takes {size / 2**30:.1f} GiB, and the limit is 2 GiB")


def _hint(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "; it is a Git LFS pointer, so run: git lfs pull"
    return (
        "; it looks like a framework's own file, so export it to ONNX first"
        if start.startswith((b"PK", b"\x89HDF"))
        else ""
    )


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, content in message.ListFields():
            if field.message_type is not None:
                for inner in [content] if isinstance(content, Message) else content:
                    yield from _tensors(inner)


def _byte_count(tensor: onnx.TensorProto, model: Path) -> int:
    try:
        return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
    except (ValueError, TypeError):
        raise InputError(f"{model}: tensor {tensor.name} is damaged: it has no known type") from None


def _read_external(tensor: onnx.TensorProto, model: Path) -> str:
    """Read a tensor's external data into it, and return the file's name as the model gives it."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = (
        entries.get("location", ""),
        entries.get("offset", "0"),
        _byte_count(tensor, model),
    )
    place = f"{model}: the external data of {tensor.name}, {location!r},"
    # Download caches link a model and its data into one other folder, so that folder counts as its own.
    homes = (model.parent.resolve(), model.resolve().parent)
    file = (model.parent / location.replace("\0", "")).resolve()
    if Path(location).is_absolute() or not any(file.is_relative_to(home) for home in homes):
        raise InputError(f"{place} lies outside the model's folder")
    if not file.is_file():
        raise InputError(f"{place} is missing; keep it beside the model")
    if not offset.isdecimal() or int(offset) + length > file.stat().st_size:
        raise InputError(f"{place} is too short")
    with file.open("rb") as source:
        source.seek(int(offset))
        tensor.raw_data = source.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return location

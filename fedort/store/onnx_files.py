"""Reads and writes ONNX files of any size, trusting nothing about them."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Self

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.files import replacing
from fedort.core.mapping import LARGE_MODEL, LARGE_TENSOR, mapped

MAX_MESSAGE = 2**31 - 2**24  # bytes. A protobuf message holds 2 GiB
_ALIGNMENT = 64
_BITS: dict[int, int] = {
    TensorProto.UINT4: 4,
    TensorProto.INT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.UINT2: 2,
    TensorProto.INT2: 2,
}

Lazy = Callable[[], Array]


@dataclass(frozen=True)
class SplitModel:
    """An ONNX model whose `large` initializers have only a name, a type and a shape in `proto`."""

    proto: onnx.ModelProto
    large: dict[str, Lazy] = field(default_factory=dict)

    @classmethod
    def of(cls, whole: onnx.ModelProto) -> Self:
        """A copy of the model, which is split if one message could not hold it."""
        (proto := onnx.ModelProto()).CopyFrom(whole)
        if sum(map(byte_count, proto.graph.initializer)) <= MAX_MESSAGE:
            return cls(proto)
        large = {t.name: t for t in whole.graph.initializer if is_large(t)}
        for tensor in proto.graph.initializer:
            if tensor.name in large:
                _empty(tensor)
        return cls(proto, {name: partial(numpy_helper.to_array, tensor) for name, tensor in large.items()})

    @property
    def fits_a_message(self) -> bool:
        large = (tensor for tensor in self.proto.graph.initializer if tensor.name in self.large)
        return not self.large or self.proto.ByteSize() + sum(map(byte_count, large)) <= MAX_MESSAGE

    def set_aside(self, tensor: TensorProto, values: Lazy) -> None:
        """Make one of the initializers a large one, with these values."""
        _empty(tensor)
        self.large[tensor.name] = values

    def arrays(self) -> dict[str, Lazy]:
        """What gives each initializer's values."""
        return {t.name: partial(numpy_helper.to_array, t) for t in self.proto.graph.initializer} | self.large

    def whole(self) -> onnx.ModelProto:
        """The model with all its values."""
        if not self.large:
            return self.proto
        (proto := onnx.ModelProto()).CopyFrom(self.proto)
        for tensor in proto.graph.initializer:
            if tensor.name in self.large:
                tensor.raw_data = self.large[tensor.name]().tobytes()
        return proto

    def with_inputs(self) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """The model with an input in place of each large initializer, and the arrays to feed them."""
        proto, declared = self._without_large(), {value.name for value in self.proto.graph.input}
        proto.graph.input.extend(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in self.proto.graph.initializer
            if tensor.name in self.large and tensor.name not in declared
        )
        return proto, {name: values() for name, values in self.large.items()}

    def save(self, path: Path, apart: bool = False) -> None:
        """Write one file, a tensor at a time. If need be or `apart`, the large ones go into NAME.data."""
        proto, stubs = (
            self._without_large(),
            [t for t in self.proto.graph.initializer if t.name in self.large],
        )
        if stubs and (apart or not self.fits_a_message):
            with replacing(data := path.with_name(f"{path.name}.data")) as file:
                for stub in stubs:
                    proto.graph.initializer.append(stub)
                    place(proto.graph.initializer[-1], data.name, file.tell())
                    write_aligned(file, self.large[stub.name]())
            stubs = []
        with replacing(path) as file:
            file.write(proto.SerializeToString())
            for stub in stubs:  # protobuf merges messages that follow one another
                tensor = numpy_helper.from_array(self.large[stub.name](), stub.name)
                file.write(onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])).SerializeToString())

    def _without_large(self) -> onnx.ModelProto:
        (proto := onnx.ModelProto()).CopyFrom(self.proto)
        for at in reversed(range(len(proto.graph.initializer))):
            if proto.graph.initializer[at].name in self.large:
                del proto.graph.initializer[at]
        return proto


def read_onnx(path: Path) -> tuple[SplitModel, set[str]]:
    """The model, and the names of its external files. A large model's large tensors are mapped."""
    proto, size = _parse(path)
    external = [tensor for tensor in _tensors(proto) if uses_external_data(tensor)]
    for tensor in external:
        if tensor.data_type not in helper.get_all_tensor_dtypes():
            raise InputError(f"{path}: tensor {tensor.name} is damaged: it has no known type")
    locations = {_location(tensor)[0] for tensor in external}
    large: dict[str, Array] = {}
    if (total := size + sum(map(byte_count, external))) >= LARGE_MODEL:
        large = _mapped_initializers(proto, path)
    if total - sum(array.nbytes for array in large.values()) > MAX_MESSAGE:
        raise InputError(f"{path}: the model has over 2 GiB outside its main graph's large initializers")
    for tensor in filter(uses_external_data, external):
        content = _external_bytes(tensor, path).tobytes()
        _empty(tensor)
        tensor.raw_data = content
    if large:  # only a new message frees the old one's memory
        proto = onnx.ModelProto.FromString(proto.SerializeToString())
    for tensor in _tensors(proto):
        try:
            if tensor.name not in large:
                numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{path}: tensor {tensor.name} is damaged: {error}") from None
    return SplitModel(proto, {name: array.view for name, array in large.items()}), locations


def byte_count(tensor: TensorProto) -> int:
    bits = _BITS.get(tensor.data_type) or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return math.ceil(math.prod(tensor.dims) * bits / 8)


def external_array(tensor: TensorProto, model: Path) -> Array:
    """The values of a tensor of this model, where they lie in its external data."""
    return _typed(_external_bytes(tensor, model), tensor)


def place(tensor: TensorProto, file: str, offset: int) -> None:
    """Say that a tensor without values has them in this file."""
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": file, "offset": offset, "length": byte_count(tensor)}.items():
        tensor.external_data.add(key=key, value=str(value))


def write_aligned(file: IO[bytes], array: Array) -> None:
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    file.write(bytes(-array.nbytes % _ALIGNMENT))


def _parse(path: Path) -> tuple[onnx.ModelProto, int]:
    try:
        if (size := path.stat().st_size) >= 2**31:
            raise InputError(f"{path}: no ONNX file is over 2 GiB; save its weights as external data")
        return onnx.ModelProto.FromString(path.read_bytes()), size
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except DecodeError:
        raise InputError(f"{path}: not an ONNX model, or a damaged one{_hint(path)}") from None


def _hint(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "; it is a Git LFS pointer, so run: git lfs pull"
    is_a_framework_s = start.startswith((b"PK", b"\x89HDF"))
    return "; it looks like a framework's own file, so export it to ONNX first" * is_a_framework_s


def is_large(tensor: TensorProto) -> bool:
    is_plain = tensor.data_type in helper.get_all_tensor_dtypes() - {TensorProto.STRING, *_BITS}
    return is_plain and byte_count(tensor) >= LARGE_TENSOR


def _mapped_initializers(proto: onnx.ModelProto, path: Path) -> dict[str, Array]:
    """Take out the large initializers. Those within the file move to a temporary one."""
    arrays, offsets = dict[str, Array](), dict[str, int]()
    tensors = [
        t
        for t in proto.graph.initializer
        if is_large(t) and (uses_external_data(t) or t.HasField("raw_data"))
    ]
    with tempfile.TemporaryFile() as scratch:
        for tensor in tensors:
            if uses_external_data(tensor):
                arrays[tensor.name] = external_array(tensor, path)
            elif len(content := tensor.raw_data) == byte_count(tensor):
                offsets[tensor.name] = scratch.tell()
                write_aligned(scratch, np.frombuffer(content, np.uint8))
            else:
                raise InputError(f"{path}: tensor {tensor.name} is damaged: its size is not its shape's")
            _empty(tensor)
        scratch.flush()
        for tensor in (tensor for tensor in tensors if tensor.name in offsets):
            arrays[tensor.name] = _typed(
                mapped(scratch)[offsets[tensor.name] :][: byte_count(tensor)], tensor
            )
    return arrays


def _typed(content: Array, tensor: TensorProto) -> Array:
    return content.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)


def _empty(tensor: TensorProto) -> None:
    for name in "raw_data", "float_data", "external_data", "data_location":
        tensor.ClearField(name)


def _tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for descriptor, content in message.ListFields():
            if descriptor.message_type is not None:
                for inner in [content] if isinstance(content, Message) else content:
                    yield from _tensors(inner)


def _location(tensor: TensorProto) -> tuple[str, str]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries.get("location", ""), entries.get("offset", "0")


def _external_bytes(tensor: TensorProto, model: Path) -> Array:
    (location, offset), length = _location(tensor), byte_count(tensor)
    where = f"{model}: the external data of {tensor.name}, {location!r},"
    # Download caches link a model and its data into one other folder, so that folder counts as its own.
    homes = (model.parent.resolve(), model.resolve().parent)
    path = (model.parent / location.replace("\0", "")).resolve()
    if Path(location).is_absolute() or not any(path.is_relative_to(home) for home in homes):
        raise InputError(f"{where} lies outside the model's folder")
    if not path.is_file():
        raise InputError(f"{where} is missing; keep it beside the model")
    if not offset.isdecimal() or not 0 <= length <= path.stat().st_size - int(offset):
        raise InputError(f"{where} is too short")
    with path.open("rb") as file:
        return mapped(file)[int(offset) :][:length] if length else np.empty(0, np.uint8)

"""Put trained weights back into the user's own graph."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper

from fedort.config.settings import PLAIN, Schema
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError
from fedort.core.files import replacing
from fedort.store.bundle import TEMPLATE, TENSORS, Bundle, Copy, LowRank, Scatter
from fedort.store.schemas import SchemaRecord, write_record


def trained_model(bundle: Bundle, weights: Weights, schema: Schema = PLAIN) -> onnx.ModelProto:
    model = onnx.load_model(bundle.verify(TEMPLATE, TENSORS).folder / TEMPLATE)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, value in trained_values(bundle, weights, initializers).items():
        if name in initializers:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(initializers[name].data_type)
            initializers[name].CopyFrom(numpy_helper.from_array(value.astype(dtype, copy=False), name))
    write_record(model, SchemaRecord(schema=replace(schema, augment=()), shape=bundle.signature[0].shape))
    return model


def export(bundle: Bundle, weights: Weights, path: Path, schema: Schema = PLAIN) -> Path:
    if path.exists() and not path.is_file():
        what = "a folder" if path.is_dir() else "not an ordinary file"
        raise InputError(f"{path}: this is {what}; name the .onnx file to write")
    content = trained_model(bundle, weights, schema).SerializeToString()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
    return path


def trained_values(
    bundle: Bundle, weights: Weights, initializers: Mapping[str, onnx.TensorProto]
) -> dict[str, Array]:
    """The parameters by name, and the initializers that are made from them."""
    values = bundle.manifest.split(weights)
    free_places = bundle.tensors() if any(isinstance(r, Scatter) for r in bundle.index.recipes) else {}

    def current(name: str) -> Array:
        return values[name] if name in values else numpy_helper.to_array(initializers[name])

    for recipe in bundle.index.recipes:
        match recipe:
            case Scatter(name, parameter):
                values[name] = current(name).copy()
                np.put(values[name], free_places[parameter], values[parameter])
            case LowRank(name, left, right, scale):
                values[name] = current(name) + scale * (values[left] @ values[right])
            case Copy(name, source, transposed):
                values[name] = current(source).T if transposed else current(source)
    return values

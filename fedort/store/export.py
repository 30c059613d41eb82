"""Put trained weights back into the user's own graph."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper

from fedort.config.settings import DETECTED, PLAIN, Schema, TextFormat
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError
from fedort.core.files import replacing
from fedort.store.bundle import TEMPLATE, TENSORS, Bundle, Copy, LowRank, Scatter
from fedort.store.schemas import SchemaRecord, write_record


def trained_model(
    bundle: Bundle, weights: Weights, schema: Schema = PLAIN, layout: TextFormat = DETECTED
) -> onnx.ModelProto:
    model = onnx.load_model(bundle.verify(TEMPLATE, TENSORS).folder / TEMPLATE)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, value in trained_values(bundle, weights, initializers).items():
        if name in initializers:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(initializers[name].data_type)
            initializers[name].CopyFrom(numpy_helper.from_array(value.astype(dtype, copy=False), name))
    what, terms = bundle.index.prediction, bundle.index.settings["loss"]
    bundle.check_schema(schema)
    if schema.scales_target and what:
        _in_own_units(model.graph, what.output, schema)
    is_built_in = bundle.has_built_in_loss
    plain = replace(schema, augment=(), standardize_target=False, target_mean=None, target_std=None)
    write_record(
        model,
        SchemaRecord(
            schema=plain,
            shape=bundle.signature[0].shape,
            layout=layout,
            prediction=what,
            class_axis=bundle.index.settings["class_axis"],
            loss=terms if is_built_in else None,
        ),
    )
    return model


def _in_own_units(graph: onnx.GraphProto, output: str, schema: Schema) -> None:
    """Make a model that was trained on standardized targets give output · std + mean."""
    stem = f"fedort/{len(graph.node)}/"  # an export may be trained and exported again
    at = next(at for at, node in enumerate(graph.node) if output in node.output)
    graph.node[at].output[list(graph.node[at].output).index(output)] = value = stem + "standardized"
    kind = next(
        (v.type.tensor_type.elem_type for v in graph.output if v.name == output), onnx.TensorProto.FLOAT
    )
    steps = ("Mul", schema.target_std or (1,), stem + "scaled"), ("Add", schema.target_mean or (0,), output)
    for place, (operator, numbers, result) in zip((at + 1, at + 3), steps, strict=True):
        constant = numpy_helper.from_array(np.array(numbers, onnx.helper.tensor_dtype_to_np_dtype(kind)))
        graph.node.insert(place, onnx.helper.make_node(operator, [value, stem + operator], [value := result]))
        graph.node.insert(place, onnx.helper.make_node("Constant", [], [stem + operator], value=constant))


def export(
    bundle: Bundle, weights: Weights, path: Path, schema: Schema = PLAIN, layout: TextFormat = DETECTED
) -> Path:
    if path.exists() and not path.is_file():
        what = "a folder" if path.is_dir() else "not an ordinary file"
        raise InputError(f"{path}: this is {what}; name the .onnx file to write")
    content = trained_model(bundle, weights, schema, layout).SerializeToString()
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

"""Put trained weights back into the user's own graph."""

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper

from fedort.config.settings import DETECTED, PLAIN, Schema, TextFormat
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError
from fedort.store.bundle import (
    CONSTANTS,
    SCALES,
    TEMPLATE,
    TENSORS,
    TOKENIZER,
    Bundle,
    Copy,
    LowRank,
    Scatter,
)
from fedort.store.onnx_files import Lazy, SplitModel, is_large, read_onnx
from fedort.store.schemas import SchemaRecord, write_record


def trained_model(
    bundle: Bundle, weights: Weights, schema: Schema = PLAIN, layout: TextFormat = DETECTED
) -> SplitModel:
    model, values = read_template(bundle)
    values = trained_values(bundle, weights, values)
    changed = {
        *bundle.manifest.split(weights),
        *(r.initializer for r in bundle.index.recipes),
        *bundle.index.narrowed,
    }
    stored = model.proto.graph.initializer
    # A base that was small enough to read whole may be too large once it is widened.
    large = {*model.large, *(t.name for t in stored if t.name in bundle.index.narrowed and is_large(t))}
    # All are computed before any is replaced, since one may be made from another.
    small = {t.name: values[t.name]() for t in stored if t.name in changed - large}
    for at, tensor in reversed(list(enumerate(stored))):
        tensor.data_type = bundle.index.narrowed.get(tensor.name, tensor.data_type)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if tensor.name.endswith(SCALES):
            model.large.pop(stored.pop(at).name, None)
        elif tensor.name in small:
            tensor.CopyFrom(
                numpy_helper.from_array(small[tensor.name].astype(dtype, copy=False), tensor.name)
            )
        elif tensor.name in changed:
            model.set_aside(tensor, partial(_as_type, values[tensor.name], dtype))
    for at, value in reversed(list(enumerate(model.proto.graph.value_info))):
        if value.name.endswith(SCALES):
            del model.proto.graph.value_info[at]
    for value in (*model.proto.graph.value_info, *model.proto.graph.input):
        if value.name in bundle.index.narrowed:
            value.type.tensor_type.elem_type = bundle.index.narrowed[value.name]
    what, terms = bundle.index.prediction, bundle.index.settings["loss"]
    bundle.check_schema(schema)
    if schema.scales_target and what:
        _in_own_units(model.proto.graph, what.output, schema)
    is_built_in = bundle.has_built_in_loss
    schema = bundle.completed(schema) if TOKENIZER in bundle.index.files else schema
    plain = replace(schema, augment=(), standardize_target=False, target_mean=None, target_std=None)
    write_record(
        model.proto,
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
    model = trained_model(bundle, weights, schema, layout)
    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    return path


def read_template(bundle: Bundle) -> tuple[SplitModel, dict[str, Lazy]]:
    """The user's graph, and the values that its initializers had before training."""
    model, shared = read_onnx(bundle.verify(TEMPLATE, TENSORS).folder / TEMPLATE)
    if shared:
        bundle.verify(CONSTANTS)
    # Later edits of the graph must not show through.
    stored = (
        SplitModel(copy.copy(model.proto), model.large).arrays() if bundle.index.narrowed else model.arrays()
    )
    widened = {
        name: partial(_widened, stored[name], stored.get(name + SCALES)) for name in bundle.index.narrowed
    }
    return model, stored | widened


def trained_values(bundle: Bundle, weights: Weights, initial: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """The initializers after training, the parameters, and LoRA's frozen factors."""
    stored = bundle.tensors() if any(not isinstance(r, Copy) for r in bundle.index.recipes) else {}
    values: dict[str, Lazy] = {name: array.view for name, array in stored.items() if name != "weights"}
    values |= initial
    values |= {name: array.view for name, array in bundle.manifest.split(weights).items()}
    for recipe in bundle.index.recipes:
        match recipe:
            case Scatter(name, parameter):
                values[name] = partial(_scattered, values[name], stored[parameter], values[parameter]())
            case LowRank(name, left, right, scale):
                values[name] = partial(_adapted, values[name], values[left](), values[right](), scale)
            case Copy(name, source, transposed):
                values[name] = partial(_transposed, values[source]) if transposed else values[source]
    return values


def _as_type(values: Lazy, dtype: Any) -> Array:
    return values().astype(dtype, copy=False)


def _widened(narrow: Lazy, scales: Lazy | None) -> Array:
    return narrow().astype(np.float32) * (scales() if scales else np.float32(1))


def _scattered(base: Lazy, places: Array, free: Array) -> Array:
    np.put(array := base().copy(), places, free)
    return array


def _adapted(base: Lazy, left: Array, right: Array, scale: float) -> Array:
    return np.asarray(base() + scale * (left @ right))


def _transposed(source: Lazy) -> Array:
    return source().T

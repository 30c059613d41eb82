"""Learns the shapes of a graph's values by running it, since ONNX's inference stops at a computed Reshape."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper

from fedort.core.arrays import Array
from fedort.core.manifest import Manifest
from fedort.data.dataset import Dataset
from fedort.data.samples import made_up_batch
from fedort.engine.compute import DEFAULT
from fedort.engine.graph_files import graph_session
from fedort.graph.proto import drop_unused
from fedort.store.bundle import Bundle

_SHAPE = "fedort/shape_of/"

Shape = tuple[int, ...]


def made_up(bundle: Bundle, examples: int) -> Dataset:
    """Examples that the model is known to take."""
    free = min(size for _, size in bundle.index.sample_sizes)
    return Dataset(made_up_batch(bundle.signature, (examples, free)), "made-up data")


def made_up_weights(manifest: Manifest) -> dict[str, Array]:
    """Parameters of a usual size, none zero."""
    random = np.random.default_rng(0)

    def made(shape: tuple[int, ...]) -> Array:
        if len(shape) < 2:
            return random.uniform(0.2, 0.6, shape)
        return random.normal(0, (min(shape[0], shape[1]) / math.prod(shape)) ** 0.5, shape)

    return {p.name: np.array(made(p.shape), np.float32) for p in manifest.parameters}


def giving(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy with only these values as its outputs."""
    (copy := onnx.ModelProto()).CopyFrom(model)
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    drop_unused(copy.graph)
    return copy


def probe_shapes(model: onnx.ModelProto, bundle: Bundle, feeds: Mapping[str, Array]) -> dict[str, Shape]:
    """The shape of every value in the graph itself, on these inputs."""
    (copy := onnx.ModelProto()).CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    copy.graph.node.extend(helper.make_node("Shape", [name], [_SHAPE + name]) for name in names)
    session = graph_session(giving(copy, (_SHAPE + name for name in names)), bundle, DEFAULT, optimize=False)
    found = session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})
    return (
        {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
        | {name: array.shape for name, array in feeds.items()}
        | {name: tuple(shape.tolist()) for name, shape in zip(names, found, strict=True)}
    )

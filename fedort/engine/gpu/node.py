"""A node of a protobuf graph, as a rewrite reads it."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import onnx
from onnx import numpy_helper, shape_inference

from fedort.core.arrays import Array
from fedort.graph.proto import Symbol, all_nodes, attributes_of


class Known:
    """The types and ranks of a model's values, as far as ONNX can infer them, and its constants."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    @cached_property
    def types(self) -> dict[str, int]:
        inferred = {name: kind.elem_type for name, kind in self._inferred.items()}
        return inferred | {name: tensor.data_type for name, tensor in self.constants.items()}

    @cached_property
    def ranks(self) -> dict[str, int]:
        inferred = {name: len(kind.shape.dim) for name, kind in self._inferred.items()}
        return inferred | {name: len(tensor.dims) for name, tensor in self.constants.items()}

    @cached_property
    def _inferred(self) -> dict[str, onnx.TypeProto.Tensor]:
        graphs = _graphs(shape_inference.infer_shapes(self._model).graph)
        return {value.name: value.type.tensor_type for g in graphs for value in (*g.input, *g.value_info)}

    @cached_property
    def constants(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for graph in _graphs(self._model.graph) for tensor in graph.initializer}

    @cached_property
    def _readers(self) -> dict[str, list[onnx.NodeProto]]:
        readers = defaultdict(list)
        for node in all_nodes(self._model.graph):
            for name in node.input:
                readers[name].append(node)
        return readers

    def only_indexes(self, name: str) -> bool:
        """Whether a value serves only as the indices of a gather or a scatter, which may be 32 bits wide."""
        return all(output.name != name for output in self._model.graph.output) and all(
            self.only_indexes(node.output[0])
            if node.op_type == "Reshape" and node.input[0] == name
            else node.op_type in ("Gather", "ScatterElements") and node.input[0] != name
            for node in self._readers[name]
        )


class Node:
    """Call it with an attribute's name for that attribute's value."""

    def __init__(self, node: onnx.NodeProto, known: Known) -> None:
        self.op_type, self.domain, self.attributes = node.op_type, node.domain, attributes_of(node)
        self.inputs = [Symbol(name) if name else None for name in node.input]
        self.x, self.outputs, self.known = Symbol(node.input[0]), list(node.output), known

    def __call__(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    @property
    def type(self) -> int | None:
        """The type of the first input, if that is known."""
        return self.known.types.get(self.x.name)

    def name_of(self, place: int) -> str:
        return value.name if (value := self.inputs[place]) else ""

    def constant(self, place: int) -> Array | None:
        """An input's value, if it is a constant."""
        tensor = self.known.constants.get(self.name_of(place))
        return None if tensor is None or tensor.external_data else numpy_helper.to_array(tensor)


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(entry.g for node in all_nodes(graph) for entry in node.attribute if entry.HasField("g"))]

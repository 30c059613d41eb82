"""How the graph uses an initializer."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from fedort.graph.builder import Value
from fedort.graph.nodes import attribute
from fedort.graph.structure import REARRANGEMENTS, data_inputs, literal, operands

_SETTING = "setting"  # it configures a node, and is not computed with
_NORM = {1: "scale", 2: "shift"}
_RECURRENT = {1: "recurrent", 2: "recurrent", 3: "bias", 4: _SETTING, 7: "recurrent"}
_SLOTS: dict[str, dict[int, str]] = {
    "Conv": {1: "kernel", 2: "bias"},
    "ConvTranspose": {1: "kernel", 2: "bias"},
    "Gemm": {0: "kernel", 1: "kernel", 2: "bias"},
    "MatMul": {0: "kernel", 1: "kernel"},
    "Einsum": dict.fromkeys(range(8), "kernel"),
    "Gather": {0: "embedding"},
    "PRelu": {1: "slope"},
    "BatchNormalization": _NORM | {3: "mean", 4: "variance"},
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), _NORM),
    "RMSNormalization": _NORM,
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _RECURRENT),
    **{op: dict.fromkeys(range(1, 4), _SETTING) for op in ("Resize", "Upsample", "Pad", "Dropout", "Clip")},
    **{op: dict.fromkeys(range(3), _SETTING) for op in ("Shape", "Size", "Range", "OneHot", "Equal")},
    **{op: dict.fromkeys(range(2), _SETTING) for op in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")},
    "CastLike": {1: _SETTING},
    "RotaryEmbedding": {1: _SETTING, 2: _SETTING},
}
_MOVES = REARRANGEMENTS | {"CastLike", "Slice", "Split", "Concat", "Expand", "Tile", "Gather"}
_NORMS = {op for op, slots in _SLOTS.items() if slots.get(1) == "scale"}


@dataclass(frozen=True)
class Use:
    """A place where an initializer, or something computed from constants and it, first meets the data."""

    kind: str  # one of the slots above, or "elementwise"
    node: ir.Node
    operand: Value
    direct: bool  # on the way it was at most rearranged
    other: Value  # the data that it meets

    @property
    def follows_norm(self) -> bool:
        """Whether this scales or shifts what a normalization put out."""
        node = _source(self.other)
        if node is not None and node.op_type == "Mul" and self.node.op_type == "Add":
            return any(_is_norm(_source(value)) for value in node.inputs)
        return self.node.op_type in ("Mul", "Add") and _is_norm(node)


class Usage:
    """Finds where a graph's initializers meet the data."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._data: set[Value] = set(data_inputs(graph))
        for node in graph.all_nodes():
            if node.op_type not in ("Shape", "Size") and not self._data.isdisjoint(operands(node)):
                self._data.update(node.outputs)
            if body := attribute(node, "body"):  # whatever a loop carries, but for unchanging weights
                self._data.update(
                    inner
                    for outer, inner in zip(node.inputs, body.inputs, strict=False)
                    if outer is None or not _is_passed_on(inner)
                )

    def raw_data(self, fixed_layers: Container[ir.Node]) -> set[Value]:
        """The data that has met no layer yet, other than these."""
        raw = set(data_inputs(self._graph))
        for node in self._graph.all_nodes():
            is_layer = node not in fixed_layers and any(
                kind != _SETTING and node.inputs[at] not in self._data
                for at, kind in _SLOTS.get(node.op_type, {}).items()
                if at < len(node.inputs)
            )
            if not is_layer and raw >= self._data.intersection(operands(node)):
                raw.update(self._data.intersection(node.outputs))
        return raw

    def uses(self, value: Value) -> list[Use]:
        return list(self._follow(value, direct=True, seen=set()))

    def _follow(self, value: Value, direct: bool, seen: set[Value]) -> Iterator[Use]:
        if value in seen:
            return
        seen.add(value)
        for node, at in value.uses():
            kind = _SLOTS.get(node.op_type, {}).get(at, "elementwise")
            other = next((operand for operand in node.inputs if operand in self._data), None)
            if kind == _SETTING:
                continue
            if node.op_type == "Loop" and _is_passed_on(inner := attribute(node, "body").inputs[at]):
                yield from self._follow(inner, direct, seen)
            elif other is None and kind in ("elementwise", "embedding", "kernel"):
                for output in node.outputs:
                    yield from self._follow(output, direct and node.op_type in _MOVES, seen)
            else:
                is_bias = node.op_type == "Add" and _is_bias_of(_source(other), value)
                yield Use("bias" if is_bias else kind, node, value, direct, other)


def is_vector(value: Value) -> bool:
    """Whether at most one axis is longer than 1. Unknown shapes get the benefit of the doubt."""
    if value.const_value is None:
        return True
    shape = value.const_value.shape.numpy()
    return bool(shape) and math.prod(shape) == max(shape)


def _is_passed_on(state: Value) -> bool:
    """Whether a loop hands this input to its next turn unchanged."""
    return state.is_graph_output() or any(
        node.op_type == "Identity" and node.outputs[0].is_graph_output() for node in state.consumers()
    )


def _source(value: Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    return _source(node.inputs[0]) if node is not None and node.op_type in REARRANGEMENTS else node


def _is_norm(node: ir.Node | None) -> bool:
    return node is not None and node.op_type in _NORMS


def _is_bias_of(node: ir.Node | None, value: Value) -> bool:
    """Whether the value can be this product's bias.

    A bias has a value for each of a product's outputs. One number for several is a literal.
    """
    if node is None or _SLOTS.get(node.op_type, {}).get(1) != "kernel" or not is_vector(value):
        return False
    kernel = literal(node.inputs[1])
    if kernel is None or value.const_value is None or value.const_value.size > 1:
        return True
    outputs_first = node.op_type == "Conv" or attribute(node, "transB")
    return kernel.ndim == 1 or kernel.shape[0 if outputs_first else 1 if kernel.ndim > 2 else -1] == 1


def layer_of(use: Use) -> ir.Node | None:
    """The product to which a bias belongs."""
    return _source(use.other) if use.node.op_type == "Add" else use.node

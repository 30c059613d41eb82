"""Traces the initializers that an ONNX exporter renamed back to their PyTorch parameters."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from fedort.preparation.weights.provenance import folded_from

_MADE_UP = re.compile(r"onnx::\w+|val_\d+|\d+")
_SCOPES = "pkg.torch.onnx.name_scopes"
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}  # PyTorch's place for each of ONNX's


@dataclass(frozen=True)
class Piece:
    """A part of an initializer: initializer[ours] is arrays[name][theirs], or the transpose of that."""

    name: str
    shape: tuple[int, ...]  # of the whole of arrays[name]
    transposed: bool = False
    ours: Any = ...
    theirs: Any = ...


Origin = tuple[Piece, ...]  # together, they fill one initializer


def whole(name: str, shape: tuple[int, ...], transposed: bool = False) -> Origin:
    return (Piece(name, shape[::-1] if transposed else shape, transposed),)


def find_origins(graph: ir.Graph) -> dict[str, list[Origin]]:
    """For each renamed initializer, what the graph tells of its origin, with the best evidence first."""
    origins: defaultdict[str, list[Origin]] = defaultdict(list)
    layers: Counter[str | None] = Counter()
    for node in graph:
        module = _module(node)
        if node.op_type == "MatMul" and len(shape := _renamed_shape(node.inputs[1])) == 2:
            # Linear stores (out, in), so even a square matrix is known to be transposed.
            weight = str(node.inputs[1].name)  # type: ignore[union-attr]
            origins[weight] += [whole(name, shape, True) for name in _linear_names(node, module)]
        elif node.op_type in _GATES and module is not None:
            for value, kinds in zip(
                node.inputs[1:4], ("weight_ih", "weight_hh", "bias_ih bias_hh"), strict=False
            ):
                if value is not None and (shape := _renamed_shape(value)):
                    names = [_within(module, f"{kind}_l{layers[module]}") for kind in kinds.split()]
                    origins[str(value.name)].append(tuple(_gates(names, shape, _GATES[node.op_type])))
            layers[module] += 1
    return dict(origins)


def _renamed_shape(value: ir.Value | None) -> tuple[int, ...]:
    if value is None or value.const_value is None or not _MADE_UP.fullmatch(value.name or ""):
        return ()
    return tuple(value.const_value.shape.numpy())


def _linear_names(node: ir.Node, module: str | None) -> Iterator[str]:
    weight = node.inputs[1]
    if weight is not None and len(sources := folded_from(weight)) == 1:
        yield sources[0]
    if module is not None:
        yield from (_within(module, name) for name in ("weight", "in_proj_weight"))
    for add in node.outputs[0].consumers():
        for bias in add.inputs if add.op_type == "Add" else ():
            if bias is not None and bias.is_initializer() and str(bias.name).endswith("bias"):
                yield str(bias.name).removesuffix("bias") + "weight"


def _gates(names: list[str], shape: tuple[int, ...], order: tuple[int, ...]) -> Iterator[Piece]:
    """The pieces of a recurrent weight. ONNX stacks directions, joins biases and reorders the gates."""
    directions, rows, *columns = shape
    width = rows // len(names) // len(order)
    blocks = [(name, gate) for name in names for gate in order]
    for direction, suffix in enumerate(("", "_reverse")[:directions]):
        for at, (name, gate) in enumerate(blocks):
            yield Piece(
                name + suffix,
                (width * len(order), *columns),
                ours=(direction, slice(at * width, (at + 1) * width)),
                theirs=slice(gate * width, (gate + 1) * width),
            )


def _module(node: ir.Node) -> str | None:
    """The dotted name of the module that made a node, if the exporter kept it."""
    if scopes := re.findall(r"'([^']*)'", node.metadata_props.get(_SCOPES, ""))[:-1]:
        return str(scopes[-1])
    if not (node.name or "").startswith("/"):
        return None
    path: list[str] = []
    for scope in str(node.name).split("/")[1:-1]:  # as in /blocks.0/mix/mix.2/MatMul
        *parents, last = scope.split(".")
        path += [last] if path[-len(parents) :] == parents else [*parents, last]
    return ".".join(path)


def _within(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name

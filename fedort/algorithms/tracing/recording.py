"""The graph into which traced operations are written."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import onnx

from fedort.graph.builder import Target, Value


@dataclass
class Recording:
    """A graph that is being traced. A loss has one of its own, within that of its method."""

    name: str
    target: Target
    shows_values: bool = False  # for debugging: `float` and `if` read a traced value's first sample
    take_in: Callable[[Any], Value] | None = None  # makes a loss's input for a value from outside it
    is_open: bool = True


def fingerprint(graph: onnx.GraphProto, *facts: Iterable[object]) -> str:
    """A digest of what a graph computes, whatever the order of its nodes and the names between them."""

    def digest(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    known = {t.name: digest(t.data_type, list(t.dims), t.raw_data) for t in graph.initializer}
    for node in graph.node:
        settings = [(a.name, a.i, a.s, list(a.ints), list(a.strings)) for a in node.attribute]
        whole = digest(node.op_type, settings, [known.get(name, name) for name in node.input])
        # A Call's name is the prefix of its outputs', and the rest of each says which value it is.
        known |= {name: digest(whole, node.name and name.removeprefix(node.name)) for name in node.output}
    return digest(sorted((y.name, known.get(y.name, y.name)) for y in graph.output), *map(list, facts))

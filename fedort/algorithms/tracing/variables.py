"""An algorithm's variables: `client.scratch`, `client.kept` and `client.server`, and what it sends."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedort.algorithms.tracing.errors import TraceError
from fedort.algorithms.tracing.tensor import FLOAT, TracedTensor, describe, placeholder, sizes_of
from fedort.algorithms.tracing.vector import ZERO, Shapes, Vector, expanded
from fedort.rounds.program import IS_SET, VariableRole

VariableKey = tuple[VariableRole, str]
VariableLayout = tuple[int, ...] | None  # a tensor's shape, or None for a vector

RECEIVED: VariableKey = ("received", "")
DELTA: VariableKey = ("delta", "")
OURS = "fedort/"  # the prefix of the variables that fedort adds to an algorithm's own


@dataclass
class Layouts:
    """What is known of each variable. Reading may come before assigning, so it takes several traces."""

    shapes: Shapes  # of the trained weights
    personal: tuple[str, ...]
    known: dict[VariableKey, VariableLayout] = field(default_factory=lambda: {RECEIVED: None, DELTA: None})
    accumulated: set[str] = field(default_factory=set)
    is_final: bool = False  # in an eager run, whose storage and traffic the trace has decided

    def of(self, key: VariableKey) -> VariableLayout:
        return self.known.get(key, ())

    def left_out(self, key: VariableKey) -> tuple[str, ...]:
        """The weights for which a vector has no tensors: what travels has none for the personal ones."""
        travels = key[0] in ("server", "sent", "delta") or (key[0] == "kept" and key[1] in self.accumulated)
        return self.personal if travels else ()

    def tensors(self, key: VariableKey) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The input's name and the shape of each of a variable's tensors, by the name of its weight."""
        layout, left_out = self.of(key), self.left_out(key)
        shapes = self.shapes if layout is None else {"": layout}
        return {
            name: (f"fedort/{key[0]}/{key[1]}/{at}", shape)
            for at, (name, shape) in enumerate(shapes.items())
            if name not in left_out
        }

    def flat_shape(self, key: VariableKey) -> tuple[int, ...]:
        """The shape that a variable has on the server, where a vector is flat."""
        layout = self.of(key)
        return (sum(math.prod(s) for _, s in self.tensors(key).values()),) if layout is None else layout

    def widen(self, key: VariableKey, layout: VariableLayout) -> None:
        """Note that the variable is given a value of this layout. A number fits any."""
        is_new = key not in self.known or self.known[key] == () != layout
        if is_new and self.is_final and key[0] != "scratch":
            raise TraceError(
                f"{key[0]}[{key[1]!r}] was not {describe_layout(layout)} at start-up, where this branch was "
                "not taken. Assign or send it outside the branch too, or write np.where(condition, a, b)"
            )
        if is_new:
            self.known[key] = layout
        elif layout not in ((), self.known[key]):
            old, new = describe_layout(self.known[key]), describe_layout(layout)
            raise TraceError(f"{key[0]}[{key[1]!r}] is {old} elsewhere, and this is {new}; use another name")


class Variables:
    """The variables' current values. `load` gives a tensor's first, from its input's name and its shape."""

    def __init__(self, layouts: Layouts, load: Callable[[VariableKey, str, tuple[int, ...]], Any]) -> None:
        self.layouts, self._load = layouts, load
        self.values: dict[VariableKey, Any] = {}

    def read(self, key: VariableKey) -> Any:
        if key not in self.values:
            leaves = {name: self._load(key, *tensor) for name, tensor in self.layouts.tensors(key).items()}
            shapes, is_vector = self.layouts.shapes, self.layouts.of(key) is None
            self.values[key] = (
                Vector(shapes, dict.fromkeys(shapes, ZERO) | leaves) if is_vector else leaves[""]
            )
        value = self.values[key]
        return value.copy() if isinstance(value, np.ndarray | TracedTensor) else value

    def write(self, key: VariableKey, value: Any) -> None:
        if not isinstance(value, Vector | TracedTensor | np.ndarray | np.generic | int | float):
            raise TraceError(
                f"a vector, a tensor or a number can be stored or sent, not {type(value).__name__}"
            )
        sizes = None if isinstance(value, Vector) else sizes_of(value)
        if None in (sizes or ()):
            raise TraceError(f"{describe(value)} cannot outlast its batch; take its sum or its mean")
        self.layouts.widen(key, None if sizes is None else tuple(size or 0 for size in sizes))
        if (layout := self.layouts.of(key)) is None:
            vector = Vector.of(self.layouts.shapes, value)
            left_out = dict.fromkeys(self.layouts.left_out(key), ZERO)
            self.values[key] = Vector(
                vector.shapes, {n: as_float(x) for n, x in vector.leaves.items()} | left_out
            )
        else:
            self.values[key] = expanded(as_float(value), layout).copy()


class Store:
    """Variables by name. What has not been set reads as zero."""

    def __init__(self, variables: Variables, role: VariableRole, prefix: str = "") -> None:
        self._variables, self._prefix = variables, prefix
        self._role: VariableRole = role

    def __getitem__(self, name: str) -> Any:
        value = self._variables.read(self._key(name))
        # An assignment by name could not reach the server, nor tell `get` that the variable is set.
        is_fixed = self._role == "server" or self._mark(name) in self._variables.layouts.known
        if is_fixed and isinstance(value, Vector):
            also = ", which is also read with get," * (self._role != "server")
            return Vector(value.shapes, value.leaves, f"client.{self._role}[{name!r}]{also}")
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        if self._role == "server":
            raise TraceError(
                "only the server rule can set client.server; reach it with client.send(name, value)"
            )
        self._variables.write(self._key(name), value)
        if self._mark(name) in self._variables.layouts.known:
            self._variables.write(self._mark(name), 1)

    def get(self, name: str, default: Any = 0) -> Any:
        """The variable's value, or `default` until it has been set."""
        layouts = self._variables.layouts
        if self._role == "kept" and name in layouts.accumulated:
            raise TraceError(f"what accumulates starts from zero; write default + client.kept[{name!r}]")
        layouts.widen(self._key(name), None if isinstance(default, Vector) else tuple(np.shape(default)))
        layouts.widen(self._mark(name), ())
        chosen = np.where(self._variables.read(self._mark(name)), self[name], default)
        return chosen[()] if isinstance(chosen, np.ndarray) else chosen

    def __contains__(self, name: object) -> bool:
        raise TraceError(
            f"whether {name!r} is set is not known while tracing; it reads as zero until then, or write "
            f"client.{self._role}.get({name!r}, default)"
        )

    def _key(self, name: str) -> VariableKey:
        if not (isinstance(name, str) and name):
            raise TraceError(f"a variable's name is a text, and not {name!r}")
        return self._role, self._prefix + name

    def _mark(self, name: str) -> VariableKey:
        """The variable that says whether another has been set."""
        return self._role, IS_SET + name


def describe_layout(layout: VariableLayout) -> str:
    return "a vector" if layout is None else describe(placeholder(layout))


def as_float(value: Any) -> Any:
    if isinstance(value, TracedTensor):
        return value if value.dtype == FLOAT else value.astype(FLOAT)
    return np.array(value, FLOAT)[()]

"""A traced algorithm in the form in which it travels: its variables, and the ONNX graphs that change them."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Literal

import msgspec

from fedort.core.arrays import Array, views

# How long a variable lasts, and where it comes from or goes to. docs/protocol.md describes each.
VariableRole = Literal["received", "scratch", "kept", "server", "sent", "delta"]
Method = Literal["begin", "step", "finish"]

CALL = "Call"  # the node that stands for one copy of the model, which an engine puts in its place
MODEL = ""  # the name of the bundle's own graph, among the parts that a Call may name
SCALAR = "fedort/scalar/"  # with a name such as "lr": an input that the training loop sets
STEP_SIZE = "step_size"  # the scalar −lr
SAME_SHAPES = "same shapes"  # the note on an Add that does not broadcast, so that it may be done in place
OWN_LOSS = "fedort/own_loss"  # in a part with an algorithm's loss: the model's own
PROGRAM = "program"  # its name among a lease's downloads
SENT = "sent/"  # with a name: the key of a value that is sent
IS_SET = "fedort/is_set/"  # with a variable's name: another of its role, which is 1 once that one is set
OWN_WEIGHTS = "own"  # the key in a client's state of the weights that it evaluates and exports
OWN_STATISTICS = "own/statistics"  # and of BatchNorm's statistics under those weights


class Variable(msgspec.Struct, frozen=True, dict=True):
    """A value that outlasts a step: a vector, with a tensor for each weight, or a single tensor."""

    role: VariableRole
    name: str
    key: str  # in a client's state, or on the wire. Variables of other roles may have the same
    tensors: dict[str, tuple[int, ...]]  # the graphs' inputs that hold it, in the order of its flat form
    is_vector: bool
    accumulates: bool = False  # a sent value that is also added to the kept one of its name

    @property
    def identity(self) -> tuple[str, str]:
        return self.role, self.name

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.tensors.values()))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that it has on the server, where a vector is flat."""
        return (self.size,) if self.is_vector else next(iter(self.tensors.values()))

    def split(self, flat: Array) -> dict[str, Array]:
        """A view of each tensor within the flat form."""
        return views(flat, self.tensors)


class Stage(msgspec.Struct, frozen=True):
    """One graph of a method. Its outputs are the next values of weights and variables."""

    method: Method
    graph: bytes
    over_data: bool = False  # it runs on each batch of the client's data, and not just once
    piece_size: int = 0  # in a step, it then runs on each piece of the batch


class Part(msgspec.Struct, frozen=True):
    """The model's gradient graph for one of the algorithm's own losses, and its other forms."""

    portable: bytes
    forms: dict[str, bytes] = {}
    optimize: bool = True


class Program(msgspec.Struct, frozen=True):
    """All that a client does in a round, apart from clipping, noise and masking."""

    fingerprint: str  # of what it computes, however the Python is worded
    variables: tuple[Variable, ...]
    stages: tuple[Stage, ...]
    parts: dict[str, Part] = {}

    def of(self, *roles: VariableRole) -> list[Variable]:
        return [variable for variable in self.variables if variable.role in roles]

    def accumulations(self) -> Iterator[tuple[Variable, Variable]]:
        """Each sent value that is added to a kept one, with that one."""
        for sent in self.of("sent"):
            yield from (
                (sent, kept) for kept in self.of("kept") if sent.accumulates and kept.name == sent.name
            )


class Traced(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a task says of its program, which is downloaded beside the weights."""

    fingerprint: str
    keeps_state: bool

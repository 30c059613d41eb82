"""The model as an algorithm sees it: a batch, a forward pass, and a loss of the algorithm's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper

from fedort.algorithms.tracing.errors import TraceError, UnknownAttribute, UnknownName
from fedort.algorithms.tracing.recording import Recording, fingerprint
from fedort.algorithms.tracing.tensor import (
    TracedTensor,
    as_traced,
    describe,
    read_only,
    sizes_of,
    type_of,
    value_in,
)
from fedort.algorithms.tracing.vector import Shapes, Vector
from fedort.core.arrays import Array
from fedort.core.errors import listing, suggestion
from fedort.graph.builder import building_into, op
from fedort.graph.proto import ProtoGraph, Symbol, drop_unused, empty_model
from fedort.store.bundle import LOSS

GIVEN = "fedort/given/"  # with a number: an input of a loss that its gradient does not pass through


class Values(Protocol):
    """The values that a bundle's model computes, and made-up samples of them."""

    @property
    def fields(self) -> Sequence[str]:
        """The names of a batch's arrays."""

    def find(self, name: str) -> str:
        """The graph's name for a hidden value, or for "output" or "features". Raises KeyError with advice."""

    def samples(self, name: str) -> list[Array]:
        """A value, or an array of the batch, for two batches of other sizes."""


class Batch(Mapping[str, Any]):
    """One batch of a client's data: its arrays, by the names of the model's inputs and targets."""

    def __init__(self, fields: Sequence[str], read: Callable[[str], Any], source: Any = None) -> None:
        self._fields, self._read = fields, read
        self.source = source  # what an eager run needs to feed it to the model

    @property
    def size(self) -> Any:
        """The number of examples."""
        return self[self._fields[0]].shape[0] * np.float32(1)

    def __getitem__(self, name: str) -> Any:
        if name not in self._fields:
            raise UnknownName(f"a batch has no array {name}; it has {listing(self._fields)}")
        return read_only(self._read(name), "a batch")

    def __iter__(self) -> Iterator[str]:
        raise TraceError(f"a batch's arrays are found by name, as in batch[{self._fields[-1]!r}]")

    def __len__(self) -> int:
        raise TraceError("the size of a batch is not known while tracing; write batch.size")


class Forward:
    """The model run on one batch: its loss, and by name its outputs and hidden values."""

    def __init__(self, values: Values | None, weights: Vector, read: Callable[[str], Any]) -> None:
        self.weights, self._values, self._read = weights, values, read

    @property
    def loss(self) -> Any:
        """The batch's mean loss, as `model.loss` defines it."""
        return self._read(LOSS)

    @property
    def output(self) -> Any:
        """What that loss reads: for a classifier, the logits."""
        return self["fedort/output"]

    @property
    def features(self) -> Any:
        """The input of the last linear layer."""
        return self["fedort/features"]

    def __getitem__(self, name: str) -> Any:
        if name in self.weights.shapes:
            return self.weights[name]
        assert self._values is not None
        try:
            found = self._values.find(name)
        except KeyError as error:
            raise UnknownName(*error.args) from None
        return self._read(found).copy()

    def __getattr__(self, name: str) -> Any:
        known = suggestion(name, ("loss", "output", "features", "weights"))
        raise UnknownAttribute(f"the model has no {name}; {known}. A named value is read as model[{name!r}]")


LossFunction = Callable[[Forward], Any]


@dataclass(frozen=True)
class TracedLoss:
    """An algorithm's loss as a graph. Its inputs are values of the model, and `given` ones."""

    name: str  # the graph's fingerprint
    place: str  # of its function, for messages
    model: onnx.ModelProto
    given: dict[str, Any]

    @property
    def shapes(self) -> dict[str, list[tuple[int, ...]]]:
        """The shapes of each given value's samples."""
        return {n: [np.shape(s) for s in getattr(x, "samples", [x])] for n, x in self.given.items()}


def trace_loss(
    function: LossFunction,
    values: Values | None,
    shapes: Shapes,
    samples: Callable[[str], Sequence[Array]],
    shows_values: bool,
) -> TracedLoss:
    """Call the function on a model whose values are traced, and carry these samples."""
    if not callable(function):
        raise TraceError(
            f"loss is a function of the model, such as lambda model: model.loss; not {function!r}"
        )
    model = empty_model()
    target, inputs = ProtoGraph(model.graph, "fedort/loss_term/"), dict[str, TracedTensor]()
    given: dict[str, Any] = {}

    def add_input(name: str, dtype: np.dtype[Any]) -> Symbol:
        return target.add_input(None, name, helper.np_dtype_to_tensor_dtype(dtype))

    def take_in(value: Any) -> Symbol:
        given[name := f"{GIVEN}{len(given)}"] = value
        return add_input(name, type_of(value))

    def read(name: str) -> TracedTensor:
        if name not in inputs:
            found = samples(name)
            inputs[name] = as_traced(recording, add_input(name, found[0].dtype), found)
        return inputs[name]

    recording = Recording("a loss", target, shows_values, take_in)
    result = function(Forward(values, Vector(shapes, {n: read(n) for n in shapes}, "model.weights"), read))
    if isinstance(result, Vector) or result is None or sizes_of(result):
        what = "nothing" if result is None else "a vector" if isinstance(result, Vector) else describe(result)
        raise TraceError(
            f"a loss must return one number, such as a mean over the batch, and this gives {what}"
        )
    if getattr(result, "recording", None) is not recording:
        raise TraceError("the loss does not read the model that it is passed, so it has no gradient")
    with building_into(target):
        target.name_output(op.Identity(value_in(recording, result, np.dtype(np.float32))), "fedort/result")
    recording.is_open = False
    drop_unused(model.graph)
    code = getattr(function, "__code__", None)
    place = f"{code.co_filename}, line {code.co_firstlineno}: the loss" if code else "the algorithm's loss"
    used = {value.name: given[value.name] for value in model.graph.input if value.name in given}
    return TracedLoss(fingerprint(model.graph), place, model, used)

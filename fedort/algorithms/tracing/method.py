"""Traces one of an algorithm's methods into the graphs of its stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from fedort.algorithms.tracing.errors import TraceError
from fedort.algorithms.tracing.model import Batch, Forward, LossFunction, TracedLoss, Values, trace_loss
from fedort.algorithms.tracing.recording import Recording
from fedort.algorithms.tracing.tensor import FLOAT, TracedTensor, as_traced, placeholder, value_in
from fedort.algorithms.tracing.variables import OURS, Layouts, VariableKey, Variables
from fedort.algorithms.tracing.vector import Vector, differ, expanded
from fedort.graph.builder import Value, building_into, op
from fedort.graph.proto import ProtoGraph, Symbol, drop_unused, empty_model
from fedort.rounds.program import CALL, MODEL, OWN_LOSS, SCALAR, Method
from fedort.store.bundle import GRADIENT, LOSS, NEXT_VALUE


@dataclass
class Tracing:
    """What the methods of one trace share, and what they leave."""

    layouts: Layouts
    statistics: list[str]  # BatchNorm's, by name
    values: Values | None  # None where the model's values are never read
    shows_values: bool
    piece_size: int = 0  # of the pieces over which a step's gradients are accumulated, if they are
    stages: list[tuple[Method, onnx.ModelProto, bool]] = field(default_factory=list)
    losses: dict[str, TracedLoss] = field(default_factory=dict)


class TracedMethod:
    """Records `begin`, `step` or `finish`. Tensors that outlast it are its inputs and outputs."""

    def __init__(self, method: Method, tracing: Tracing) -> None:
        self.method, self._tracing, self._model = method, tracing, empty_model()
        self._target = ProtoGraph(self._model.graph, "fedort/algorithm/")
        self._recording = Recording(f"{method}()", self._target, tracing.shows_values)
        self._inputs: dict[str, TracedTensor] = {}
        self._calls: list[tuple[onnx.NodeProto, str]] = []  # each with the name of its model's own loss
        self._first_gradient: int | None = None
        self._is_averaging = False
        self.variables = Variables(tracing.layouts, self._load)
        shapes = tracing.layouts.shapes
        self.weights = Vector(shapes, {n: self._input(n, [placeholder(s)]) for n, s in shapes.items()})

    def batch(self) -> Batch:
        values = self._tracing.values
        return Batch(values.fields if values else (), lambda name: self._input(name, self._samples(name)))

    def scalar(self, name: str) -> TracedTensor:
        return self._input(SCALAR + name, [placeholder(())])

    def forward(self, weights: Vector, batch: Batch) -> Forward:
        return Forward(self._tracing.values, weights, self._call(MODEL, weights, {}))

    def gradient(self, weights: Vector, batch: Batch, loss: LossFunction | None) -> Vector:
        tracing, part, given = self._tracing, MODEL, {}
        if loss is not None:
            traced = trace_loss(loss, tracing.values, weights.shapes, self._samples, tracing.shows_values)
            part, given = tracing.losses.setdefault(traced.name, traced).name, traced.given
        if self._first_gradient is None:
            self._first_gradient = len(self._calls)
        read = self._call(part, weights, given)
        gradient = Vector(weights.shapes, {name: read(GRADIENT + name) for name in weights})
        return self._accumulated(gradient) if self._is_in_pieces else gradient

    @property
    def _is_in_pieces(self) -> bool:
        return self.method == "step" and bool(self._tracing.piece_size)

    def _accumulated(self, gradient: Vector) -> Any:
        """Add a stage that sums the last call's gradient over the batch's pieces, and return the sum."""
        key: VariableKey = ("scratch", f"{OURS}accumulated/{len(self._calls)}")
        so_far = self.variables.read(key) * self.scalar("carry")  # which is 0 for the first piece
        self.variables.write(key, so_far + gradient * self.scalar("share"))
        is_first = self._first_gradient == len(self._calls) - 1
        self._add_stage(self._leaves(key) | (self._outcome() if is_first else {}), over_data=True)
        del self.variables.values[key]
        return self.variables.read(key)

    def _outcome(self) -> dict[str, Any]:
        """The step's loss and BatchNorm's statistics, which are those of its first gradient."""
        node, loss = self._calls[self._first_gradient or 0]
        statistics = (NEXT_VALUE + name for name in self._tracing.statistics)
        return {LOSS: self._result(node, loss)} | {name: self._result(node, name) for name in statistics}

    def average(self, function: Callable[[Batch], Any]) -> Any:
        """Add a stage that sums over the batches into a variable, and return that variable."""
        if self._is_averaging:
            raise TraceError("one client.average cannot be within another; call the inner one first")
        earlier = sum(method == self.method for method, _, _ in self._tracing.stages)
        key: VariableKey = ("scratch", f"{OURS}average/{self.method}/{earlier}")
        before, self._is_averaging = self._state(), True
        term = function(self.batch())
        self._is_averaging = False
        if term is None or any(differ(before.get(name), x) for name, x in self._changes().items()):
            raise TraceError("the function that client.average is given returns a value, and assigns nothing")
        self.variables.write(key, self.variables.read(key) + term * self.scalar("share"))
        self._add_stage(self._leaves(key), over_data=True)
        del self.variables.values[key]
        return self.variables.read(key)

    def close(self) -> None:
        """Add the method's last stage, which stores whatever has been assigned."""
        results = {NEXT_VALUE + name: value for name, value in self._changes().items()}
        if self.method == "step" and not (self._is_in_pieces and self._first_gradient is not None):
            if not self._calls:
                self.forward(self.weights, self.batch())
            results |= self._outcome()
        if results:
            self._add_stage(results, over_data=False)
        self._recording.is_open = False

    def _state(self) -> dict[str, Any]:
        """The current value of every tensor of the weights and the variables, by its input's name."""
        state = dict(self.weights.leaves)
        for key in self.variables.values:
            state |= {name.removeprefix(NEXT_VALUE): x for name, x in self._leaves(key).items()}
        return state

    def _changes(self) -> dict[str, Any]:
        return {name: x for name, x in self._state().items() if differ(x, self._inputs.get(name))}

    def _leaves(self, key: VariableKey) -> dict[str, Any]:
        value = self.variables.values[key]
        leaves = value.leaves if isinstance(value, Vector) else dict.fromkeys(["", *self.weights], value)
        tensors = self._tracing.layouts.tensors(key)
        return {NEXT_VALUE + name: leaves.get(weight, 0) for weight, (name, _) in tensors.items()}

    def _add_stage(self, results: Mapping[str, Any], over_data: bool) -> None:
        shapes = self._shapes()
        values = {
            name: self._value(x, shapes.get(name.removeprefix(NEXT_VALUE))) for name, x in results.items()
        }
        stage = empty_model()
        stage.graph.CopyFrom(self._model.graph)
        target = ProtoGraph(stage.graph, "fedort/result/")
        with building_into(target):
            for name, value in values.items():
                target.name_output(op.Identity(value), name)
        drop_unused(stage.graph)
        fields = self._tracing.values.fields if self._tracing.values else ()
        reads_batch = any(n.op_type == CALL or set(fields).intersection(n.input) for n in stage.graph.node)
        if reads_batch and self.method != "step" and not over_data:
            raise TraceError(
                "a value of one batch is used outside client.average; return it from the function"
            )
        self._tracing.stages.append((self.method, stage, over_data))

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        layouts = self._tracing.layouts
        return {**layouts.shapes, **dict(t for key in layouts.known for t in layouts.tensors(key).values())}

    def _value(self, x: Any, shape: tuple[int, ...] | None, dtype: Any = FLOAT) -> Value:
        """A traced value or a constant in this graph, expanded to the shape if one is given."""
        is_small_constant = not isinstance(x, TracedTensor) and shape not in (None, np.shape(x))
        x = expanded(x, shape) if isinstance(x, TracedTensor) and shape is not None else x
        with building_into(self._target):
            value = value_in(self._recording, x, dtype)
            return op.Expand(value, list(shape or ())) if is_small_constant else value

    def _call(self, part: str, weights: Vector, given: Mapping[str, Any]) -> Callable[[str], TracedTensor]:
        """Add a copy of the model, and return the function that reads a value of it."""
        bound = {name: self._value(leaf, weights.shapes[name]) for name, leaf in weights.leaves.items()}
        bound |= {name: self._value(value, None, None) for name, value in given.items()}
        node = helper.make_node(
            CALL, [x.name for x in bound.values()], [], f"fedort/call/{len(self._calls)}/"
        )
        node.domain = "fedort"
        node.attribute.extend([helper.make_attribute("part", part), helper.make_attribute("takes", [*bound])])
        self._model.graph.node.append(node)
        self._calls.append((self._model.graph.node[-1], LOSS if part == MODEL else OWN_LOSS))
        return partial(self._result, self._calls[-1][0])

    def _result(self, call: onnx.NodeProto, name: str) -> TracedTensor:
        if call.name + name not in call.output:
            call.output.append(call.name + name)
        return as_traced(self._recording, Symbol(call.name + name), self._samples(name))

    def _samples(self, name: str) -> list[Any]:
        shapes = self._tracing.layouts.shapes
        if name.removeprefix(GRADIENT) in shapes or name in (LOSS, OWN_LOSS) or name.startswith(NEXT_VALUE):
            return [placeholder(shapes.get(name.removeprefix(GRADIENT), ()))]
        assert self._tracing.values is not None
        return self._tracing.values.samples(name)

    def _load(self, key: VariableKey, name: str, shape: tuple[int, ...]) -> TracedTensor:
        layouts = self._tracing.layouts
        layouts.known.setdefault(key, ())
        tensor = self._input(name, [placeholder(shape)])
        tensor.unset = frozenset([key] if layouts.of(key) == () else [])
        return tensor

    def _input(self, name: str, samples: list[Any]) -> TracedTensor:
        if name not in self._inputs:
            kind = helper.np_dtype_to_tensor_dtype(samples[0].dtype)
            value = self._target.add_input(samples[0].shape if len(samples) == 1 else None, name, kind)
            self._inputs[name] = as_traced(self._recording, value, samples)
        return self._inputs[name]

"""Runs an algorithm's own Python on NumPy's arrays, a step at a time, so that it can be debugged."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.errors import blaming
from fedort.algorithms.tracing.model import Batch, Forward, LossFunction, TracedLoss, trace_loss
from fedort.algorithms.tracing.tensor import traced_type
from fedort.algorithms.tracing.variables import Layouts, Variables
from fedort.algorithms.tracing.vector import Vector, expanded
from fedort.config.settings import LocalSettings
from fedort.core.arrays import Array, Weights
from fedort.data.dataset import Dataset
from fedort.engine.model_values import ModelValues
from fedort.engine.module import Batches
from fedort.rounds.program import MODEL, OWN_LOSS, STEP_SIZE, Method, Part, Variable
from fedort.store.bundle import GRADIENT, LOSS, NEXT_VALUE

PrepareLoss = Callable[[TracedLoss, Mapping[str, Array]], Part]  # for batches of the shapes of this one


class EagerModule:
    """A `Learner` that calls the algorithm's methods. ORT computes only the model's values and gradients."""

    engine = "portable"
    is_random = True  # so that it is always given a key
    method: Method
    weights: Vector

    def __init__(
        self,
        algorithm: Algorithm,
        local: LocalSettings,
        layouts: Layouts,
        values: ModelValues,
        prepare: PrepareLoss,
    ) -> None:
        self.bundle, self._manifest = values.bundle, values.bundle.manifest
        self._algorithm, self._local, self._layouts = algorithm, local, replace(layouts, is_final=True)
        self._values, self._prepare = values, prepare
        self._scalars: dict[str, float] = {}
        self._statistics: dict[str, Array] = {}
        self._outcome: list[Array] = []  # of the step's first gradient: its loss, and the next statistics
        self._first_forward: Vector | None = None

    def set_weights(self, weights: Weights) -> None:
        arrays = self._manifest.split(weights.astype(np.float32))
        self.weights = Vector(self._layouts.shapes, {name: arrays.pop(name) for name in self._layouts.shapes})
        self._statistics = arrays

    def get_weights(self) -> Weights:
        return self._manifest.join(dict(self.weights.copy().items()) | self._statistics)

    def hold(self, data: Dataset) -> Dataset:
        return data

    def reset(self, values: Iterable[tuple[Variable, Array]] = ()) -> None:
        given = {
            name: part.copy() for variable, flat in values for name, part in variable.split(flat).items()
        }

        def load(key: object, name: str, shape: tuple[int, ...]) -> Any:
            return (given[name] if name in given else np.zeros(shape, np.float32))[()]

        self.variables = Variables(self._layouts, load)

    def read(self, variable: Variable) -> Array:
        value = self.variables.read(key := (variable.role, variable.name))
        parts = [value[name] for name in self._layouts.tensors(key)] if variable.is_vector else [value]
        return np.concatenate([np.empty(0), *map(np.ravel, parts)], dtype=np.float32)

    def set_scalars(self, **values: float) -> None:
        self._scalars |= values

    def run(self, method: Method, batches: Batches) -> None:
        self._batches = batches
        self._call(method)

    def step(self, batch: Dataset, key: int) -> float:
        self._outcome, self._first_forward = [], None
        self._call("step", view := self._batch(batch, key))
        loss, *statistics = self._outcome or self._compute(
            MODEL,
            [LOSS, *self._next_statistics],
            self.weights if self._first_forward is None else self._first_forward,
            view,
        )
        self._statistics = dict(zip(self._statistics, statistics, strict=True))
        return float(loss)

    def scalar(self, name: str) -> Any:
        return np.float32(-self._scalars["lr"] if name == STEP_SIZE else self._scalars[name])

    def forward(self, weights: Vector, batch: Batch) -> Forward:
        if self._first_forward is None:
            self._first_forward = weights
        read = cache(lambda name: self._value(name, weights, batch))
        return Forward(self._values, weights, lambda name: read(name)[()])

    def gradient(self, weights: Vector, batch: Batch, loss: LossFunction | None) -> Vector:
        part, given = MODEL, {}
        if loss is not None:
            traced = trace_loss(
                loss, self._values, weights.shapes, lambda n: [self._value(n, weights, batch)], True
            )
            part, given = self._part_for(traced, batch), traced.given
        names = [*(GRADIENT + name for name in weights), LOSS if part == MODEL else OWN_LOSS]
        results = self._compute(part, [*names, *self._next_statistics], weights, batch, given)
        self._outcome = self._outcome or results[len(weights.shapes) :]
        return Vector(weights.shapes, dict(zip(weights, results, strict=False)))

    def average(self, function: Callable[[Batch], Any]) -> Any:
        return sum(function(self._batch(batch, key)) * self.scalar("share") for batch, key in self._batches())

    @property
    def _next_statistics(self) -> list[str]:
        return [NEXT_VALUE + name for name in self._statistics]

    def _call(self, method: Method, *batch: Batch) -> None:
        self.method = method
        # Divergence is reported later, as it is for a graph.
        with blaming(type(self._algorithm).__name__), np.errstate(all="ignore"):
            getattr(self._algorithm, method)(ClientView(self, self._local), *batch)

    def _batch(self, batch: Dataset, key: int) -> Batch:
        arrays = batch.arrays
        return Batch(
            self._values.fields, lambda n: arrays[n].astype(traced_type(arrays[n].dtype)), (arrays, key)
        )

    def _value(self, name: str, weights: Vector, batch: Batch) -> Array:
        if name in weights.shapes or name in self._values.fields:
            return np.asarray(weights[name] if name in weights.shapes else batch.source[0][name])
        return self._compute(MODEL, [name], weights, batch)[0]

    def _compute(
        self,
        part: str,
        names: list[str],
        weights: Vector,
        batch: Batch,
        given: Mapping[str, Any] | None = None,
    ) -> list[Array]:
        tensors = {name: expanded(leaf, weights.shapes[name]) for name, leaf in weights.leaves.items()}
        feeds = {name: np.asarray(x, np.float32) for name, x in tensors.items()}
        feeds |= {name: np.asarray(x, traced_type(x.dtype)) for name, x in (given or {}).items()}
        arrays, key = batch.source
        return self._values.compute(part, names, {**feeds, **self._statistics, **arrays}, key)

    def _part_for(self, loss: TracedLoss, batch: Batch) -> str:
        """The part that start-up has prepared, unless a size or a branch has made this loss another graph."""
        arrays, parts = batch.source[0], self._values.parts
        if loss.name in parts:
            return loss.name
        if (name := f"{loss.name} {[array.shape for array in arrays.values()]}") not in parts:
            parts[name] = self._prepare(loss, arrays)
        return name

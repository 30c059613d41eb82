"""One round of several clients in lockstep."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fedort.config.settings import LocalSettings
from fedort.core.arrays import Array, Weights
from fedort.data.dataset import Dataset
from fedort.engine.lockstep.algebra import Combination, Values, choose
from fedort.engine.lockstep.batching import Unsupported
from fedort.engine.lockstep.histories import (
    Batch,
    Clients,
    FactoredHistory,
    History,
    InputHistory,
    WholeHistory,
)
from fedort.engine.lockstep.lockstep import Lockstep
from fedort.engine.loop import plan_batches
from fedort.rounds.program import SCALAR, STEP_SIZE
from fedort.store.bundle import GRADIENT, LOSS, NEXT_VALUE

Batches = Mapping[int, Batch]  # by the client's place


class Member(NamedTuple):
    """What one client trains with."""

    data: Dataset
    local: LocalSettings
    seed: int


class Round:
    """The clients' training, which is done as this is made. The caller looks for what is not finite."""

    @np.errstate(all="ignore")
    def __init__(self, lockstep: Lockstep, weights: Weights, number: int, members: Sequence[Member]) -> None:
        self._lockstep, self._manifest, self._count = lockstep, lockstep.bundle.manifest, len(members)
        facts = [
            (m.local.lr, len(m.data), m.local.batch_size, m.local.step_count(len(m.data))) for m in members
        ]
        lr, examples, batch_size, steps = np.array(facts).T[..., None]
        plans = [
            [(len(batch), lockstep.arrays_of(batch, key)) for batch, key in plan_batches(lockstep, *member)]
            for member in members
        ]
        self._start(
            weights, [[arrays for _, arrays in plan for _ in range(lockstep.calls)] for plan in plans]
        )
        scalars = {
            "lr": lr,
            STEP_SIZE: -lr,
            "round": float(number),
            "examples": examples,
            "total_steps": steps,
        }
        self._values |= {SCALAR + name: value for name, value in scalars.items()}
        per_epoch = np.ceil(examples / batch_size)

        self._run("begin", {}, 0.0, 0.0)
        sums, seen = np.zeros_like(lr), np.zeros_like(lr)
        for step in range(int(steps.max())):
            due = {at: plan[step][1] for at, plan in enumerate(plans) if step < len(plan)}
            sizes = np.array([[plan[step][0] if at in due else 0] for at, plan in enumerate(plans)])
            sums, seen = (
                sums + self._run("step", due, float(step), step // per_epoch)[LOSS] * sizes,
                seen + sizes,
            )
        self._run("finish", {}, steps, (steps - 1) // per_epoch)
        self.losses: Array = (sums / seen)[:, 0]  # each client's mean, weighted by examples
        self._changes = dict(zip(self._histories, self._find_changes(), strict=True))

    @np.errstate(all="ignore")
    def norms(self) -> Array:
        """The length of each client's Δ."""
        return np.sqrt(sum(self._histories[name].squared_norms(c) for name, c in self._changes.items()))

    @np.errstate(all="ignore")
    def total(self, factors: Array) -> Weights:
        """The sum of what the clients send, each times its factor: Δ, and then BatchNorm's statistics."""
        parts = self._manifest.split(flat := np.empty(self._manifest.size, np.float32))
        for name, coefficients in self._changes.items():
            self._histories[name].total(coefficients * factors[:, None], parts[name])
        for name, values in self._statistics.items():
            parts[name][...] = np.tensordot(factors, values, 1)
        return flat

    def _start(self, weights: Weights, batches: Sequence[Sequence[Batch]]) -> None:
        """`batches` has each client's batch for each of its gradients."""
        gradients = max(map(len, batches))
        start, self._known = self._manifest.split(weights), 0  # of the gradients
        self._histories: dict[str, History] = {}
        for p in self._manifest.trainable:
            weight, factoring = start.pop(p.name), self._lockstep.factorings.get(p.name)
            if factoring is None:
                history: History = WholeHistory(p.name, weight, self._count, gradients)
            elif layer := factoring.input_layer:
                history = InputHistory(
                    p.name, weight, layer, [[b[layer.source] for b in own] for own in batches]
                )
            else:
                history = FactoredHistory(p.name, weight, self._count, gradients, factoring.is_table)
            self._histories[p.name] = history
        self._statistics = {name: np.array([array] * self._count) for name, array in start.items()}
        self._columns = np.broadcast_to(
            np.eye(1 + gradients)[:, None], (1 + gradients, self._count, 1 + gradients)
        )
        received = {name: Combination(history, self._columns[0]) for name, history in self._histories.items()}
        self._values: Values = dict(received)
        for variable in self._lockstep.program.variables:
            first = received.values() if variable.role == "received" else [0.0] * len(variable.tensors)
            self._values.update(zip(variable.tensors, first, strict=True))

    def _run(self, method: str, batches: Batches, steps: Any, epoch: Any) -> Values:
        """Run a method: a step for the clients that have a batch, and any other for all."""
        self._values |= {SCALAR + "steps": steps, SCALAR + "epoch": epoch}
        is_due = (
            np.isin(range(self._count), list(batches))[:, None] if 0 < len(batches) < self._count else None
        )
        results = Values()
        for stage in (stage for name, stage in self._lockstep.stages if name == method):
            results = stage.run(self._values, partial(self._call, batches))
            for name, new in results.items():
                if name in self._statistics:
                    self._statistics[name] = new
                elif name != LOSS:
                    self._values[name] = new if is_due is None else choose(is_due, new, self._values[name])
        return results

    def _call(self, batches: Batches, weights: Mapping[str, Combination]) -> Values:
        """The model's outputs at these weights. Each gradient is a new column of the coefficients."""
        if not batches or any(x.history is not self._histories.get(name) for name, x in weights.items()):
            raise Unsupported("the algorithm runs the model on other values than its weights")
        losses, column = np.zeros((self._count, 1)), self._known + 1
        statistics = {name: values.copy() for name, values in self._statistics.items()}
        for clients, group in _by_shape(batches):
            feeds: dict[str, Any] = {name: values[clients] for name, values in self._statistics.items()}
            for name, history in self._histories.items():
                feeds |= history.feeds(weights[name].coefficients, clients, self._known, group[0])
            results = self._lockstep.compute(group, feeds)
            losses[clients, 0] = results[LOSS]
            for history in self._histories.values():
                history.record(results, clients, column)
            for name, values in statistics.items():
                values[clients] = results[NEXT_VALUE + name]
        self._known = column
        gradients = {GRADIENT + n: Combination(h, self._columns[column]) for n, h in self._histories.items()}
        return {LOSS: losses} | gradients | {NEXT_VALUE + name: values for name, values in statistics.items()}

    def _find_changes(self) -> Iterator[Array]:
        assigned = self._lockstep.program.of("delta")
        for own, name in zip(
            assigned[0].tensors if assigned else self._histories, self._histories, strict=True
        ):
            if (
                not isinstance(last := self._values[own], Combination)
                or last.history is not self._histories[name]
            ):
                raise Unsupported("the algorithm's result is no combination of its gradients")
            yield last.coefficients if assigned else last.coefficients - self._columns[0]


def _by_shape(
    batches: Batches,
) -> Iterator[tuple[Clients, list[Mapping[str, Array]]]]:
    """The clients whose batches have the same shapes, such as all but those at the end of an epoch."""
    groups = defaultdict(list)
    for at, batch in batches.items():
        groups[tuple(array.shape for array in batch.values())].append(at)
    for places in groups.values():
        is_run = places[-1] - places[0] + 1 == len(places)  # a slice saves a copy
        yield slice(places[0], places[-1] + 1) if is_run else np.array(places), [batches[at] for at in places]

"""Aggregation: turns a round's updates into the next weights, with a strategy's parts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any

import numpy as np
from threadpoolctl import threadpool_limits

from fedort.aggregation.server_rules import Aggregate
from fedort.aggregation.sums import Sum
from fedort.aggregation.updates import Updates
from fedort.algorithms import release1
from fedort.config.settings import LrSchedule
from fedort.config.user_code import users_code
from fedort.core.arrays import Array
from fedort.core.errors import InputError, shape_text
from fedort.core.slices import in_slices
from fedort.privacy.mechanism import ClientLevel, ExampleLevel, Mechanism
from fedort.rounds.messages import Checkpoint, State, Update
from fedort.rounds.program import SENT
from fedort.strategies.channels import Channels

_REDUCER = "fedort/reducer/"  # the prefix of the reducer's state, beside the server rule's


class Aggregator:
    """Sums updates as they come, and then applies noise or the reducer, and the server rule.

    `spool` gives an empty file, for a reducer that needs every update. `schedule` scales the step.
    """

    def __init__(
        self,
        channels: Channels,
        mechanism: Mechanism | None,
        population: int | None,
        spool: Callable[[], IO[bytes]],
        schedule: LrSchedule | None = None,
    ) -> None:
        self.channels, self.mechanism = channels, mechanism
        self._strategy, self._split = channels.strategy, channels.split
        self._server_rule = release1.server_rule_for(self._strategy.local_rule, self._strategy.server_rule)
        self._population, self._spool, self._schedule = population, spool, schedule
        self._manifest = self._split.shared.of_weights()
        # Allocated once, since fresh pages are slow to touch.
        self._totals = {name: np.empty(size) for name, size in channels.upload.sizes.items()}
        self.clear()

    def clear(self) -> None:
        self._sum = Sum(self._totals)
        shared, reducer = self._split.shared, self._strategy.reducer
        self._updates = Updates(self._spool(), shared.size, shared.trainable_size) if reducer else None

    def add(self, update: Update, staleness: int) -> None:
        """Add an update or a sum of updates, discounted by its staleness in rounds."""
        if self._updates is not None:
            (client,) = update.clients
            self._updates._append(client, update.vectors["delta"], update.scalars)
            update = replace(update, vectors={})
        discount = 1 / math.sqrt(1 + staleness)
        ages = {
            "discounted": discount * update.scalars["weight"],
            "staleness": staleness * len(update.clients),
        }
        self._sum.add(replace(update, scalars=update.scalars | ages, scale=discount * update.scale))

    def finish(self, last: Checkpoint) -> tuple[Checkpoint, dict[str, float]]:
        """The next weights, state and ledger, and the round's summed scalars."""
        total, split, state = self._sum.result(), self._split, dict(last.state)
        shared, personal = split.apart(last.weights)
        shared, ledger, buffers = shared.view(), None, State()
        shared.flags.writeable = False
        weights = shared[split.trainable]
        own = {
            name.removeprefix(_REDUCER): state.pop(name) for name in last.state if name.startswith(_REDUCER)
        }
        with np.errstate(over="ignore", invalid="ignore"):  # the caller looks for non-finite weights
            clients = len(total.clients)
            if isinstance(self.mechanism, ExampleLevel):
                ledger = self.mechanism.count(total.scalars, last)
            if isinstance(self.mechanism, ClientLevel):
                means = {
                    n: total.vectors.get(n, np.zeros(len(v))) * total.scale for n, v in self._totals.items()
                }
                ledger, buffers = self.mechanism.release(means, total.scalars.get("unclipped", 0), last)
                clients = self.mechanism.denominator
            elif (updates := self._updates) is None:
                means = self._means(total)
            else:
                updates.round, updates.manifest = last.round + 1, split.shared
                updates.weights, updates.state = shared, own
                means, own = {"delta": self._reduce(updates)}, updates.state
            vector, sent = means["delta"], self._sent(means, total.scalars)
            # Statistics stay as reduced: a server optimizer could drive a variance negative.
            step = self._step(
                Aggregate(
                    last.round + 1,
                    weights,
                    vector[split.trainable],
                    sent,
                    clients,
                    self._population,
                    self._manifest,
                ),
                state,
            )
            reached = np.empty(len(vector), np.float32)
            in_slices(
                len(step), lambda at: np.add(step[at], weights[at], out=reached[at], casting="same_kind")
            )
            reached[split.statistics] = vector[split.statistics]
            state |= {_REDUCER + name: array for name, array in own.items()}
            self.clear()
            whole = split.together(reached, personal)
            return Checkpoint(last.round + 1, whole, state, ledger=ledger, noise=buffers), total.scalars

    def _means(self, total: Update) -> dict[str, Array]:
        sums, statistics = total.scalars, total.vectors["delta"][self._split.statistics].copy()
        for vector in total.vectors.values():
            _scale(vector, total.scale / sums["weight"])
        # Statistics are values and not changes, so their weights must add up to 1.
        total.vectors["delta"][self._split.statistics] = statistics * (total.scale / sums["discounted"])
        return total.vectors

    def _sent(self, means: dict[str, Array], sums: dict[str, float]) -> dict[str, Any]:
        """The mean of each value that the algorithm sends, by its own name. A few come among the scalars."""
        sent = {v.name: means[v.key].reshape(v.shape)[()] for v in self.channels.program.of("sent")}
        return sent | {
            k.removeprefix(SENT): x / sums["weight"] for k, x in sums.items() if k.startswith(SENT)
        }

    def _reduce(self, updates: Updates) -> Array:
        assert self._strategy.reducer is not None
        # BLAS's threads spin against each other on a busy machine, and their number changes the rounding.
        with threadpool_limits(1), users_code("the strategy's reducer"):
            vector = _vector(self._strategy.reducer.reduce(updates), updates.size, "reducer").copy()
            _as_stored(updates.state, [vector], "reducer")
            return vector

    def _step(self, aggregate: Aggregate, state: State) -> Array:
        with users_code("the strategy's server rule"):
            step = self._server_rule.step(aggregate, state)
            _as_stored(state, [aggregate.delta, *aggregate.sent.values()], "server rule")
            step = _vector(step, len(aggregate.delta), "server rule")
        self.channels.read_by_clients(state)
        return step * self._schedule.at(aggregate.round) if self._schedule else step


def _scale(vector: Array, factor: float) -> None:
    in_slices(len(vector), lambda at: np.multiply(vector[at], factor, out=vector[at]))


def _as_stored(state: State, scratch: list[Array], part: str) -> None:
    """Convert the state to arrays as a resume would read them, copying any that alias `scratch`."""
    for name, value in state.items():
        is_alias = any(np.may_share_memory(value, array) for array in scratch)
        state[name] = np.array(value, order="C", copy=is_alias or None)
        if not isinstance(name, str) or state[name].dtype.kind not in "biuf":
            raise InputError(f"a {part}'s state holds arrays of numbers by name, unlike {name!r}")


def _vector(values: Any, size: int, part: str) -> Array:
    if np.shape(values) != (size,):
        raise InputError(
            f"the strategy's {part} must return {size} values, not shape {shape_text(np.shape(values))}"
        )
    return np.asarray(values, np.float64)

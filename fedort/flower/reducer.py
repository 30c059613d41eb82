"""A Flower strategy as one of fedort's reducers."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt

from fedort.core.arguments import checked
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.core.manifest import Manifest
from fedort.flower import attributes
from fedort.flower.cohort import CohortGrid, flower_runtime
from fedort.flower.records import to_arrays, to_record
from fedort.flower.settings import MU_KEYS, ROUND_KEYS
from fedort.rounds.messages import State
from fedort.strategies import Proximal, Strategy, Updates

log = logging.getLogger(__name__)

# These could drive a variance negative, so BatchNorm's statistics bypass them, as they do our server rules.
_OPTIMIZERS = (flower.FedAvgM, FedOpt, flower.QFedAvg)

# Strategies in which a run has left state, which only its reducer can undo. By id, since some have no hash.
_used: WeakValueDictionary[int, flower.Strategy] = WeakValueDictionary()


@checked
def strategy(source: flower.Strategy, *, ignore: Iterable[str] = ()) -> Strategy:
    """A fedort Strategy in which one of `flwr.serverapp.strategy` does the aggregating.

    `ignore` names attributes that a resume may do without, and config keys that clients may.
    """
    if not isinstance(source, flower.Strategy):
        kind = source if isinstance(source, type) else type(source)
        raise InputError(
            "expected an instance of a strategy from flwr.serverapp.strategy, not "
            f"{'the class ' * (kind is source)}{kind.__module__}.{kind.__name__}"
        )
    reducer = FlowerReducer(source, {ignore} if isinstance(ignore, str) else set(ignore))
    return Strategy(local_rule=Proximal(reducer.mu) if reducer.mu else None, reducer=reducer)


class FlowerReducer:
    """Replays a trained round to a Flower strategy: it configures, gets replies, and aggregates."""

    def __init__(self, source: flower.Strategy, ignore: set[str]) -> None:
        self._source, self._ignore = source, ignore
        found = list(attributes.attributes(source))
        self._settings = {path: value for path, _, _, value in found if isinstance(value, int | float | str)}
        self._parts = {id(owner): owner for _, owner, _, _ in found} | {id(source): source}
        self._has_used = False
        self._check_unused()
        settings = {name: value for _, _, name, value in found}
        if (fraction := settings.get("fraction_train", 1)) != 1:
            raise InputError(
                f"fraction_train={fraction} does not carry over: fedort chooses the cohort. "
                "Leave it at 1, and set round.clients"
            )
        self.mu = settings.get("proximal_mu", 0)
        self.least_clients = settings.get("min_train_nodes", 1)
        self._initial = attributes.save(source)
        self._saved: State = self._initial  # what the attributes hold, between rounds
        self._warned: list[str] = []

    def __str__(self) -> str:
        return f"Flower's {type(self._source).__name__}"

    def __repr__(self) -> str:
        """The strategy and its settings, which a resume compares."""
        return f"{self}({', '.join(f'{path}={value}' for path, value in self._settings.items())})"

    def reduce(self, updates: Updates) -> Array:
        self._check_unused()
        self._catch_up(updates.state or self._initial, resuming=bool(updates.state))
        shown = updates.manifest
        if isinstance(self._source, _OPTIMIZERS):
            shown = Manifest(shown.trainable)
        start = np.zeros(shown.size)  # what turns an update into values: statistics already are
        start[: updates.changes] = updates.weights[: updates.changes]

        def record(vector: Array) -> ArrayRecord:
            return to_record(shown.split(vector[: shown.size].astype(np.float32)))

        def reply(client: str, message: Message) -> Message:
            key = next(iter(message.content.array_records))
            metrics = {"num-examples": int(updates.examples(client)), "train_loss": updates.loss(client)}
            trained = record(start + updates[client][: shown.size])
            return Message(RecordDict({key: trained, "metrics": MetricRecord({**metrics})}), reply_to=message)

        with flower_runtime():
            messages = self._configure(updates.round, record(updates.weights), CohortGrid(updates))
            replies = [reply(client, messages[client]) for client in updates]
            arrays, _ = self._source.aggregate_train(updates.round, replies)
        self._save(updates)
        if arrays is None:  # which in Flower leaves the model as it was
            return np.concatenate([np.zeros(updates.changes), updates.weights[updates.changes :]])
        return np.concatenate([self._vector(arrays, shown) - start, _mean_from(shown.size, updates)])

    def _configure(self, number: int, arrays: ArrayRecord, cohort: CohortGrid) -> dict[str, Message]:
        """Each client's message, which must ask for just what the client has done."""
        sent = {name: array.data for name, array in arrays.items()}
        with _not_waiting(self._source):
            messages = list(self._source.configure_train(number, arrays, ConfigRecord(), cohort))
        if sorted(message.metadata.dst_node_id for message in messages) != sorted(cohort.clients):
            raise InputError(
                f"{self} made {len(messages)} messages for the round's {len(cohort.clients)} clients. "
                "fedort chooses the cohort, so configure_train must address each node once"
            )
        for content in {id(message.content): message.content for message in messages}.values():
            records = content.array_records.values()
            if [{name: array.data for name, array in record.items()} for record in records] != [sent]:
                raise InputError(
                    f"{self} sends other arrays than the global model, and fedort's clients get that"
                )
            config = {
                key: value for record in content.config_records.values() for key, value in record.items()
            }
            done = dict.fromkeys(ROUND_KEYS, number) | dict.fromkeys(MU_KEYS, self.mu)
            if unsent := [k for k, v in config.items() if done.get(k) != v and k not in self._ignore]:
                raise InputError(
                    f"{self} sends clients {listing(unsent)}, and fedort's take their settings from [local]. "
                    f"If they can do without, pass ignore={unsent} to fedort.flower.strategy"
                )
        return {cohort.clients[message.metadata.dst_node_id]: message for message in messages}

    def _vector(self, record: ArrayRecord, manifest: Manifest) -> Array:
        arrays, shapes = to_arrays(record), {p.name: p.shape for p in manifest.parameters}
        if wrong := dict(shapes.items() ^ {(name, array.shape) for name, array in arrays.items()}):
            raise InputError(
                f"{self} must return the arrays that it was given, and {listing(sorted(wrong))} differ"
            )
        return manifest.join(arrays)

    def _check_unused(self) -> None:
        if not self._has_used and any(key in _used for key in self._parts):
            raise InputError(
                f"{self} holds the state of an earlier run. Make a new one, or use again what "
                "fedort.flower.strategy returned the first time, which starts each run afresh"
            )

    def _catch_up(self, state: State, resuming: bool) -> None:
        """Restore the strategy's state from the last round, unless this object aggregated that."""
        saved, self._saved = self._saved, {}
        if state[attributes.INDEX] is saved.get(attributes.INDEX):
            return
        if resuming and (lost := self._lost(state)):
            raise InputError(
                f"cannot resume: {self} keeps {listing(lost)}, which could not be saved as arrays. "
                f"If it can do without, pass ignore={lost} to fedort.flower.strategy"
            )
        attributes.restore(self._source, state)

    def _save(self, updates: Updates) -> None:
        updates.state = self._saved = attributes.save(self._source)
        lost = self._lost(self._saved)
        if not self._has_used and (lost or not attributes.same(self._saved, self._initial)):
            self._has_used = True
            _used.update(self._parts)
        if lost and lost != self._warned:
            log.warning(
                "%s keeps %s, which cannot be saved as arrays, so this run cannot resume", self, listing(lost)
            )
            self._warned = lost

    def _lost(self, state: State) -> list[str]:
        return [path for path in attributes.lost(state) if path not in self._ignore]


def _mean_from(start: int, updates: Updates) -> Array:
    """The weighted mean of the updates' last values."""
    total = np.zeros(updates.size - start)
    for client in updates if len(total) else ():
        total += updates.examples(client) * updates[client][start:]
    return total / sum(map(updates.examples, updates))


@contextmanager
def _not_waiting(source: flower.Strategy) -> Iterator[None]:
    """Suspend `min_available_nodes`, which is about the population: the strategy sees only the cohort."""
    waiting = [found for found in attributes.attributes(source) if found[2] == "min_available_nodes"]
    for _, owner, name, _ in waiting:
        setattr(owner, name, 0)
    try:
        yield
    finally:
        for _, owner, name, value in waiting:
            setattr(owner, name, value)

"""Training and evaluation on a Flower node, for both of Flower's client APIs."""

import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from flwr.app import ConfigRecord, Context

from fedort.config.experiment import Experiment
from fedort.config.user_code import users_code
from fedort.core.errors import InputError
from fedort.data.dataset import Dataset
from fedort.data.loading import load
from fedort.data.partition.schemes import hold_out
from fedort.data.partition.shares import Numbered
from fedort.data.sources import Source
from fedort.engine.compute import Compute
from fedort.flower.matching import Names
from fedort.flower.model import FlowerModel
from fedort.flower.records import Arrays, to_arrays, to_record
from fedort.flower.settings import ROUND_KEYS, amount, check_carries_over, check_population, training_task
from fedort.participant import Participant
from fedort.rounds.messages import State, Task

NodeData = Callable[[Context], Source]

_PERSONAL, _PROGRESS = "fedort.personal", "fedort.progress"  # records in a node's state


class LoadedModel:
    """The model and its participant, which are slow to load. A process's nodes take turns with it."""

    def __init__(self, experiment: Experiment, names: Names, compute: Compute) -> None:
        self.model = FlowerModel(experiment, names)
        compute = compute.resolved()
        self.model.bundle.check_engine(compute.engine)
        self.participant = Participant(self.model.bundle, compute)
        self.lock = threading.Lock()


@lru_cache(maxsize=2)
def _load(described: str, compute: Compute, run: int) -> LoadedModel:
    """Load a model once for each run. It is not kept on the app, which Flower may pickle."""
    table, names = json.loads(described)
    return LoadedModel(Experiment.from_dict(table), names, compute)


def check_node(experiment: Experiment, data: NodeData | None) -> None:
    """Refuse an experiment that a Flower node could not honour."""
    check_carries_over(experiment)
    if data and experiment.data.train:  # a server cannot see `data`, so the experiment alone must tell
        raise InputError(
            "the node has a function as data, and the experiment has data.train, from which export and "
            "evaluate_fn would take other columns or classes. Leave data.train out, on the server too"
        )


@dataclass(frozen=True)
class Node:
    """One Flower node, whose state lives in its Context."""

    experiment: Experiment
    context: Context
    data: NodeData | None
    names: Names | None
    compute: Compute

    def __post_init__(self) -> None:
        check_node(self.experiment, self.data)

    @cached_property
    def loaded(self) -> LoadedModel:
        described = json.dumps([self.experiment.to_dict(), dict(self.names or {})])
        return _load(described, self.compute, self.context.run_id)

    def train(self, arrays: Arrays, config: Mapping[str, Any]) -> tuple[Arrays, int, dict[str, float]]:
        """Train from the arrays. Returns the trained ones, the number of examples, and the metrics."""
        model, state = self.loaded.model, self.context.state
        last = state.config_records.get(_PROGRESS, ConfigRecord())
        number = max(1, int(amount(config, ROUND_KEYS, amount(last, ("round",), 0) + 1)))
        task = training_task(self.experiment, config, number, model.split.personal_names)
        weights, match = model.read(arrays)
        with self.loaded.lock:
            given = {"weights": weights, "personal": model.personal}
            client, data = self._client(task)
            update, kept = self.loaded.participant.work(task, given, client, data, self._kept())
        trained, examples = update.vectors["delta"], int(update.scalars["examples"])
        trained[model.split.trainable] += weights[model.split.trainable]
        state[_PROGRESS] = ConfigRecord({"round": number})
        if kept:
            state[_PERSONAL] = to_record(kept)
        reply = match.write(
            model.split.shared.split(trained), task.for_client(client).local.step_count(examples)
        )
        return reply, examples, {"train_loss": update.scalars["loss"] / update.scalars["seen"]}

    def evaluate(self, arrays: Arrays) -> tuple[int, dict[str, float]]:
        """Score the arrays on the held-out examples, or on all if the experiment holds none out."""
        model, holdout = self.loaded.model, self.experiment.data.holdout
        weights = model.split.together(model.read(arrays)[0], self._kept().get("personal", model.personal))
        with self.loaded.lock:
            client, data = self._client()
            held_out = hold_out(data, holdout, self.experiment.seed, client)[1] if holdout else data
            # Flower wants the same metrics from every node, even from one whose count is 0.
            score = self.loaded.participant.score(weights, held_out if len(held_out) else data)
        accuracy = {"eval_acc": score.correct / score.labels} if score.labels else {}
        return len(held_out), {"eval_loss": score.loss} | accuracy

    def _kept(self) -> State:
        return to_arrays(self.context.state.array_records.get(_PERSONAL, {}))

    def _client(self, task: Task | None = None) -> tuple[str, Dataset]:
        """The id that a simulation would give this node, from which its shuffles derive, and its data."""
        model, config = self.loaded.model, self.context.node_config
        part, parts = _whole(config, "partition-id"), _whole(config, "num-partitions")
        if self.data:
            count = self.experiment.data.clients or parts
            check_population(self.experiment, count)
            with users_code("the node's data function"):
                source = self.data(self.context)
            text_format = self.experiment.data.text_format
            data = load(source, model.bundle.signature, schema=model.stated_schema, text_format=text_format)
            if part is None:
                return f"node-{self.context.node_id}", data
            return Numbered(max(count or 0, part + 1))[part], data
        if part is None:
            raise InputError(
                "this node has no partition-id; start it with --node-config partition-id=N, "
                "or pass a function as data"
            )
        clients = model.population.clients
        check_population(self.experiment, len(clients))
        if part >= len(clients) or parts not in (None, len(clients)):
            given = f"partition-id is {part}" if parts is None else f"partition-id is {part} of {parts}"
            raise InputError(
                f"this node's {given}, but the experiment's data is shared among {len(clients)} clients; "
                "make data.clients the number of nodes, which count from 0"
            )
        client, population = clients[part], model.population
        return client, population.data_for(client, task) if task else population.data_of(client)


def _whole(config: Mapping[str, Any], key: str) -> int | None:
    if key not in config:
        return None
    if not str(config[key]).isdecimal():
        raise InputError(f"the node's {key} must be a whole number from 0 up, not {config[key]!r}")
    return int(config[key])

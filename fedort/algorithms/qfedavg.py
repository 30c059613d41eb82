"""q-FedAvg. Li et al. 2020, "Fair Resource Allocation in Federated Learning"."""

from dataclasses import dataclass, replace

from fedort.aggregation.server_rules import Aggregate, ServerRule
from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.config.experiment import Experiment
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.rounds.messages import State


@dataclass
class QFedAvg(Algorithm):
    """w += Σ F^q·Δ / Σ (F^q + q·F^(q−1)·‖Δ‖²/lr),  where F is a client's loss at the global weights.

    These are the paper's Δₖ and hₖ, each divided by its L = 1/lr.
    """

    q: float

    def begin(self, client: ClientView) -> None:
        client.scratch["F"] = client.average(lambda batch: client.model(client.received, batch).loss) + 1e-10

    def finish(self, client: ClientView) -> None:
        loss, delta = client.scratch["F"], client.delta.without(*client.personal)
        client.send("h", loss**self.q + self.q * loss ** (self.q - 1) * delta.dot(delta) / client.lr)
        client.delta = loss**self.q * delta

    def check(self, experiment: Experiment) -> None:
        if experiment.privacy.clips_updates:
            raise InputError("differential privacy does not go with q-FedAvg: it would divide by a noisy sum")


@dataclass(frozen=True)
class QFedAvgServer:
    """Divides the mean change by the mean of h."""

    inner: ServerRule

    def step(self, aggregate: Aggregate, state: State) -> Array:
        return self.inner.step(replace(aggregate, delta=aggregate.delta / aggregate.sent["h"]), state)

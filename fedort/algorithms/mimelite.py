"""MimeLite. Karimireddy et al. 2021, "Breaking the Centralized Barrier"."""

from dataclasses import dataclass

from fedort.aggregation.server_rules import Aggregate, ServerRule
from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch
from fedort.core.arrays import Array
from fedort.rounds.messages import State


@dataclass
class MimeLite(Algorithm):
    """Each step follows  (1 − β)g + βm,  with the server's momentum m, which stays fixed for the round."""

    momentum: float

    def begin(self, client: ClientView) -> None:
        client.send("gradient", client.average(lambda batch: client.gradient(client.received, batch)))

    def step(self, client: ClientView, batch: Batch) -> None:
        gradient = client.gradient(client.weights, batch)
        client.descend((1 - self.momentum) * gradient + self.momentum * client.server["momentum"])


@dataclass(frozen=True)
class MimeServer:
    """m = (1 − β)ḡ + βm,  where ḡ is the clients' mean gradient at the global weights, on all their data."""

    momentum: float
    inner: ServerRule

    def step(self, aggregate: Aggregate, state: State) -> Array:
        beta = self.momentum
        state["momentum"] = (1 - beta) * aggregate.sent["gradient"] + beta * state.get("momentum", 0)
        return self.inner.step(aggregate, state)

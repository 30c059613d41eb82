"""FedDyn. Acar et al. 2021, "Federated Learning Based on Dynamic Regularization"."""

from dataclasses import dataclass, replace

from fedort.aggregation.server_rules import Aggregate, ServerRule
from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch
from fedort.config.experiment import Experiment
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.rounds.messages import State


@dataclass
class FedDyn(Algorithm):
    """Each client minimizes  F(w) − ⟨h, w⟩ + α/2·‖w − w_global‖²,  and then  h −= αΔ."""

    alpha: float

    def step(self, client: ClientView, batch: Batch) -> None:
        pull = self.alpha * (client.weights - client.received).without(*client.personal)
        client.descend(client.gradient(client.weights, batch) - client.kept["h"] + pull)

    def finish(self, client: ClientView) -> None:
        client.kept["h"] -= self.alpha * client.delta.without(*client.personal)

    def check(self, experiment: Experiment) -> None:
        if not experiment.data.clients:
            raise InputError("FedDyn averages its correction over the population, so it needs data.clients")


@dataclass(frozen=True)
class FedDynServer:
    """h −= α/N·ΣΔ,  and the step is  Δ̄ − h/α.  It keeps −h/α, which α drops out of."""

    inner: ServerRule

    def step(self, aggregate: Aggregate, state: State) -> Array:
        state["drift"] = state.get("drift", 0) + aggregate.participation * aggregate.delta
        return self.inner.step(replace(aggregate, delta=aggregate.delta + state["drift"]), state)

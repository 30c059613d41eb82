"""FedProx. Li et al. 2020, "Federated Optimization in Heterogeneous Networks"."""

from dataclasses import dataclass

from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch


@dataclass
class FedProx(Algorithm):
    """Each client minimizes  F(w) + μ/2·‖w − w_global‖².  Personal weights are not pulled."""

    mu: float

    def step(self, client: ClientView, batch: Batch) -> None:
        pull = (client.weights - client.received).without(*client.personal) * self.mu
        client.descend(client.gradient(client.weights, batch) + pull)

"""Ditto. Li et al. 2021, "Ditto: Fair and Robust Federated Learning Through Personalization"."""

from dataclasses import dataclass

from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch


@dataclass
class Ditto(Algorithm):
    """Beside FedAvg, each client trains a model of its own:  v −= lr·(∇F(v) + μ(v − w_global)).

    It starts as the first global model that the client receives.
    """

    mu: float
    own_weights = "v"

    def begin(self, client: ClientView) -> None:
        client.kept["v"] = client.kept.get("v", client.received)

    def step(self, client: ClientView, batch: Batch) -> None:
        client.descend(client.gradient(client.weights, batch))
        v = client.kept["v"]
        client.kept["v"] = v - client.lr * (client.gradient(v, batch) + self.mu * (v - client.received))

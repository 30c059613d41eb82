"""pFedMe. Dinh, Tran and Nguyen 2020, "Personalized Federated Learning with Moreau Envelopes"."""

from dataclasses import dataclass

from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch


@dataclass
class PFedMe(Algorithm):
    """On each batch, θ takes steps towards  argmin F(θ) + μ/2·‖θ − w‖²,  and then  w −= lr·μ(w − θ).

    μ is the paper's λ, and `server_lr` its β. θ starts each round as the global model.
    """

    mu: float
    inner_lr: float
    inner_steps: int
    own_weights = "theta"

    def begin(self, client: ClientView) -> None:
        client.kept["theta"] = client.received

    def step(self, client: ClientView, batch: Batch) -> None:
        theta = client.kept["theta"]
        for _ in range(self.inner_steps):
            theta -= self.inner_lr * (client.gradient(theta, batch) + self.mu * (theta - client.weights))
        client.kept["theta"] = theta
        client.descend(self.mu * (client.weights - theta))

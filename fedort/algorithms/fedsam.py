"""FedSAM. Qu et al. 2022, "Generalized Federated Learning via Sharpness Aware Minimization"."""

from dataclasses import dataclass

from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch


@dataclass
class FedSam(Algorithm):
    """Each step takes the gradient at  w + ρ·g/‖g‖,  where the loss nearby is highest."""

    rho: float

    def step(self, client: ClientView, batch: Batch) -> None:
        g = client.gradient(client.weights, batch)
        client.descend(client.gradient(client.weights + g * (self.rho / (g.norm() + 1e-12)), batch))

"""MOON. Li, He and Song 2021, "Model-Contrastive Federated Learning"."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.functions import cosine_similarity
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch, Forward


@dataclass
class Moon(Algorithm):
    """Adds μ·ℓ to the loss, which draws a representation z to the global model's, and from the last round's:

    ℓ = −log(e^(sim(z, z_global)/τ) / (e^(sim(z, z_global)/τ) + e^(sim(z, z_previous)/τ)))
    """

    mu: float
    temperature: float
    layer: str | None = None  # the value that is z; by default the input of the last linear layer

    def begin(self, client: ClientView) -> None:
        client.scratch["previous"] = client.kept.get("previous", client.received)

    def step(self, client: ClientView, batch: Batch) -> None:
        others = [self._z(client.model(w, batch)) for w in (client.received, client.scratch["previous"])]

        def loss(model: Forward) -> Any:
            z = self._z(model)
            towards, away = (cosine_similarity(z, other) / self.temperature for other in others)
            return model.loss + self.mu * np.logaddexp(0, away - towards).mean()

        client.descend(client.gradient(client.weights, batch, loss))

    def finish(self, client: ClientView) -> None:
        client.kept["previous"] = client.weights

    def _z(self, model: Forward) -> Any:
        z = model[self.layer] if self.layer else model.features
        return z.mean(axis=(2, 3)) if z.ndim == 4 else z  # a convolution's map, pooled

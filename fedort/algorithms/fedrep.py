"""FedRep. Collins et al. 2021, "Exploiting Shared Representations for Personalized Federated Learning"."""

from dataclasses import dataclass

import numpy as np

from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch
from fedort.config.experiment import Experiment
from fedort.config.settings.training import Length, LocalSettings
from fedort.core.errors import InputError


@dataclass
class FedRep(Algorithm):
    """A round's first epochs train only the client's personal head, and the rest only the shared body."""

    head_epochs: int

    def step(self, client: ClientView, batch: Batch) -> None:
        head = np.ones_like(client.weights).only(*client.personal)  # type: ignore[attr-defined]
        turn = np.where(client.epoch < self.head_epochs, head, 1 - head)
        client.descend(client.gradient(client.weights, batch), where=turn)

    def check(self, experiment: Experiment) -> None:
        if not experiment.strategy.personal:
            raise InputError(
                'FedRep needs a head on each client; name it as in strategy.personal = ["fc2.*"]'
            )
        lengths: tuple[LocalSettings | Length, ...]
        lengths = experiment.local, *(experiment.local.clients or {}).values()
        if any(length.steps or np.min(length.epochs or 1) <= self.head_epochs for length in lengths):
            raise InputError(
                "FedRep trains the body in the epochs that are left after the head's, so local.epochs must "
                f"be above strategy.head_epochs, which is {self.head_epochs}"
            )

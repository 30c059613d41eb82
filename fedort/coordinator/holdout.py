"""Federated evaluation: a round's scores on the clients' own held-out data."""

import numpy as np

from fedort.aggregation.sums import Sum
from fedort.rounds.messages import Metrics, Task, Update

_QUANTILES = {"min": 0, "p10": 0.1, "median": 0.5, "p90": 0.9, "max": 1}


class Holdout:
    """Sums the scores of one evaluation, and tracks which clients it still waits for."""

    def __init__(self, task: Task, clients: tuple[str, ...], deadline: float) -> None:
        self.task = task
        self.waiting = set(clients)
        self.deadline = deadline
        self._sum = Sum()
        self._accuracies: list[float] = []

    def add(self, update: Update) -> None:
        (client,) = update.clients
        self.waiting.remove(client)
        self._sum.add(update)
        if update.scalars.get("labels"):
            self._accuracies.append(update.scalars["correct"] / update.scalars["labels"])

    def metrics(self) -> Metrics:
        """The pooled loss and accuracy, and the spread of accuracy over the clients."""
        metrics: Metrics = {}
        sums = self._sum.result().scalars
        if sums.get("examples"):
            metrics["holdout_examples"] = int(sums["examples"])
            metrics["holdout_loss"] = sums["loss"] / sums["examples"]
        if accuracies := sorted(self._accuracies):
            metrics["holdout_accuracy"] = sums["correct"] / sums["labels"]
            spread = dict(zip(_QUANTILES, np.quantile(accuracies, list(_QUANTILES.values())), strict=True))
            spread["std"] = np.std(accuracies)
            metrics |= {f"holdout_accuracy_{name}": float(value) for name, value in spread.items()}
        return metrics

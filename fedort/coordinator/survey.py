"""Surveys: tasks between rounds, whose answers are summed. Most score the model on the clients' own data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedort.aggregation.sums import Sum
from fedort.config.experiment import Experiment
from fedort.core.arrays import Array
from fedort.metrics.scorer import Scorer
from fedort.rounds.messages import Metrics, Scope, Task, Update, Wanted
from fedort.rounds.scores import BASELINE, INITIAL

_QUANTILES = {"min": 0, "p10": 0.1, "median": 0.5, "p90": 0.9, "max": 1}
_MOST_NAMED = 50  # clients, beyond which their scores are given by name only if that is asked for


@dataclass(frozen=True)
class Question:
    """What a survey asks, and of which clients.

    Without a `prefix` for metrics, it asks for the features' sums.
    """

    prefix: str | None
    who: Literal["cohort", "training", "unseen"]
    scope: Scope
    wanted: Wanted | None


def questions(experiment: Experiment, scorer: Scorer, is_initial: bool = False) -> Iterator[Question]:
    """The surveys of one evaluation."""
    data, settings, start = experiment.data, experiment.evaluation, INITIAL * is_initial
    if data.holdout or data.site_test or settings.only:
        is_cohort = settings.clients == "cohort" and not (is_initial or settings.only)
        yield Question(
            f"{start}holdout_",
            "cohort" if is_cohort else "training",
            "holdout" if data.holdout else "test" if data.site_test else "all",
            scorer.wanted,
        )
    if settings.unseen_clients:
        yield Question(f"{start}unseen_", "unseen", "all", scorer.wanted)


class Survey:
    """Sums the answers to one question, and tracks which clients it still waits for."""

    def __init__(
        self, task: Task, clients: tuple[str, ...], deadline: float, scorer: Scorer, experiment: Experiment
    ) -> None:
        self.task, self.deadline, self._scorer = task, deadline, scorer
        self.waiting = set(clients)
        self.owed: set[str] = set()  # those that are ready to give their answers as one sum
        self._sum, self._is_whole = Sum(), True
        self._is_hidden, by_client = experiment.privacy.shows_only_sums, experiment.evaluation.by_client
        self._by_client = not self._is_hidden and (
            len(clients) <= _MOST_NAMED if by_client is None else by_client
        )
        self._scored = 0  # clients that had examples
        self._accuracies: list[float] = []
        self._named: dict[str, Metrics] = {}

    @property
    def total(self) -> Update:
        return self._sum.result()

    def add(self, update: Update) -> None:
        self.waiting.difference_update(update.clients)
        self.owed.difference_update(update.clients)
        self._sum.add(update)
        self._scored += len(update.clients) * bool(update.scalars.get("examples"))
        self._is_whole &= update.statistics is not None or not update.scalars.get("examples")
        if update.scalars.get("labels") and not self._is_hidden:
            self._accuracies.append(update.scalars["correct"] / update.scalars["labels"])
        if self._by_client and self.task.kind == "evaluate":
            self._named[update.clients[0]] = self._figures(update, update.statistics, in_full=True)

    def metrics(self) -> Metrics:
        """The pooled figures, the spread of accuracy over the clients, and each client's figures."""
        if self._is_hidden and self._scored < 2:  # a server would not have made such a sum
            return {}
        metrics = self._figures(self.total, self.total.statistics if self._is_whole else None)
        if accuracies := sorted(self._accuracies):
            spread = dict(zip(_QUANTILES, np.quantile(accuracies, list(_QUANTILES.values())), strict=True))
            metrics |= {
                f"accuracy_{name}": float(x) for name, x in (spread | {"std": np.std(accuracies)}).items()
            }
        shown = [name for name in metrics if name != BASELINE and not isinstance(metrics[name], list)]
        return metrics | {
            f"{name}/{client}": own[name]
            for client, own in sorted(self._named.items())
            for name in shown
            if name in own
        }

    def doubt(self) -> str | None:
        return self._scorer.doubt(self._scorer.totals(self.total.statistics)) if self._is_whole else None

    def _figures(self, update: Update, statistics: Array | None, in_full: bool = False) -> Metrics:
        if not (sums := update.scalars).get("examples"):
            return {}
        figures: Metrics = {"examples": int(sums["examples"]), "loss": sums["loss"] / sums["examples"]}
        figures |= {"accuracy": sums["correct"] / sums["labels"]} if sums["labels"] else {}
        return figures | self._scorer.figures(self._scorer.totals(statistics), in_full=in_full)

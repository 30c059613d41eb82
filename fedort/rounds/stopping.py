"""Early stopping, and the best round of a run. Both follow from the metrics alone."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from fedort.config.settings import Stopping
from fedort.rounds.messages import Metrics


class Watch:
    """Follows the stopping metric round by round. `experiment` is in the form of `Experiment.to_dict`."""

    def __init__(self, experiment: Mapping[str, Any], history: Iterable[Metrics] = ()) -> None:
        self._settings = msgspec.convert(experiment["stopping"], Stopping)
        data = experiment["data"]
        source = "test" if data["test"] else "holdout" if data["holdout"] else "train"
        if data["holdout"] and experiment["strategy"]["personal"]:  # the test set would see them untrained
            source = "holdout"
        self._metrics = (
            [self._settings.metric] if self._settings.metric else [f"{source}_accuracy", f"{source}_loss"]
        )
        self.best_round: int | None = None
        self.reason_to_stop: str | None = None
        self._best = self._to_beat = -math.inf
        self._strikes = 0
        for metrics in history:
            self.observe(metrics)

    def observe(self, metrics: Metrics) -> None:
        """Update `best_round` and `reason_to_stop` with one round's metrics."""
        settings = self._settings
        name = next((name for name in self._metrics if isinstance(metrics.get(name), int | float)), None)
        if name is None:
            return
        falling = settings.mode == "min" if settings.mode else "loss" in name or "error" in name
        sign = -1 if falling else 1
        score = sign * metrics[name]
        if score > self._best:
            self._best, self.best_round = score, metrics["round"]
        self._strikes += 1
        if score > self._to_beat:
            self._to_beat, self._strikes = score + settings.min_delta, 0

        self.reason_to_stop = None
        if settings.target is not None and score >= sign * settings.target:
            self.reason_to_stop = f"{name} reached {settings.target:g}"
        elif settings.patience and self._strikes >= settings.patience:
            self.reason_to_stop = f"{name} did not improve in {self._strikes} evaluations"

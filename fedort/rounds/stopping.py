"""Early stopping, and the best round of a run. Both follow from the metrics alone."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from fedort.config.settings import Stopping
from fedort.rounds.messages import BACK_TO, Metrics
from fedort.rounds.scores import BASELINE, is_falling


def sources_of(experiment: Mapping[str, Any]) -> list[str]:
    """The prefixes of the data that a run is evaluated on, with the one that decides first."""
    data, evaluation = experiment["data"], experiment.get("evaluation", {})
    given = {
        "test": data["test"],
        "holdout": data["holdout"] or data.get("site_test") or evaluation.get("only"),
    }
    sources = [
        source
        for source, is_given in (given | {"unseen": evaluation.get("unseen_clients")}).items()
        if is_given
    ]
    # The test set would see personal parameters untrained.
    return sorted(
        sources, key=lambda source: not (source == "holdout" and experiment["strategy"]["personal"])
    )


class Watch:
    """Follows the stopping metric round by round. `experiment` is in the form of `Experiment.to_dict`."""

    def __init__(self, experiment: Mapping[str, Any], history: Iterable[Metrics] = ()) -> None:
        self._settings = msgspec.convert(experiment["stopping"], Stopping)
        self._source = next(iter(sources_of(experiment)), "train")
        self.name: str | None = None  # of the metric, once a round has had it
        self.best_round: int | None = None
        self.reason_to_stop: str | None = None
        self._best = self._to_beat = -math.inf
        self._strikes, self._least_loss = 0, math.inf
        self._after = [self._progress]  # as each round left it, for a rollback
        for metrics in history:
            self.observe(metrics)

    def observe(self, metrics: Metrics) -> None:
        """Update `best_round` and `reason_to_stop`. Rounds that a rollback undoes no longer count."""
        if (source := metrics.get(BACK_TO)) is None:
            self._judge(metrics)
        else:
            self.best_round, self._best, self._to_beat, self._strikes, self._least_loss = self._after[source]
        self._after.append(self._progress)

    def best_round_after(self, number: int) -> int | None:
        return self._after[number][0] if number < len(self._after) else None

    @property
    def _progress(self) -> tuple[int | None, float, float, int, float]:
        return self.best_round, self._best, self._to_beat, self._strikes, self._least_loss

    def _judge(self, metrics: Metrics) -> None:
        settings = self._settings
        self.name = name = self.name or self._choose(metrics)
        if name is None or not isinstance(metrics.get(name), int | float):
            return
        sign = -1 if (settings.mode == "min" if settings.mode else is_falling(name)) else 1
        score = sign * metrics[name]
        if score > self._best:
            self._best, self.best_round = score, metrics["round"]
        self._strikes += not self._is_learning_a_rare_class(name, metrics)
        if score > self._to_beat:
            self._to_beat, self._strikes = score + settings.min_delta, 0

        self.reason_to_stop = None
        if settings.target is not None and score >= sign * settings.target:
            self.reason_to_stop = f"{name} reached {settings.target:g}"
        elif settings.patience and self._strikes >= settings.patience:
            self.reason_to_stop = f"{name} did not improve in {self._strikes} evaluations"

    def _choose(self, metrics: Metrics) -> str | None:
        """The stated metric. Otherwise the accuracy, unless a class is rare and no `target` is set for it."""
        settings, source = self._settings, self._source
        is_rare = f"{source}_{BASELINE}" in metrics and settings.target is None and settings.mode is None
        names = [f"{source}_accuracy"] * (not is_rare) + [f"{source}_loss"]
        names = [settings.metric, f"{source}_{settings.metric}"] if settings.metric else names
        return next((name for name in names if isinstance(metrics.get(name), int | float)), None)

    def _is_learning_a_rare_class(self, name: str, metrics: Metrics) -> bool:
        """Until some example of a rare class is found, only the loss shows progress.

        Such rounds do not count.
        """
        source = name.partition("_")[0]
        if is_falling(name) or (baseline := metrics.get(f"{source}_{BASELINE}")) is None:
            return False
        loss, before = metrics[f"{source}_loss"], self._least_loss
        self._least_loss = min(loss, before)
        return bool(loss < before and metrics[f"{source}_accuracy"] <= baseline + 1e-9)

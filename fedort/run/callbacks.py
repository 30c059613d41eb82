"""Users' callbacks, which run after each round and before its metrics are written."""

import json
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from fedort.config.experiment import Experiment
from fedort.config.user_code import resolve, users_code
from fedort.core.arrays import Array
from fedort.core.errors import InputError, suggestion
from fedort.rounds.messages import Metrics

STOPPED_BY_CALLBACK = "by a callback"
_SCORES = ("train_loss", "test_loss", "test_accuracy", "holdout_loss", "holdout_accuracy")
_SPREAD = tuple(f"holdout_accuracy_{part}" for part in ("min", "p10", "median", "p90", "max", "std"))
_WATCHABLE = (*_SCORES, *_SPREAD, "simulated_time", "staleness")


class Round:
    """A finished round, as a callback sees it. It may add to `metrics`; the other parts are read-only."""

    number: int
    metrics: Metrics
    weights: Mapping[str, Array]
    clients: tuple[str, ...]

    def __init__(self, metrics: Metrics, weights: Mapping[str, Array], clients: tuple[str, ...]) -> None:
        self.number = metrics["round"]
        self.metrics = metrics
        self.weights = weights
        self.clients = clients

    def stop(self) -> None:
        """Make this round the last."""
        self.metrics["stopped"] = STOPPED_BY_CALLBACK


Callback = Callable[[Round], object]
OnRound = Callable[[Metrics], object]


class Callbacks:
    """The callbacks that the experiment names, followed by those that the program passed."""

    def __init__(self, named: Iterable[str], given: Iterable[Callback]) -> None:
        self._callbacks = [*(resolve(name, "callbacks") for name in named), *given]
        for callback in self._callbacks:
            if not callable(callback):
                raise InputError(f"callbacks: {callback!r} is not a function")

    def call(self, metrics: Metrics, weights: Mapping[str, Array], clients: tuple[str, ...]) -> Metrics:
        """Call each in turn, and return the metrics with whatever they have added."""
        for array in weights.values():
            array.flags.writeable = False
        shown = Round(dict(metrics), weights, clients)
        for callback in self._callbacks:
            with users_code(f"round {shown.number}: a callback"):
                callback(shown)
        return metrics | {
            key: _plain(key, value) for key, value in shown.metrics.items() if key not in metrics
        }


def check_stopping(experiment: Experiment) -> None:
    """Refuse a `stopping.metric` that no round will report.

    A callback may add any metric, so with one the check waits for the first evaluation.
    """
    metric, data = experiment.stopping.metric, experiment.data
    if metric is None or experiment.callbacks:
        return
    if metric not in _WATCHABLE:
        raise InputError(f"stopping.metric: there is no {metric}; {suggestion(metric, _WATCHABLE)}")
    for source, present in ("test", data.test), ("holdout", data.holdout):
        if metric.startswith(f"{source}_") and not present:
            raise InputError(f"stopping.metric is {metric}, which needs data.{source}")


def _plain(key: str, value: object) -> object:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    try:
        json.dumps({key: value}, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError(f"a callback set the metric {key} to {value!r}, which JSON cannot hold") from None
    return value

"""Users' callbacks, which run after each round and before its metrics are written."""

import json
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from fedort.config.user_code import resolve, users_code
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.metrics.named import ALWAYS
from fedort.rounds.messages import Metrics
from fedort.rounds.scores import is_score

STOPPED_BY_CALLBACK = "by a callback"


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
        # A callback's own test_auc, say, stands in for fedort's, so that a new default changes no program.
        fixed = {key for key in metrics if not is_score(key) or key.partition("_")[2] in ALWAYS}
        return metrics | {key: _plain(key, value) for key, value in shown.metrics.items() if key not in fixed}


def _plain(key: str, value: object) -> object:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    try:
        json.dumps({key: value}, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError(f"a callback set the metric {key} to {value!r}, which JSON cannot hold") from None
    return value

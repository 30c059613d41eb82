"""Statistics of predictions that add up over batches and sites. A site sends these, and no prediction."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Prediction
from fedort.metrics.predictions import Predictions
from fedort.rounds.messages import Wanted

MAX_SIZE = 2**19  # of all of a site's statistics together
MAX_RANK = 100  # the largest k of a top-k accuracy
_MAX_BINS = 2**17  # of all the classes together
_SCORE_UNIT, _SCORE_REACH = 0.25, 40.0  # bins are even near zero, and then widen in proportion
_TIME_OCTAVES, _TIME_BINS, _RISK_BINS = (-6, 18), 288, 256

Totals = Mapping[str, Array]
Formula = Callable[[Array, Array], float]  # a user's metric: its mean over some outputs and targets


def _binned(scores: Array, bins: int) -> Array:
    place = np.arcsinh(np.nan_to_num(scores.astype(float)) / _SCORE_UNIT) / math.asinh(
        _SCORE_REACH / _SCORE_UNIT
    )
    return np.asarray(np.clip((place + 1) * (bins / 2), 0, bins - 1).astype(np.intp))


def _count(shape: tuple[int, ...], *places: Array) -> Array:
    flat = np.ravel_multi_index(np.broadcast_arrays(*places), shape).ravel()
    return np.bincount(flat, minlength=math.prod(shape)).reshape(shape)


def _outcomes(p: Predictions, shape: tuple[int, ...]) -> Array:
    """For each class or label, a 2×2 table by whether it is true, and then by whether it was predicted."""
    if p.kind == "labels":
        return _count(shape, np.arange(shape[0]), p.truth, p.scores > 0)
    chosen = p.scores.argmax(1)
    hits, true, predicted = (
        np.bincount(x, minlength=shape[0]) for x in (chosen[chosen == p.targets], p.targets, chosen)
    )
    return np.stack([len(chosen) - true - predicted + hits, predicted - hits, true - hits, hits], 1).reshape(
        shape
    )


def _ranks(p: Predictions, shape: tuple[int, ...]) -> Array:
    """How often the true class came first, second and so on.

    As for accuracy, a tie goes to the earlier class.
    """
    own = np.take_along_axis(p.scores, p.targets[:, None], 1)
    ahead = (p.scores > own) | ((p.scores == own) & (np.arange(p.scores.shape[1]) < p.targets[:, None]))
    return _count(shape, np.minimum(ahead.sum(1), shape[0] - 1))


def _histogram(p: Predictions, shape: tuple[int, ...]) -> Array:
    odds, truth = p.one_against_rest
    return _count(shape, np.arange(shape[0]), truth, _binned(odds, shape[2]))


def _survival(p: Predictions, shape: tuple[int, ...]) -> Array:
    (low, high), time = _TIME_OCTAVES, np.log2(np.maximum(p.targets[:, 0].astype(float), 1e-300))
    times = np.clip((time - low) / (high - low) * _TIME_BINS, 0, _TIME_BINS - 1).astype(np.intp)
    return _count(shape, p.targets[:, 1] > 0.5, times, _binned(p.scores[:, 0], _RISK_BINS))


def _surprise(p: Predictions, shape: tuple[int, ...]) -> Array:
    if p.kind == "tokens":
        return np.array([len(p.targets), p.scores.sum(dtype=float)])
    return np.array([len(p.targets), -np.take_along_axis(p.log_probabilities, p.targets[:, None], 1).sum()])


def _errors(p: Predictions, shape: tuple[int, ...]) -> Array:
    errors = np.abs(p.scores - p.targets)
    return np.array([np.full(shape[1], len(errors)), errors.sum(0), np.square(errors).sum(0)])


@dataclass(frozen=True)
class _Statistic:
    compute: Callable[[Predictions, tuple[int, ...]], Array]
    shape: Callable[[int, int, int], tuple[int, ...]]  # from the classes, those that are ranked, and the bins
    is_whole: bool = True


_STATISTICS = {
    "outcomes": _Statistic(_outcomes, lambda k, *_: (k, 2, 2)),
    "confusion": _Statistic(
        lambda p, shape: _count(shape, p.targets, p.scores.argmax(1)), lambda k, *_: (k, k)
    ),
    "ranks": _Statistic(_ranks, lambda *_: (MAX_RANK + 1,)),
    "histogram": _Statistic(
        _histogram, lambda _, ranked, bins: (ranked, 2, max(16, min(bins, _MAX_BINS // ranked)))
    ),
    "survival": _Statistic(_survival, lambda *_: (2, _TIME_BINS, _RISK_BINS)),
    "surprise": _Statistic(_surprise, lambda *_: (2,), is_whole=False),
    "errors": _Statistic(_errors, lambda k, *_: (3, k), is_whole=False),
    "spread": _Statistic(
        lambda p, _: np.stack([p.targets, p.targets**2]).sum(1), lambda k, *_: (2, k), is_whole=False
    ),
}
FORMULAS = (
    "formulas"  # the rows, each of the user's metrics' sum, and the batches on which each was not finite
)


class Layout:
    """Where each wanted statistic lies in one vector: counts first, and then real numbers."""

    def __init__(self, what: Prediction, wanted: Wanted) -> None:
        if unknown := set(wanted.statistics) - _STATISTICS.keys():
            raise InputError(
                f"the server asks for a statistic that this fedort lacks ({min(unknown)}); upgrade it"
            )
        ranked = 1 if (what.kind, what.count) == ("classes", 2) else what.count
        names = sorted(wanted.statistics, key=lambda name: not _STATISTICS[name].is_whole)
        self.shapes = {name: _STATISTICS[name].shape(what.count, ranked, wanted.bins) for name in names}
        self.wholes = sum(math.prod(self.shapes[name]) for name in names if _STATISTICS[name].is_whole)
        self.shapes |= {FORMULAS: (1 + 2 * len(wanted.formulas),)} if wanted.formulas else {}
        self.size = sum(map(math.prod, self.shapes.values()))

    def split(self, vector: Array) -> dict[str, Array]:
        parts = np.split(vector, np.cumsum([*map(math.prod, self.shapes.values())]))
        return {
            name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=False)
        }


class Tally:
    """Adds up the statistics of one batch after another. With `keep`, it also holds on to the predictions."""

    def __init__(
        self, what: Prediction, wanted: Wanted, formulas: tuple[Formula, ...] = (), keep: bool = False
    ) -> None:
        self.what, self._formulas, self._keep = what, formulas, keep
        layout = Layout(what, wanted)
        self.vector = np.zeros(layout.size)
        self.totals = layout.split(self.vector)
        self.kept: list[Predictions] = []

    def add(self, scores: Array, targets: Array, schema: Schema) -> None:
        if not len((batch := Predictions.of(self.what, scores, targets, schema)).targets):
            return
        self.kept += [Predictions(batch.kind, batch.scores, batch.targets)] * self._keep
        with np.errstate(all="ignore"):  # the loss shows whether the model has diverged
            for name, total in self.totals.items():
                if name == FORMULAS:
                    means = [formula(batch.outputs, batch.targets) for formula in self._formulas]
                    is_finite = np.isfinite(means)
                    total += [rows := len(batch.targets), *np.where(is_finite, means, 0) * rows, *~is_finite]
                else:
                    total += _STATISTICS[name].compute(batch, total.shape)

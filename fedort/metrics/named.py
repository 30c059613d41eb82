"""The metrics that `evaluation.metrics` can name, each as a function of the statistics."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError, suggestion
from fedort.metrics import ranking
from fedort.metrics.predictions import Predictions
from fedort.metrics.statistics import MAX_RANK, Totals

CLASSIFIERS = ("classes", "labels")


@dataclass(frozen=True)
class Metric:
    """A figure from statistics that add up, or by `exact` from all the predictions, if those are here.

    `value` is given the totals and the kind of prediction. If it approximates, it returns a bound on its
    error too.
    """

    kinds: tuple[str, ...]
    statistics: tuple[str, ...]
    value: Callable[[Totals, str], Any]
    exact: Callable[[Predictions], Any] | None = None


Ratio = Callable[[Array, Array, Array], tuple[Array, Array]]  # from the hits, the false alarms and the misses
_RATIOS: dict[str, Ratio] = {
    "precision": lambda hits, false, missed: (hits, hits + false),
    "recall": lambda hits, false, missed: (hits, hits + missed),
    "f1": lambda hits, false, missed: (2 * hits, 2 * hits + false + missed),
    "dice": lambda hits, false, missed: (2 * hits, 2 * hits + false + missed),
    "iou": lambda hits, false, missed: (hits, hits + false + missed),
}


def _averaged(ratio: Ratio, average: str | None, totals: Totals, kind: str) -> float:
    """As in scikit-learn: 0/0 is 0, and a class that is neither true nor predicted anywhere is left out."""
    _, false, missed, hits = totals["outcomes"].reshape(-1, 4).T
    above, below = ratio(hits, false, missed)
    if average == "micro":
        return float(above.sum() / max(below.sum(), 1))
    each = above / np.maximum(below, 1)
    if average is None and (kind, len(each)) == ("classes", 2):
        return float(each[1]) if hits[1] + false[1] + missed[1] else np.nan
    weights = hits + missed if average == "weighted" else (hits + false + missed > 0) | (kind == "labels")
    return float((each * weights).sum() / max(weights.sum(), 1))


def _balanced_accuracy(totals: Totals, kind: str) -> float:
    """The mean recall of the classes that occur. With many labels, the mean of that for each label."""
    outcomes = totals["outcomes"]
    recalls = outcomes.diagonal(axis1=1, axis2=2) / outcomes.sum(2)
    return float(np.nanmean(recalls, axis=1).mean() if kind == "labels" else np.nanmean(recalls[:, 1]))


def _ranked(measure: Callable[[Array, Array], ranking.Bounded]) -> Metric:
    def mean(histograms: Sequence[Array]) -> ranking.Bounded:
        """Over the classes that have both positives and negatives."""
        results = [measure(*counts) for counts in histograms if counts.any(axis=1).all()]
        value, bound = np.mean(results or [(np.nan, 0)], axis=0)
        return value, bound

    def exact(p: Predictions) -> float:
        odds, truth = p.one_against_rest
        return mean([ranking.by_score(*column) for column in zip(odds.T, truth.T, strict=True)])[0]

    return Metric(CLASSIFIERS, ("histogram",), lambda totals, _: mean(list(totals["histogram"])), exact)


def _r2(errors: Array, variances: Array) -> float:
    return float(np.mean(1 - errors / np.where(variances > 0, variances, np.nan)))


def _pooled_r2(totals: Totals, kind: str) -> float:
    (count, _, squares), (sums, raw) = totals["errors"], totals["spread"]
    variation = raw - sums**2 / count
    return _r2(squares, np.where(variation > 1e-13 * raw, variation, 0))  # less is only rounding


def confusion_of(totals: Totals, kind: str) -> Array:
    """Counts by the true class and then the predicted one. With many labels, such a 2×2 table for each."""
    return totals["outcomes" if kind == "labels" else "confusion"].round().astype(np.int64)


_NAMED = {
    "auc": _ranked(ranking.roc_auc),
    "average_precision": _ranked(ranking.average_precision),
    **{
        f"{name}_{average}" if average else name: Metric(
            CLASSIFIERS, ("outcomes",), partial(_averaged, ratio, average)
        )
        for average in (None, "macro", "micro", "weighted")
        for name, ratio in _RATIOS.items()
    },
    "balanced_accuracy": Metric(CLASSIFIERS, ("outcomes",), _balanced_accuracy),
    "confusion": Metric(CLASSIFIERS, ("confusion",), lambda *given: confusion_of(*given).tolist()),
    "perplexity": Metric(
        ("classes", "tokens"), ("surprise",), lambda t, _: np.exp(t["surprise"][1] / t["surprise"][0])
    ),
    "mae": Metric(("values",), ("errors",), lambda t, _: np.mean(t["errors"][1] / t["errors"][0])),
    "mse": Metric(("values",), ("errors",), lambda t, _: np.mean(t["errors"][2] / t["errors"][0])),
    "rmse": Metric(("values",), ("errors",), lambda t, _: np.mean(np.sqrt(t["errors"][2] / t["errors"][0]))),
    "r2": Metric(("values",), ("errors", "spread"), _pooled_r2),
    "c_index": Metric(
        ("risk",),
        ("survival",),
        lambda totals, _: ranking.binned_concordance(*totals["survival"]),
        lambda p: ranking.concordance(p.scores[:, 0], p.targets[:, 0], p.targets[:, 1] > 0.5),
    ),
}
_ALIASES = {"roc_auc": "auc", "auroc": "auc", "ap": "average_precision", "confusion_matrix": "confusion"}
_TOP_K = re.compile(r"top_?([1-9]\d{0,8})(_accuracy)?")
ALWAYS = ("loss", "accuracy")  # which the model's own graph computes
NAMES = (*(name for name in _NAMED if not name.endswith(("_macro", "_micro", "_weighted"))), "top5")


def spelled(name: str) -> str:
    """A metric's name as it stands in a run's metrics."""
    return re.sub("[- ]", "_", name.strip().lower()).replace("²", "2")


def find(name: str) -> Metric | None:
    if (top := _TOP_K.fullmatch(name)) and (k := int(top[1])) <= MAX_RANK:
        return Metric(("classes",), ("ranks",), lambda t, _: t["ranks"][:k].sum() / t["ranks"].sum())
    return _NAMED.get(_ALIASES.get(name, name))


def require(name: str, key: str) -> Metric:
    if (metric := find(name)) is None:
        hint = (
            f"write a number up to {MAX_RANK}, as in top5"
            if name.startswith("top")
            else suggestion(name, NAMES)
        )
        raise InputError(f"{key}: there is no {name}; {hint}")
    return metric

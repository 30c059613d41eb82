"""Turns an evaluation's statistics or predictions into the figures that a run reports."""

import math
import warnings
from dataclasses import dataclass, field

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Prediction
from fedort.metrics import named
from fedort.metrics.named import Metric
from fedort.metrics.predictions import Predictions
from fedort.metrics.statistics import MAX_SIZE, Layout, Tally, Totals
from fedort.rounds.messages import Metrics, Update, Wanted
from fedort.rounds.scores import BASELINE

_MOST_WATCHED = 1000  # classes, beyond which nothing is counted unless it is asked for
_MOST_CONFUSED = 256
_COMMON = ("auc", "f1", "balanced_accuracy", "perplexity", "mae", "rmse", "r2", "c_index")


@dataclass(frozen=True)
class Scorer:
    """The metrics of one source of data: the `stated` ones, and those that keep a reader from being misled.

    `is_central` says that all the predictions are at hand. `graphs` are the user's metrics that sites sum.
    """

    what: Prediction | None
    stated: dict[str, Metric] = field(default_factory=dict)
    is_central: bool = True
    bins: int = 2048
    graphs: tuple[bytes, ...] = ()

    def __post_init__(self) -> None:
        for name, metric in self.stated.items():
            if not self.what:
                raise InputError(
                    f"evaluation.metrics: {name} needs a built-in loss, which says what the model "
                    "predicts, and a "
                    "bundle from this fedort. For an earlier run, use fedort evaluate"
                )
            if self.what.kind not in metric.kinds:
                fitting = [n for n in named.NAMES if self.what.kind in named.require(n, "").kinds]
                raise InputError(
                    f"evaluation.metrics: {name} does not suit a model whose loss is {self.what.loss}; "
                    f"it has {', '.join(fitting)}"
                )
            if (
                "confusion" in metric.statistics
                and self.what.kind == "classes"
                and self.what.count > _MOST_CONFUSED
            ):
                raise InputError(
                    f"evaluation.metrics: {name} takes up to {_MOST_CONFUSED} classes, not {self.what.count}"
                )
        if not self.is_central and (wanted := self.wanted) and wanted.wholes + wanted.reals > MAX_SIZE:
            raise InputError(
                f"evaluation.metrics: a site would send over {MAX_SIZE:,} numbers; name fewer metrics"
            )

    @property
    def wanted(self) -> Wanted | None:
        """The statistics to gather, if any."""
        if not self.what:
            return None
        metrics = (self._defaults(is_rare=True) | self.stated).values()
        names = {name for m in metrics if not (m.exact and self.is_central) for name in m.statistics}
        names = {"outcomes" if (name, self.what.kind) == ("confusion", "labels") else name for name in names}
        if not (names or self.graphs or any(m.exact for m in metrics)):
            return None
        asked = Wanted(tuple(sorted(names)), self.bins, self.graphs)
        layout = Layout(self.what, asked)
        return Wanted(
            asked.statistics,
            self.bins,
            self.graphs,
            layout.wholes,
            layout.size - layout.wholes,
            not self.stated,
        )

    def tally(self) -> Tally | None:
        """What to give the evaluator, for data that is here."""
        if not (self.what and (wanted := self.wanted)):
            return None
        keep = any(metric.exact for metric in (self._defaults(is_rare=True) | self.stated).values())
        return Tally(self.what, wanted, keep=keep)

    def totals(self, vector: Array | None) -> Totals:
        wanted = self.wanted
        return (
            Layout(self.what, wanted).split(vector.astype(float))
            if self.what and wanted and vector is not None
            else {}
        )

    def figures(
        self, totals: Totals, kept: list[Predictions] | None = None, in_full: bool = False
    ) -> Metrics:
        """Each metric that the data defines. An approximation has its bound beside it, as NAME_bound.

        `in_full` gives the metrics for a rare class, even if this data has none.
        """
        if not self.what or not (totals or kept):
            return {}
        shares, figures = self._shares(totals), Metrics()
        is_rare = shares is not None and _is_rare(shares, self.what.kind)
        whole = Predictions.joined(kept) if kept else None
        for name, metric in (self.stated | self._defaults(is_rare or in_full) | self.stated).items():
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                if metric.exact and self.is_central:
                    value = metric.exact(whole) if whole else math.nan
                else:
                    value = metric.value(totals, self.what.kind)
            value, *bound = value if isinstance(value, tuple) else [value]
            if isinstance(value, list) or math.isfinite(value):
                figures[name] = value if isinstance(value, list) else float(value)
                figures |= {f"{name}_bound": float(error) for error in bound}
        if self.what.kind == "tokens" and not self.is_central and "perplexity" in figures:
            figures["loss"] = math.log(
                figures["perplexity"]
            )  # sites count by their tokens, and not their rows
        return figures | ({BASELINE: _baseline(shares)} if is_rare and shares is not None else {})

    def doubt(self, totals: Totals) -> str | None:
        """Why a classifier's accuracy means little, if it does."""
        if (shares := self._shares(totals)) is None or not self.what or shares.max(axis=1).min() == 1:
            return None
        outcomes, baseline = totals["outcomes"], _baseline(shares)
        if self.what.kind == "labels":
            is_constant = not outcomes.sum(1).all(axis=1).any()
            accuracy = outcomes.trace(axis1=1, axis2=2).sum() / outcomes.sum()
        else:
            is_constant = np.count_nonzero(outcomes[:, :, 1].sum(1)) == 1
            accuracy = outcomes[:, 1, 1].sum() / outcomes[:, 1].sum()
        if is_constant:
            return (
                f"gives one class to every example, so its accuracy of {accuracy:.3f} only shows how "
                "common that is"
            )
        if accuracy <= baseline + 1e-12:
            return (
                f"has an accuracy of {accuracy:.3f}, and giving the commonest class to every example "
                f"has {baseline:.3f}"
            )
        return None

    def _defaults(self, is_rare: bool) -> dict[str, Metric]:
        """Sites are asked for no more than counts and errors, unless the experiment names more."""
        what, names = self.what, list[str]()
        if what and what.kind == "values" and not what.is_dense:
            names = ["mae", "rmse", *["r2"] * self.is_central] * (not self.stated)
        elif what and what.kind == "tokens":
            names = ["perplexity"]
        elif what and what.kind == "risk":
            names = ["c_index"] * (self.is_central and not self.stated)
        elif what and what.is_dense and what.kind in named.CLASSIFIERS and what.count <= _MOST_WATCHED:
            names = ["dice"] * ((what.loss == "dice" or what.count == 2) and not self.stated)
        elif what and what.kind in named.CLASSIFIERS and what.count <= _MOST_WATCHED and is_rare:
            is_binary = (what.kind, what.count) == ("classes", 2)
            more = [
                "f1",
                *["precision", "recall", *["auc", "average_precision"] * self.is_central] * is_binary,
            ]
            names = ["balanced_accuracy", *more * (not self.stated)]
        return {name: named.require(name, "") for name in names}

    def _shares(self, totals: Totals) -> Array | None:
        """The share of each class that occurs. With many labels, a row of two shares for each."""
        if not self.what or "outcomes" not in totals or (self.what.is_dense and self.what.count > 2):
            return None
        true = totals["outcomes"].sum(2)
        counts = true if self.what.kind == "labels" else true[None, :, 1]
        return np.asarray(counts / counts.sum(1, keepdims=True)) if counts.any() else None


def own_figures(what: Prediction | None, wanted: Wanted | None, update: Update) -> Metrics:
    """What one client's answer says of the model: every common metric that its statistics allow."""
    sums = update.scalars
    figures: Metrics = {"loss": sums["loss"] / sums["examples"]}
    figures |= {"accuracy": sums["correct"] / sums["labels"]} if sums["labels"] else {}
    if not (what and wanted and update.statistics is not None):
        return figures
    known = {name: named.require(name, "") for name in _COMMON}
    fitting = {
        n: m for n, m in known.items() if what.kind in m.kinds and {*m.statistics} <= {*wanted.statistics}
    }
    found = Scorer(what, fitting, is_central=False).figures(Layout(what, wanted).split(update.statistics))
    return figures | {name: found[name] for name in fitting if name in found}


def _is_rare(shares: Array, kind: str) -> bool:
    """Whether one class has 70% of the examples, or another under a quarter of an even share."""
    present = shares[shares > 0]
    return bool(_baseline(shares) >= 0.7 or (kind == "classes" and present.min() < 0.25 / len(present)))


def _baseline(shares: Array) -> float:
    return float(shares.max(axis=1).mean())

"""Settles how a run is judged: its metrics, the user's own among them, and which data each is taken on."""

import inspect
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedort.algorithms.tracing.formula import trace_formula
from fedort.config.experiment import Experiment
from fedort.config.user_code import is_reference, resolve, users_code
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError, suggestion
from fedort.core.signature import Prediction
from fedort.data.dataset import Dataset
from fedort.engine.evaluator import Evaluator, as_fed
from fedort.metrics import named
from fedort.metrics.named import Metric
from fedort.metrics.predictions import Predictions
from fedort.metrics.scorer import Scorer
from fedort.metrics.statistics import FORMULAS, Totals
from fedort.rounds.messages import Metrics
from fedort.rounds.scores import BASELINE, SPREAD
from fedort.rounds.stopping import sources_of

log = logging.getLogger(__name__)

_EVERY_KIND = ("classes", "labels", "values", "risk")
_OTHERS = ("train_loss", "simulated_time", "staleness")
_WATCHED = re.compile(r"(?:(test|holdout|unseen)_)?([^/]*)(/.*)?", re.DOTALL)


@dataclass(frozen=True)
class Judging:
    central: Scorer
    sites: Scorer


def plan_judging(experiment: Experiment, what: Prediction | None, has_callbacks: bool) -> Judging:
    """The scorers for `evaluation.metrics`, and for the metric that stops the run."""
    names, watched = list(experiment.evaluation.metrics or ()), _watched(experiment)
    at_sites = list(names)
    # A callback may report a metric of the watched name, as it had to in release 1.
    metric = named.find(watched) if watched and watched not in names else None
    if watched and metric and (not has_callbacks or (what and what.kind in metric.kinds)):
        names.append(watched)
        at_sites += [watched] * (not has_callbacks or watched != experiment.stopping.metric)
    sources = sources_of(experiment.to_dict())
    if experiment.evaluation.metrics and not sources:
        raise InputError(
            "evaluation.metrics has no data to judge; set data.test, data.holdout or data.site_test"
        )
    central, sites = central_scorer(names, what), Scorer(what, is_central=False)
    if set(sources) - {"test"}:
        sites = _site_scorer(at_sites, what, experiment.evaluation.bins, has_test="test" in sources)
    return Judging(central, sites)


def central_scorer(names: Sequence[str], what: Prediction | None) -> Scorer:
    """The scorer for data that is all here."""
    metrics = _built_in(names)
    for name, function in _own(names).items():
        metrics[name] = _from_confusion(name, function) or Metric(
            _EVERY_KIND,
            (),
            lambda *_: np.nan,
            lambda p, n=name, f=function: np.mean(_call(n, f, p.outputs, p.targets)),  # type: ignore[misc]
        )
    return Scorer(what, metrics)


def _site_scorer(names: Sequence[str], what: Prediction | None, bins: int, has_test: bool) -> Scorer:
    metrics, graphs = _built_in(names), list[bytes]()
    for name, function in _own(names).items():
        try:
            metrics[name] = _from_confusion(name, function) or _from_graph(name, function, what, graphs)
        except InputError as error:
            if not has_test:
                raise
            log.info("note: %s is taken on data.test alone, since %s", name, error)
    return Scorer(what, metrics, is_central=False, bins=bins, graphs=tuple(graphs))


def judge(
    evaluator: Evaluator, scorer: Scorer, weights: Weights, data: Dataset
) -> tuple[Metrics, str | None]:
    """The figures of these weights on data that is here, and any reason why their accuracy means little."""
    figures: Metrics = evaluator.score(weights, data, tally := scorer.tally()).as_metrics()
    if not (tally and np.isfinite(figures["loss"])):
        return figures, None
    return figures | scorer.figures(tally.totals, tally.kept), scorer.doubt(tally.totals)


def is_built_in(metric: str) -> bool:
    return bool((match := _WATCHED.fullmatch(metric)) and named.find(match[2]))


def check_stopping(experiment: Experiment) -> None:
    """Refuse a metric that does not exist, and a `stopping.metric` that no round will report.

    A callback may add any metric, so with one the second check waits for the first evaluation.
    """
    _built_in(experiment.evaluation.metrics or ())
    metric = experiment.stopping.metric
    if metric is None or experiment.callbacks or metric in _OTHERS:
        return
    source, name, client = _WATCHED.fullmatch(metric).groups()  # type: ignore[union-attr]
    own = [
        reference.rpartition(":")[2]
        for reference in experiment.evaluation.metrics or ()
        if is_reference(reference)
    ]
    known = (*named.ALWAYS, *own, *(SPREAD if source in ("holdout", "unseen") else ()))
    if (
        not (name in known or named.find(name))
        or name.startswith("confusion")
        or (client and source in (None, "test"))
    ):
        options = [*_OTHERS, *(f"{source or 'test'}_{n}" for n in (*known, *named.NAMES) if n != "confusion")]
        raise InputError(f"stopping.metric: there is no {metric}; {suggestion(metric, options)}")
    sources = sources_of(experiment.to_dict())
    if source not in sources and (source or not (sources or name == "loss")):
        keys = {"test": "data.test", "holdout": "data.holdout", "unseen": "evaluation.unseen_clients"}
        raise InputError(
            f"stopping.metric is {metric}, which needs {keys.get(source, 'data.test or data.holdout')}"
        )


def _watched(experiment: Experiment) -> str | None:
    match = _WATCHED.fullmatch(experiment.stopping.metric or "")
    return match[2] if match else None


def _built_in(names: Sequence[str]) -> dict[str, Metric]:
    plain = [named.spelled(name) for name in names if not is_reference(name)]
    return {name: named.require(name, "evaluation.metrics") for name in plain if name not in named.ALWAYS}


def _own(names: Sequence[str]) -> dict[str, Callable[..., Any]]:
    functions = {
        name.rpartition(":")[2]: resolve(name, "evaluation.metrics") for name in names if is_reference(name)
    }
    for name, function in functions.items():
        if (
            name in (*named.ALWAYS, BASELINE, "examples")
            or name in map(named.spelled, names)
            or not callable(function)
        ):
            raise InputError(
                f"evaluation.metrics: {name} must be a function, with a name that no other metric has"
            )
    return functions


def _call(name: str, function: Callable[..., Any], *arguments: Array) -> Array:
    with users_code(f"evaluation.metrics: {name}"):
        return np.asarray(function(*arguments), float)


def _from_confusion(name: str, function: Callable[..., Any]) -> Metric | None:
    """The metric, if the function takes only the confusion matrix. The server then calls it on the sum."""
    parameters = inspect.signature(function).parameters.values()
    if sum(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters) != 1:
        return None
    return Metric(
        named.CLASSIFIERS,
        ("confusion",),
        lambda *given: np.mean(_call(name, function, named.confusion_of(*given))),
    )


def _from_graph(
    name: str, function: Callable[..., Any], what: Prediction | None, graphs: list[bytes]
) -> Metric:
    """The metric whose sum the sites compute. Its function is traced, and added to `graphs`."""
    if what:
        samples = [_made_up(what, rows) for rows in (7, 11)]
        if _call(name, function, samples[0].outputs, samples[0].targets).shape[:1] != (7,):
            raise InputError(
                f"evaluation.metrics: {name} gives one number for all the examples, which sites cannot "
                "add up; "
                "return a value for each example, or take the confusion matrix as the only argument"
            )
        arrays = zip(*(as_fed(sample.outputs, sample.targets) for sample in samples), strict=True)
        graphs.append(trace_formula(function, *arrays, key=f"evaluation.metrics: {name}").SerializeToString())
    at = len(graphs) - 1

    def mean(totals: Totals, kind: str) -> float:
        total, faults = totals[FORMULAS][1:].reshape(2, -1)[:, at]
        return np.nan if faults else float(total / totals[FORMULAS][0])

    return Metric(_EVERY_KIND, (), mean)


def _made_up(what: Prediction, rows: int) -> Predictions:
    random = np.random.default_rng(rows)
    scores = random.uniform(0.1, 1, (rows, what.count))
    flags = random.random((rows, 2 if what.kind == "risk" else what.count)) > 0.5
    if what.kind == "risk":
        return Predictions(what.kind, scores, flags + np.array([1.0, 0]))
    targets = {"classes": np.arange(rows) % what.count, "labels": flags, "values": scores + 1}
    return Predictions(what.kind, scores, targets[what.kind])

"""The end of each round: central evaluation, callbacks, early stopping, metrics and pruning."""

import logging
import math
from collections.abc import Callable

from fedort.config.experiment import Experiment
from fedort.coordinator.coordinator import diverged
from fedort.coordinator.effects import Record
from fedort.core.errors import InputError, suggestion
from fedort.core.processes import cores
from fedort.data.dataset import Dataset
from fedort.engine.compute import Compute
from fedort.engine.evaluator import Evaluator
from fedort.privacy.mechanism import Mechanism
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.rounds.stopping import Watch
from fedort.run.callbacks import STOPPED_BY_CALLBACK, Callbacks
from fedort.store.bundle import Bundle
from fedort.store.journal import Journal
from fedort.store.run import read_metrics

log = logging.getLogger(__name__)

OnRound = Callable[[Metrics], object]

_MOST_LANES = 16  # each holds one batch's activations
_SCORES = ("train_loss", "test_loss", "test_accuracy", "holdout_loss", "holdout_accuracy")
_SPREAD = tuple(f"holdout_accuracy_{part}" for part in ("min", "p10", "median", "p90", "max", "std"))
_WATCHABLE = (*_SCORES, *_SPREAD, "simulated_time", "staleness")


def check_stopping(experiment: Experiment) -> None:
    """A callback may add any metric, so with one, the first evaluation must tell."""
    metric, data = experiment.stopping.metric, experiment.data
    if metric is None or experiment.callbacks:
        return
    if metric not in _WATCHABLE:
        raise InputError(f"stopping.metric: there is no {metric}; {suggestion(metric, _WATCHABLE)}")
    for source, present in ("test", data.test), ("holdout", data.holdout):
        if metric.startswith(f"{source}_") and not present:
            raise InputError(f"stopping.metric is {metric}, which needs data.{source}")


class Recorder:
    def __init__(
        self,
        experiment: Experiment,
        journal: Journal,
        bundle: Bundle,
        compute: Compute,
        test: Dataset | None,
        callbacks: Callbacks,
        on_round: OnRound | None,
        mechanism: Mechanism | None,
    ) -> None:
        self._mechanism = mechanism
        self._experiment = experiment
        self._journal = journal
        self._manifest = bundle.manifest
        self.test = test
        self._callbacks = callbacks
        self._on_round = on_round
        if test:
            lanes = min(cores(), _MOST_LANES) if compute.gpu is None else 1
            self._evaluator = Evaluator(bundle, Compute(device=compute.device), lanes)
            self._evaluator.score(bundle.initial_weights(), test.take(slice(2)))  # fail early

        history = read_metrics(journal.folder)
        self._watch = Watch(experiment.to_dict(), history)
        self.stopped = self._watch.reason_to_stop
        extended = journal.header and experiment.rounds > journal.header.experiment["rounds"]
        if history and history[-1].get("stopped") == STOPPED_BY_CALLBACK and not extended:
            self.stopped = STOPPED_BY_CALLBACK

    def record(self, record: Record) -> None:
        checkpoint, experiment = record.checkpoint, self._experiment
        metrics = checkpoint.metrics | record.scores | (self._score(checkpoint) if record.evaluate else {})
        metrics = self._callbacks.call(metrics, self._manifest.split(checkpoint.weights), checkpoint.cohort)
        self._watch.observe(metrics)
        is_judged = record.evaluate and checkpoint.cohort  # a round without clients has no training loss
        if is_judged and self._watch.best_round is None and (metric := experiment.stopping.metric):
            raise InputError(f"stopping.metric: no number is named {metric}; {suggestion(metric, metrics)}")
        self.stopped = metrics.get("stopped") or self._watch.reason_to_stop
        self.check_budget(checkpoint)
        if self.stopped:
            metrics |= ({} if record.evaluate else self._score(checkpoint)) | {"stopped": self.stopped}

        self._journal.record(metrics)
        self.prune(checkpoint)
        if self._on_round:
            self._on_round(metrics)
        if self.stopped:
            log.info("stopped after round %d: %s", checkpoint.round, self.stopped)

    def check_budget(self, last: Checkpoint) -> str | None:
        """Why the privacy budget stops the run here, if it does."""
        is_due = last.round < self._experiment.rounds
        overdraft = self._mechanism.overdraft(last) if self._mechanism and is_due else None
        self.stopped = self.stopped or overdraft
        return overdraft

    def prune(self, latest: Checkpoint) -> None:
        experiment = self._experiment
        if experiment.keep_rounds:
            # A simulated client that is still under way will need the weights that it started from.
            spared: set[int | None] = {flight.round - 1 for flight in latest.timeline.flights}
            if experiment.keep_best or experiment.stopping.patience:
                spared.add(self._watch.best_round)
            self._journal.prune(experiment.keep_rounds, spared | {self._journal.recorded})

    def _score(self, checkpoint: Checkpoint) -> Metrics:
        if not self.test:
            return {}
        score = self._evaluator.score(checkpoint.weights, self.test)
        if not math.isfinite(score.loss):
            self._journal.discard()
            raise diverged(checkpoint.round, "in the test loss")
        return score.as_metrics("test_")

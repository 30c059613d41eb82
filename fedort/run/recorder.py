"""The end of each round: central evaluation, callbacks, early stopping, metrics and pruning."""

import logging
import math
from functools import cached_property

from fedort.config.settings import Schema
from fedort.coordinator.effects import Record
from fedort.core.errors import InputError, diverged, suggestion
from fedort.core.processes import cores
from fedort.core.system import system
from fedort.data.schema.preprocessing import preprocess
from fedort.engine.compute import Compute
from fedort.engine.evaluator import Evaluator
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.rounds.scores import INITIAL
from fedort.rounds.stopping import Watch, sources_of
from fedort.run.callbacks import STOPPED_BY_CALLBACK
from fedort.run.judging import is_built_in, judge
from fedort.run.plan import Plan
from fedort.store.bundle import Bundle
from fedort.store.journal import Journal
from fedort.store.run import read_checkpoint, read_metrics

log = logging.getLogger(__name__)

_MOST_LANES = 16  # each holds one batch's activations


class Recorder:
    """Finishes each committed round. `stopped` says why the run ends early, once it does."""

    def __init__(self, plan: Plan, journal: Journal, bundle: Bundle) -> None:
        self._plan, self._journal = plan, journal
        self._experiment = experiment = plan.experiment
        self.preprocess_test(plan.schema)
        if self._test:
            evaluator = self._load(bundle)
            evaluator.score(bundle.initial_weights(), self._test.take(slice(2)))  # fail early
            if journal.settled or system.CAN_MOVE_OPEN_FILES:  # a new run's bundle is about to be moved
                self._evaluator = evaluator
        self._doubt: str | None = None

        history = read_metrics(journal.folder)
        self._watch = Watch(experiment.to_dict(), history)
        self.stopped = self._watch.reason_to_stop
        extended = journal.header and experiment.rounds > journal.header.experiment["rounds"]
        if history and history[-1].get("stopped") == STOPPED_BY_CALLBACK and not extended:
            self.stopped = STOPPED_BY_CALLBACK

    @cached_property
    def _evaluator(self) -> Evaluator:
        return self._load(self._plan.bundle)

    def _load(self, bundle: Bundle) -> Evaluator:
        compute = self._plan.hooks.compute
        lanes = min(cores(), _MOST_LANES) if compute.gpu is None else 1
        return Evaluator(bundle, Compute(device=compute.device), lanes)

    def preprocess_test(self, schema: Schema) -> None:
        """Prepare the test set. This is repeated once the schema has the clients' statistics."""
        plan = self._plan
        self._test = plan.test and preprocess(plan.test, schema.provisional(), plan.bundle.signature)

    def record(self, record: Record) -> Metrics:
        """Evaluate the round, run the callbacks, decide whether to stop, and write the metrics."""
        checkpoint, experiment = record.checkpoint, self._experiment
        metrics = checkpoint.metrics | record.scores
        if checkpoint.round == 1 and experiment.evaluation.initial:
            metrics |= self._score(read_checkpoint(self._journal.folder, 0), f"{INITIAL}test_")
        self._doubt = record.doubt
        metrics |= self._score(checkpoint) if record.evaluate else {}
        metrics = self._plan.callbacks.call(
            metrics, self._plan.bundle.manifest.split(checkpoint.weights), checkpoint.cohort
        )
        self._watch.observe(metrics)
        is_judged = record.evaluate and checkpoint.cohort  # a round without clients has no training loss
        if is_judged and self._watch.best_round is None and (metric := experiment.stopping.metric):
            self._miss(metric, metrics)
        self.stopped = metrics.get("stopped") or self._watch.reason_to_stop
        self.check_budget(checkpoint)
        if self.stopped:
            metrics |= ({} if record.evaluate else self._score(checkpoint)) | {"stopped": self.stopped}

        self._journal.record(metrics)
        self.prune(checkpoint)
        if on_round := self._plan.hooks.on_round:
            on_round(dict(metrics))
        if self.stopped:
            log.info("stopped after round %d: %s", checkpoint.round, self.stopped)
        if self._doubt and (self.stopped or checkpoint.round == experiment.rounds):
            log.warning(
                "the model %s. Train for longer or at a higher local.lr, or weigh a rare class in model.loss",
                self._doubt,
            )
        return metrics

    def check_budget(self, last: Checkpoint) -> str | None:
        """Stop the run if another round would exceed the privacy budget, and return the reason."""
        mechanism, is_due = self._plan.mechanism, last.round < self._experiment.rounds
        overdraft = mechanism.overdraft(last) if mechanism and is_due else None
        self.stopped = self.stopped or overdraft
        return overdraft

    def prune(self, latest: Checkpoint) -> None:
        """Delete the checkpoints that `keep_rounds` does not keep and nothing else needs."""
        experiment = self._experiment
        if experiment.keep_rounds:
            # A simulated client that is still under way will need the weights that it started from.
            spared: set[int | None] = {flight.round - 1 for flight in latest.timeline.flights}
            sources = self._plan.course.sources(latest.round)
            if experiment.keep_best or experiment.stopping.patience:
                newest = range(max(0, latest.round - experiment.keep_rounds) + 1, latest.round)
                bases = {*sources, *(newest if self._plan.driver.is_steered else ())}  # of a rollback
                spared |= {self._watch.best_round, *map(self._watch.best_round_after, bases)}
            spared |= {self._journal.recorded, *sources}
            self._journal.prune(experiment.keep_rounds, spared)

    def _miss(self, metric: str, metrics: Metrics) -> None:
        """An evaluation lacks the stopping metric.

        The clients may not have answered, and a built-in one may be undefined only on this round's data.
        """
        sources = sources_of(self._experiment.to_dict())
        is_unanswered = "/" in metric or any(f"{source}_loss" not in metrics for source in sources)
        if not is_unanswered and (not is_built_in(metric) or metric.endswith("accuracy")):
            raise InputError(f"stopping.metric: no number is named {metric}; {suggestion(metric, metrics)}")
        why = (
            "no client sent it"
            if is_unanswered
            else "its data does not define that, as when all has one class"
        )
        log.warning("round %d has no %s: %s", metrics["round"], metric, why)

    def _score(self, checkpoint: Checkpoint, prefix: str = "test_") -> Metrics:
        if not self._test:
            return {}
        figures, self._doubt = judge(
            self._evaluator, self._plan.judging.central, checkpoint.weights, self._test
        )
        if not math.isfinite(figures["loss"]):
            self._journal.discard()
            raise diverged(checkpoint.round, "in the test loss")
        return {prefix + name: value for name, value in figures.items()}

"""The coordinator: a state machine that decides who trains, when a round closes, and what it commits.

It does no I/O. A driver passes it events, and carries out the effects that come back:

    Invite → Assign → Arrived, Received… → Collect → Received… → Collected → Commit → Committed → Record

Surveys come before a Record, and before round 1: Canvass → Assign → Received…, or a Collect as above.

docs/architecture.md draws its states.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np
from msgspec import structs

from fedort.aggregation.schedules import Poisson, Schedule
from fedort.config.experiment import Experiment
from fedort.coordinator import events
from fedort.coordinator.cohorts import Cohorts
from fedort.coordinator.effects import (
    Assign,
    Collect,
    Commit,
    Effect,
    Measured,
    Record,
    Retry,
    Revoke,
    Unanswered,
)
from fedort.coordinator.seats import Seats
from fedort.coordinator.survey import Question, Survey, questions
from fedort.coordinator.tasks import MakeTask
from fedort.core.errors import LOWER_RATE, diverged, listing
from fedort.core.randomness import generator, lazy_shuffle
from fedort.metrics.scorer import Scorer
from fedort.rounds.messages import Checkpoint, Metrics, Task, Timeline, Update, Wanted
from fedort.strategies.aggregator import Aggregator

_LAST_CALL_SECONDS = 10.0  # for a survey that holds up a change of course


class RoundState(enum.Enum):
    """What the coordinator is waiting for."""

    TRAINING = enum.auto()  # clients. Only now can an update count, so a driver holds it back at other times
    COLLECTING = enum.auto()  # the answer to Collect
    COMMITTING = enum.auto()  # the answer to Commit
    CANVASSING = enum.auto()  # a Canvass, for a survey of more than the cohort
    EVALUATING = enum.auto()  # the answers to a survey
    FINISHED = enum.auto()


class Coordinator:
    """Runs the rounds of a resolved experiment, from `checkpoint` on.

    `schedules` gives a round's schedule from its number. `stopwatch` gives the seconds that the round has
    taken. It is read for the metrics, and decides nothing.
    """

    state: RoundState
    checkpoint: Checkpoint  # the last that was committed
    _survey: Survey | None
    _questions: list[Question]  # the survey under way, and those to come

    def __init__(
        self,
        experiment: Experiment,
        schedules: Callable[[int], Schedule],
        aggregator: Aggregator,
        make_task: MakeTask,
        checkpoint: Checkpoint,
        stopwatch: Callable[[], float],
        scorer: Scorer | None = None,
    ) -> None:
        self.checkpoint = self._newest = checkpoint
        self._experiment = experiment
        self._schedules = schedules
        self._aggregator = aggregator
        self._make_task = make_task
        self._stopwatch = stopwatch
        self._seats = Seats()
        self._cohorts = Cohorts(aggregator.channels.strategy.cohort_rule, experiment.privacy)
        self._candidates = 0
        for flight in checkpoint.timeline.flights:
            self._seats.working[flight.client] = make_task(checkpoint, "train", flight.round, 0)
        self._scorer, self._survey = scorer or Scorer(None), None
        self._initial: Metrics = {}  # the scores before round 1, which are committed with it
        self._begin_round()
        if checkpoint.round == 0 and experiment.evaluation.initial:
            self._questions = list(questions(experiment, self._scorer, is_initial=True))
            self.state = RoundState.CANVASSING if self._questions else self.state

    def handle(self, event: events.Event) -> list[Effect]:
        """Apply an event, and return what the driver must do about it."""
        match event:
            case events.Arrived() if self._survey and event.task == self._survey.task:
                self._survey.owed |= self._survey.waiting & {event.client}
                self._survey.waiting.discard(event.client)
            case events.Arrived():
                if self._is_working(event.task, (event.client,)):
                    self._seats.arrive([event.client])
            case events.Received():
                self._receive(event.task, event.update)
            case events.Invite():
                return self._invite(event)
            case events.Canvass():
                return self._canvass(event)
            case events.Measure():
                self._questions.insert(0, Question(None, "training", "all", Wanted(reals=3 * event.features)))
                self.state = RoundState.CANVASSING
            case events.Dropped():
                self._drop(event)
            case events.Readmitted():
                self._seats.barred.discard(event.client)
            case events.Tick() if event.now >= self.deadline:
                return self._pass_deadline()
            case events.Collected() if self._survey:
                return self._close_survey()
            case events.CollectionFailed() if self._survey:
                return [Revoke(tuple(sorted(self._survey.owed))), *self._close_survey(event.reason)]
            case events.Collected():
                return [self._aggregate(event.timeline)]
            case events.CollectionFailed():
                revoke, barred = self._revoke_all(), self._seats.barred
                retry = self._retry(event.reason)
                self._seats.barred = barred
                return [revoke, retry]
            case events.Skip():
                return [self._revoke_all(), self._skip(event)]
            case events.Steered():
                self._schedule = self._schedules(self.checkpoint.round + 1)
                if self._survey:
                    self._survey.deadline = min(self._survey.deadline, event.now + _LAST_CALL_SECONDS)
                elif self.state is RoundState.TRAINING and self._seats.begun:
                    return [self._revoke_all(), self._retry("its course has been changed")]
            case events.Committed():
                return self._evaluate(event.now)
            case events.Stop():
                self.state = RoundState.FINISHED
        return self._settle()

    @property
    def deadline(self) -> float:
        """When the next `Tick` is due."""
        if self._survey and self.state is RoundState.EVALUATING:
            return self._survey.deadline
        return self._started + self._schedule.deadline if self.state is RoundState.TRAINING else math.inf

    @property
    def open_seats(self) -> int:
        """How many clients an `Invite` could seat now."""
        return self._schedule.open_seats(self._seats.tally) if self.state is RoundState.TRAINING else 0

    def shortfall(self, connected: int) -> int:
        """How many more clients than the `connected` ones the round needs to reach its quorum."""
        tally = self._seats.tally
        seated = tally.working + tally.arrived if tally.invited else connected
        return min(self.open_seats, max(0, self._schedule.quorum - seated))

    def _begin_round(self) -> None:
        self._schedule = self._schedules(self.checkpoint.round + 1)
        self._questions = []
        self._scores: Metrics = {}
        self._doubt: str | None = None
        self._attempt = self._downloads = 0
        self._diverged: set[str] = set()
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        is_due = self.checkpoint.round < self._experiment.rounds
        self.state = RoundState.TRAINING if is_due else RoundState.FINISHED
        self._seats.clear()
        self._aggregator.clear()
        self._started = math.inf

    def _retry(self, reason: str) -> Retry:
        self._attempt += 1
        self._begin_attempt()
        return Retry(self._attempt, reason)

    def _invite(self, event: events.Invite) -> list[Effect]:
        self._schedule = event.schedule or self._schedule
        if not (wanted := self.open_seats):
            return []
        seats, candidates = self._seats, event.candidates
        task = self._make_task(self.checkpoint, "train", self.checkpoint.round + 1, self._attempt)
        order = lazy_shuffle(len(candidates), task.seed, "cohort", task.round, task.attempt, seats.invited)
        if isinstance(self._schedule, Poisson):  # a binomial count of a shuffle is a coin toss per client
            wanted = generator(task.seed, "draw", task.round).binomial(
                len(candidates), wanted / len(candidates)
            )
            order = islice(order, wanted)
        drawn = (candidates[at] for at in order)
        free = (c for c in drawn if seats.is_free(c) and not self._is_unseen(c) and event.is_available(c))
        clients = self._cohorts.choose(free, wanted, task, seats.invited, self.checkpoint)
        if len(clients) < (1 if seats.invited else self._schedule.least_to_start):
            return []
        seats.invite(task, clients)
        self._started = min(self._started, event.now)
        self._downloads += len(clients)
        self._candidates = len(candidates)
        return [Assign(task, clients), *self._settle()]

    def _is_working(self, task: Task, clients: tuple[str, ...]) -> bool:
        return self.state is RoundState.TRAINING and all(self._seats.working.get(c) == task for c in clients)

    def _receive(self, task: Task, update: Update) -> None:
        seats, clients = self._seats, update.clients
        if (
            (survey := self._survey)
            and task == survey.task
            and all(c in survey.waiting or c in survey.owed for c in clients)
        ):
            survey.add(update)
        elif self._is_working(task, clients):
            seats.arrive(clients)
        if all(client in seats.owed and seats.arrived[client] == task for client in clients):
            seats.owed.difference_update(clients)
            self._cohorts.note(update)
            self._aggregator.add(update, staleness=self.checkpoint.round - task.version)

    def _drop(self, event: events.Dropped) -> None:
        if self._survey and event.task == self._survey.task:
            self._survey.waiting.discard(event.client)
            if self.state is RoundState.EVALUATING:  # later, its answer may be in the sum already
                self._survey.owed.discard(event.client)
        elif self._seats.unseat(event.task, event.client, self.state is RoundState.TRAINING):
            if event.cause != "lost":
                self._seats.barred.add(event.client)
            if event.cause == "diverged":
                self._note_divergence(event.client)

    def _note_divergence(self, client: str) -> None:
        """Tolerate NaN from a few clients. If half the cohort diverges, the settings are at fault."""
        self._diverged.add(client)
        if len(self._diverged) >= max(self._schedule.goal / 2, min(2, self._candidates)):
            where = f"on client {listing(sorted(self._diverged))}"
            raise diverged(
                self.checkpoint.round + 1, where, f"{LOWER_RATE}. A client's log may name the node"
            )

    def _pass_deadline(self) -> list[Effect]:
        if self._survey:
            late, self._survey.waiting = tuple(sorted(self._survey.waiting)), set()
            return [Revoke(late, "deadline"), *self._settle()]
        late = self._seats.revoke(math.inf)
        if self._schedule.is_complete(self._seats.tally):
            return [Revoke(late, "deadline"), *self._settle()]
        revoke = Revoke((*late, *sorted(self._seats.owed)), "deadline")
        return [revoke, self._retry(f"fewer than {self._schedule.quorum} updates came by the deadline")]

    def _settle(self) -> list[Effect]:
        """Move to the next state, if the clients have done all that this one waits for."""
        seats = self._seats
        if (survey := self._survey) and self.state is RoundState.EVALUATING and not survey.waiting:
            if not survey.owed:
                return self._close_survey()
            self.state = RoundState.COLLECTING
            return [Collect(dict.fromkeys(sorted(survey.owed), survey.task))]
        if not (self.state is RoundState.TRAINING and self._schedule.is_complete(seats.tally)):
            return []
        self.state = RoundState.COLLECTING
        collect = Collect({client: seats.arrived[client] for client in sorted(seats.owed)})
        stale = seats.revoke(self.checkpoint.round + 2 - self._schedule.max_staleness)
        return [Revoke(stale, "goal"), collect] if stale else [collect]

    def _revoke_all(self) -> Revoke:
        return Revoke((*self._seats.revoke(math.inf), *self._seats.arrived))

    def _skip(self, event: events.Skip) -> Commit:
        last, mechanism, base = self.checkpoint, self._aggregator.mechanism, event.base or self.checkpoint
        self._seats.clear()
        # Never the base's: ε is not given back.
        ledger, buffers = mechanism.write_off(last) if mechanism else (None, {})
        reached = Checkpoint(last.round + 1, base.weights, base.state, (), event.notes)
        reached = replace(reached, ledger=ledger, noise=buffers, excluded=event.excluded)
        return self._commit(reached, {}, event.timeline, base)

    def _aggregate(self, timeline: Timeline | None) -> Commit:
        for client in list(self._seats.owed):
            self._seats.vacate(client)
        reached, sums = self._aggregator.finish(self.checkpoint)
        if not all(np.isfinite(array).all() for array in (reached.weights, *reached.state.values())):
            raise diverged(reached.round, "on the server")
        return self._commit(reached, sums, timeline, self.checkpoint)

    def _commit(
        self, reached: Checkpoint, sums: dict[str, float], timeline: Timeline | None, base: Checkpoint
    ) -> Commit:
        """Complete the aggregator's checkpoint with everything else that the round's file holds."""
        last, tasks = self.checkpoint, self._seats.arrived
        metrics = self._metrics(reached, sums) | reached.metrics
        if timeline and self._experiment.fleet.models_time:
            metrics |= {"simulated_seconds": timeline.now - last.timeline.now, "simulated_time": timeline.now}
        # A simulator stores a state under the round that counts it, and a device under its task's round.
        counted = {c: (reached if timeline else task).round for c, task in tasks.items() if task.keeps_state}
        self.state = RoundState.COMMITTING
        self._newest = replace(
            reached,
            cohort=tuple(sorted(tasks)),
            metrics={"round": reached.round, "seconds": self._stopwatch()}
            | metrics
            | (self._initial if reached.round == 1 else {}),
            timeline=timeline or reached.timeline,
            counted=base.counted | counted,
            participation=self._cohorts.after(last, base, tasks),
        )
        return Commit(self._newest)

    def _metrics(self, reached: Checkpoint, sums: dict[str, float]) -> Metrics:
        channels, mechanism = self._aggregator.channels, self._aggregator.mechanism
        metrics: Metrics = {
            "clients": len(self._seats.arrived),
            "train_loss": sums["loss"] / sums["seen"] if "loss" in sums else None,
            "bytes_up": int(sums.get("bytes_up", 0)),
            "bytes_down": self._downloads * channels.download_bytes + int(sums.get("bytes_down", 0)),
        }
        if mechanism and reached.ledger:
            metrics |= mechanism.metrics(reached.ledger, self.checkpoint)
        if self._experiment.local.schedule:
            metrics["lr"] = self._make_task(self.checkpoint, "train", reached.round, 0).local.lr
        if channels.strategy.buffered and metrics["clients"]:
            metrics["staleness"] = sums["staleness"] / metrics["clients"]
        if self._attempt:
            metrics["attempts"] = self._attempt + 1
        return metrics

    def _evaluate(self, now: float) -> list[Effect]:
        """Adopt the committed checkpoint, and have the clients score it if that is due."""
        self.checkpoint = self._newest
        self._schedule = self._schedules(self.checkpoint.round + 1)  # which a change may have made a survey's
        # A skipped round has the last one's weights, so its sum would show the scores of whoever is missing.
        is_new = bool(self.checkpoint.cohort) or self._experiment.evaluation.only
        is_safe = is_new or not self._experiment.privacy.shows_only_sums
        self._questions = list(questions(self._experiment, self._scorer)) * (
            self._is_evaluation_due and is_safe
        )
        if self._questions and self._questions[0].who == "cohort":
            return self._ask(self.checkpoint.cohort, now)
        return self._next_question()

    def _canvass(self, event: events.Canvass) -> list[Effect]:
        wants_unseen = self._questions[0].who == "unseen"
        # Under a buffered schedule, some clients are still training.
        free = (client for client in event.candidates if client not in self._seats.working)
        return self._ask(tuple(c for c in free if self._is_unseen(c) == wants_unseen), event.now)

    def _ask(self, clients: tuple[str, ...], now: float) -> list[Effect]:
        question, self.state = self._questions[0], RoundState.EVALUATING
        attempt = 0 if question.prefix else self._attempt
        task = self._make_task(
            self.checkpoint, "evaluate" if question.prefix else "measure", self.checkpoint.round, attempt
        )
        task = structs.replace(task, scope=question.scope, wanted=question.wanted)
        self._survey = Survey(task, clients, now + self._schedule.deadline, self._scorer, self._experiment)
        return [Assign(task, clients), *self._settle()]

    def _close_survey(self, failure: str = "") -> list[Effect]:
        survey, self._survey, prefix = self._survey, None, self._questions[0].prefix
        assert survey
        if prefix is None and survey.total.statistics is None:  # no round can begin without these
            self._attempt, self.state = self._attempt + 1, RoundState.CANVASSING
            return [Retry(self._attempt, failure or "no client sent the sums of its features")]
        if self._experiment.evaluation.only and prefix:  # these scores are all that the run is for
            quorum = self._schedule.quorum if survey.task.scope == "all" else 1
            if len(survey.total.clients) < quorum:
                self._attempt, self.state = self._attempt + 1, RoundState.CANVASSING
                return [Retry(self._attempt, failure or f"fewer than {quorum} clients sent their scores")]
        del self._questions[0]
        if prefix is None:
            return [Measured(survey.total), *self._next_question()]
        self._scores |= {prefix + name: value for name, value in survey.metrics().items()}
        self._doubt = self._doubt or survey.doubt()
        return [*[Unanswered(survey.task, failure)] * bool(failure), *self._next_question()]

    def _next_question(self) -> list[Effect]:
        if self._questions:
            self.state = RoundState.CANVASSING
            return []
        scores, doubt = self._scores, self._doubt
        self._begin_round()
        if self.checkpoint.round == 0:
            self._initial = scores
            return []
        return [Record(self.checkpoint, self._is_evaluation_due, scores, doubt)]

    def _is_unseen(self, client: str) -> bool:
        return self._experiment.evaluation.is_unseen(client, self._experiment.seed)

    @property
    def _is_evaluation_due(self) -> bool:
        number = self.checkpoint.round
        return number % self._experiment.eval_every == 0 or number == self._experiment.rounds
